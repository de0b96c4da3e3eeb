"""`trainer predict`."""

import sys
from typing import Any

from trainer import disk
from trainer.cli.arguments import Arguments
from trainer.cli.saved_run import load_run, output_path, refuse_to_replace
from trainer.config.overrides import unescape
from trainer.config.settings import Count, Index, NonNegative
from trainer.errors import Refused
from trainer.report.terminal import Terminal
from trainer.report.text import console, harmless, rows_table, value

_ROWS_ON_SCREEN = 20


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
        from trainer.data.readers.files import expand, with_named_splits
        from trainer.inference import generation
        from trainer.tasks.sampling import Sampling

        with trained.tuned():
            if generation.generates(trained):
                pieces = generation.answer_files(trained, inputs, Sampling(**sampling), keep)
            elif sampling:
                raise Refused(f"{next(iter(sampling))}= is for a language model, which this run is not.")
            else:
                pieces = trained.predict_pieces(inputs, keep)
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


def _show(piece: dict[str, Any]) -> None:
    import pyarrow as pa

    rows = pa.table(piece).slice(0, _ROWS_ON_SCREEN).to_pylist()
    shown = rows_table([{name: value(cell)[:60] for name, cell in list(row.items())[:8]} for row in rows])
    console().print(shown, "", "Those are the first rows and columns. out=FILE.csv writes them all.", sep="\n")
