"""`trainer predict`."""

import sys
from typing import Any

from trainer import disk
from trainer.cli.arguments import Arguments
from trainer.cli.saved_run import load_run, output_path, refuse_to_replace
from trainer.config.overrides import unescape
from trainer.config.settings import Count, NonNegative
from trainer.errors import Refused
from trainer.report.terminal import Terminal
from trainer.report.text import console, harmless, rows_table, value

_ROWS_ON_SCREEN = 20


def run_predict(arguments: Arguments) -> int:
    if (prompt := arguments.take("prompt")) is not None:
        return _continue_text(arguments, unescape(prompt))
    from trainer.report import predictions

    out, inputs = output_path(arguments, predictions.SUFFIXES), arguments.paths[1:]
    keep = arguments.take_checked("keep", list[str], [])
    if not inputs:
        raise Refused("`trainer predict` needs a run, then the files to predict or prompt=TEXT.")
    with Terminal(quiet=not out, notices_to_stderr=not out) as terminal:
        trained = load_run(arguments, terminal)
        from trainer.data.readers.files import expand, with_named_splits
        from trainer.inference.predict import predict_files

        with trained.runner.tuned():
            pieces = predict_files(trained, inputs, keep)
            if out:
                data = trained.config.data
                given = with_named_splits({"train": data.path, "val": data.val_path, "test": data.test_path})
                own = [path for paths in given.values() for path in paths]
                refuse_to_replace(out, [*expand([path.absolute() for path in inputs], "predict"), *own])
                with disk.replacing(out) as temporary, temporary.open("wb") as file:
                    rows = predictions.write(pieces, file, out.suffix.lower())
                print(f"Wrote {rows:,} rows to {harmless(out)}")
            elif sys.stdout.isatty():
                _show(next(pieces))
            else:
                predictions.write(pieces, sys.stdout.buffer, ".csv")
    return 0


def _continue_text(arguments: Arguments, prompt: str) -> int:
    arguments.at_most(1)
    out, length = output_path(arguments, (".txt",)), arguments.take_checked("length", Count, 300)
    temperature = arguments.take_checked("temperature", NonNegative, 0.8)
    top_k = arguments.take_checked("top_k", Count | None, None)
    trained = load_run(arguments, Terminal(quiet=True), also_settable=["seed"])
    from trainer.inference.predict import generate

    text = generate(trained, prompt, length, temperature, top_k)
    if out:
        refuse_to_replace(out, trained.config.data.path or ())
        disk.write_text(out, text)
    print(harmless(text))
    return 0


def _show(piece: dict[str, Any]) -> None:
    import pyarrow as pa

    rows = pa.table(piece).slice(0, _ROWS_ON_SCREEN).to_pylist()
    shown = rows_table([{name: value(cell)[:60] for name, cell in list(row.items())[:8]} for row in rows])
    console().print(shown, "", "Those are the first rows and columns. out=FILE.csv writes them all.", sep="\n")
