"""`trainer export`."""

from collections.abc import Sequence
from pathlib import Path

from trainer.cli.arguments import Arguments
from trainer.cli.saved_run import load_run, refuse_to_replace
from trainer.config.overrides import Override
from trainer.errors import Refused, require, suggest
from trainer.report.terminal import Terminal
from trainer.report.text import harmless
from trainer.store.folder import OWN_FILES

_FILE_FORMATS = ("safetensors", "pt2", "onnx")
_FOLDER_FORMATS = ("huggingface", "peft")


def run_export(arguments: Arguments) -> int:
    arguments.at_most(1)
    out = arguments.take_path("out")
    kind = _take_format(arguments, out)
    raw = arguments.take_checked("raw", bool, False)
    if raw and kind != "onnx":
        raise Refused("raw=true puts the preprocessing into the graph, which takes format=onnx.")
    if kind == "onnx":
        require("format=onnx", "onnx", "onnxscript")
    arguments.overrides.insert(0, Override("runner.device", "cpu"))
    trained = load_run(arguments, Terminal())
    from trainer.inference.export import export
    from trainer.inference.huggingface_export import export_folder

    run = arguments.paths[0]
    if out is None:
        out = run / "export" / kind if kind in _FOLDER_FORMATS else run / "export"
        arguments.outputs.append(out)
    if kind in _FOLDER_FORMATS:
        export_folder(trained, kind, out)
        print(f"Wrote {harmless(out)}")
    else:
        file = _model_file(out, kind, run, trained.config.data.path or ())
        export(trained, kind, file, raw)
        print(f"Wrote {harmless(file)} and {harmless(file.with_suffix('.json'))}")
    return 0


def _take_format(arguments: Arguments, out: Path | None) -> str:
    suffix = out.suffix[1:] if out else ""
    kind = str(arguments.take("format", suffix if suffix in _FILE_FORMATS else "safetensors"))
    formats = _FILE_FORMATS + _FOLDER_FORMATS
    if kind not in formats:
        raise Refused(f"format={kind}: expected {', '.join(formats)}. {suggest(kind, formats)}")
    return kind


def _model_file(out: Path, kind: str, run: Path, data_paths: Sequence[Path]) -> Path:
    """The file to write, given a file or a folder. Neither it nor its description may replace the run or its data."""
    file = out / f"model.{kind}" if out.is_dir() or not out.suffix else out
    if file.suffix == ".json":
        raise Refused(f"out={file}: the description goes into a .json file, so the model needs another ending.")
    inputs = [*(run / name for name in OWN_FILES), *filter(Path.is_file, data_paths)]
    for written in (file, file.with_suffix(".json")):
        refuse_to_replace(written, inputs)
    return file
