"""`trainer export`."""

from pathlib import Path

from trainer.cli.arguments import Arguments
from trainer.cli.saved_run import load_run, refuse_to_replace
from trainer.config.overrides import Override
from trainer.errors import Refused, require, suggest
from trainer.report.terminal import Terminal
from trainer.report.text import harmless
from trainer.store.folder import OWN_FILES

FORMATS = ("safetensors", "pt2", "onnx")
FOLDER_FORMATS = ("huggingface", "peft")


def run_export(arguments: Arguments) -> int:
    arguments.at_most(1)
    out = arguments.take_path("out")
    kind = str(arguments.take("format", out.suffix[1:] if out and out.suffix[1:] in FORMATS else FORMATS[0]))
    if kind not in (known := FORMATS + FOLDER_FORMATS):
        raise Refused(f"format={kind}: expected {', '.join(known)}. {suggest(kind, known)}")
    raw = arguments.take_checked("raw", bool, False)
    if raw and kind != "onnx":
        raise Refused("raw=true puts the preprocessing into the graph, which takes format=onnx.")
    if kind == "onnx":
        require("format=onnx", "onnx", "onnxscript")
    arguments.overrides.insert(0, Override("runner.device", "cpu"))
    trained = load_run(arguments, Terminal())
    if kind in FOLDER_FORMATS:
        from trainer.inference.huggingface_export import export_folder

        out = out or Path(arguments.paths[0], "export", kind)
        export_folder(trained, kind, out)
        print(harmless(f"Wrote {out}"))
        return 0
    from trainer.inference.export import export

    run, data = arguments.paths[0], trained.config.data
    if out is None:
        out = Path(run, "export")
        arguments.outputs.append(out)
    out = out / f"model.{kind}" if out.is_dir() or not out.suffix else out
    if out.suffix == ".json":
        raise Refused(f"out={out}: the description goes into a .json file, so the model needs another ending.")
    inputs = [*(run / name for name in OWN_FILES), *(path for path in data.path or () if path.is_file())]
    for written in (out, out.with_suffix(".json")):
        refuse_to_replace(written, inputs)
    export(trained, kind, out, raw)
    print(f"Wrote {harmless(out)} and {harmless(out.with_suffix('.json'))}")
    return 0
