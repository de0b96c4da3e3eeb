"""`trainer predict`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer import disk
from trainer.cli.arguments import Arguments
from trainer.cli.saved_run import load_run, output_path, refuse_to_replace
from trainer.config.overrides import unescape
from trainer.config.settings import Count, Index, NonNegative
from trainer.errors import Refused
from trainer.report.terminal import Terminal
from trainer.report.text import console, harmless, rows_table, value

if TYPE_CHECKING:
    from trainer.inference.columns import Columns
    from trainer.inference.predictor import Predictor

_ROWS_ON_SCREEN, _COLUMNS_ON_SCREEN = 20, 8


def run_predict(arguments: Arguments) -> int:
    sampling = _sampling_options(arguments)
    if (prompt := arguments.take("prompt")) is not None:
        return _generate(arguments, unescape(prompt), sampling)
    from trainer.report import predictions

    out, inputs = output_path(arguments, predictions.SUFFIXES), arguments.paths[1:]
    keep = arguments.take_checked("keep", list[str], [])
    if not inputs:
        raise Refused("`trainer predict` needs a run, then the files to predict or prompt=TEXT.")
    with Terminal(quiet=not out, notices_to_stderr=not out) as terminal:
        trained = load_run(arguments, terminal)
        with trained.tuned():
            if out:
                _refuse_to_replace_data(out, trained, inputs)
                with disk.replacing(out) as temporary, temporary.open("wb") as file:
                    rows = predictions.write(_pieces(trained, inputs, keep, sampling), file, out.suffix.lower())
                print(f"Wrote {rows:,} rows to {harmless(out)}")
            elif sys.stdout.isatty():
                _show(next(_pieces(trained, inputs, keep, sampling)))
            else:
                predictions.write(_pieces(trained, inputs, keep, sampling), sys.stdout.buffer, ".csv")
    return 0


def _pieces(trained: "Predictor", inputs: list[Path], keep: list[str], sampling: dict[str, Any]) -> "Iterator[Columns]":
    """The predictions for these files or, from a language model, its answers to them."""
    from trainer.inference import generation
    from trainer.tasks.sampling import Sampling

    if generation.generates(trained):
        return generation.answer_files(trained, inputs, Sampling(**sampling), keep)
    if sampling:
        raise Refused(f"{next(iter(sampling))}= is for a language model, which this run is not.")
    return trained.predict_pieces(inputs, keep)


def _refuse_to_replace_data(out: Path, trained: "Predictor", inputs: list[Path]) -> None:
    from trainer.data.readers.files import expand, with_named_splits

    data = trained.config.data
    splits = with_named_splits({"train": data.path, "val": data.val_path, "test": data.test_path})
    own = [path for paths in splits.values() for path in paths]
    refuse_to_replace(out, [*expand([path.absolute() for path in inputs], "predict"), *own])


def _sampling_options(arguments: Arguments) -> dict[str, Any]:
    """Those of the keys for generating that were given."""
    kinds = {"length": Count, "temperature": NonNegative, "top_k": Count, "seed": Index}
    options = {key: arguments.take_checked(key, kind | None, None) for key, kind in kinds.items()}
    return {key: option for key, option in options.items() if option is not None}


def _generate(arguments: Arguments, prompt: str, sampling: dict[str, Any]) -> int:
    arguments.at_most(1)
    out = output_path(arguments, (".txt",))
    trained = load_run(arguments, Terminal(quiet=True))
    from trainer.inference.generation import generate
    from trainer.tasks.sampling import Sampling

    with trained.runner.tuned():
        (text,) = generate(trained, [prompt], Sampling(**sampling))
    if out:
        refuse_to_replace(out, trained.config.data.path or ())
        disk.write_text(out, text)
    print(harmless(text))
    return 0


def _show(piece: "Columns") -> None:
    import pyarrow as pa

    table = pa.table(piece)
    rows = table.select(table.column_names[:_COLUMNS_ON_SCREEN]).slice(0, _ROWS_ON_SCREEN).to_pylist()
    shown = rows_table([{name: value(cell)[:60] for name, cell in row.items()} for row in rows])
    console().print(shown, "", "Those are the first rows and columns. out=FILE.csv writes them all.", sep="\n")
