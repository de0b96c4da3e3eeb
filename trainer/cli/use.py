"""`trainer eval` and `trainer predict`."""

import os
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer import disk
from trainer.cli.arguments import Arguments, importing
from trainer.config.coerce import Mismatch, coerce, complaint
from trainer.config.overrides import Override, escape, unescape
from trainer.config.settings import Count, NonNegative
from trainer.errors import Refused
from trainer.report.terminal import Terminal, metrics_table
from trainer.report.text import console, harmless, rows_table, value
from trainer.runs.folder import OWN_FILES
from trainer.runs.result import finite_or_null

if TYPE_CHECKING:
    from trainer.training.trained import Trained

# How to run and how to read new files. Anything else would describe a model other than the one that was trained.
_READING = "test test.* test_path labels missing header names separator encoding sheet decimal dates".split()
_SETTABLE = (
    "runner.*",
    "run.code",
    "trust",
    "task.metrics",
    "data.batch_size",
    "data.workers",
    "data.memory_limit",
    *(f"data.{key}" for key in (*_READING, "input", "target", "column")),
)
_ROWS_ON_SCREEN = 20


def run_eval(arguments: Arguments) -> int:
    out = output_path(arguments, (".json",))
    if files := arguments.paths[1:]:
        arguments.overrides.append(Override("data.test_path", [escape(str(path)) for path in files]))
    with Terminal() as terminal:
        trained = load_run(arguments, terminal)
        from trainer.training.scoring import score

        with trained.runner.tuned():
            scores = score(trained, [each.key for each in arguments.overrides])
        terminal.console.print(
            f"The checkpoint at step {scores.step:,}:",
            metrics_table(scores.metrics, scores.baseline, scores.baseline_name),
        )
    if out:
        refuse_to_replace(out, [*(trained.config.data.test_path or ()), *(trained.config.data.path or ())])
        baseline = {f"baseline/{key.partition('/')[2]}": each for key, each in scores.baseline.items()}
        disk.write_json(out, finite_or_null({"step": scores.step, **scores.metrics, **baseline}))
    return 0


def run_predict(arguments: Arguments) -> int:
    if (prompt := arguments.take("prompt")) is not None:
        return _continue_text(arguments, unescape(prompt))
    from trainer.report import predictions

    out, keep, inputs = (
        output_path(arguments, predictions.SUFFIXES),
        _take(arguments, "keep", list[str], []),
        arguments.paths[1:],
    )
    if not inputs:
        raise Refused("`trainer predict` needs a run, then the files to predict or prompt=TEXT.")
    with Terminal(quiet=not out) as terminal:
        trained = load_run(arguments, terminal)
        from trainer.data.files import expand
        from trainer.training.predict import predict_files

        with trained.runner.tuned():
            pieces = predict_files(trained, inputs, keep)
            if out:
                data = trained.config.data
                own = [*(data.path or ()), *(data.val_path or ()), *(data.test_path or ())]
                refuse_to_replace(out, [*expand([path.absolute() for path in inputs], "predict"), *own])
                with disk.replacing(out) as temporary, temporary.open("wb") as file:
                    rows = predictions.write(pieces, file, out.suffix.lower())
                print(f"Wrote {rows:,} rows to {harmless(out)}")
            elif sys.stdout.isatty():
                _show(next(pieces))
            else:
                predictions.write(pieces, sys.stdout.buffer, ".csv")
    return 0


def load_run(arguments: Arguments, terminal: Terminal, also_settable: Sequence[str] = ()) -> "Trained":
    if not arguments.paths:
        raise Refused(f"`trainer {arguments.verb}` needs the folder of a run. `trainer runs` lists them.")
    checkpoint = arguments.take("checkpoint", "best")
    for each in arguments.overrides:
        if not any(fnmatchcase(each.key, pattern) for pattern in (*_SETTABLE, *also_settable)):
            raise Refused(
                f"`trainer {arguments.verb}` does not take {each.key}. See `trainer {arguments.verb} --help`."
            )
    with importing():
        from trainer.training.trained import load

    return load(arguments.paths[0], checkpoint, [Override("runner.device", "auto"), *arguments.overrides], terminal)


def output_path(arguments: Arguments, suffixes: Sequence[str]) -> Path | None:
    out = arguments.take_path("out")
    if out and out.suffix.lower() not in suffixes:
        raise Refused(f"out={out}: expected a file that ends in {' or '.join(suffixes)}.")
    if out and arguments.paths:
        refuse_to_replace(out, [arguments.paths[0] / name for name in OWN_FILES])
    return out


def _continue_text(arguments: Arguments, prompt: str) -> int:
    arguments.at_most(1)
    out, length = output_path(arguments, (".txt",)), _take(arguments, "length", Count, 300)
    temperature, top_k = (
        _take(arguments, "temperature", NonNegative, 0.8),
        _take(arguments, "top_k", Count | None, None),
    )
    trained = load_run(arguments, Terminal(quiet=True), also_settable=["seed"])
    from trainer.training.predict import generate

    text = generate(trained, prompt, length, temperature, top_k)
    if out:
        refuse_to_replace(out, trained.config.data.path or ())
        disk.write_text(out, text)
    print(harmless(text))
    return 0


def _take(arguments: Arguments, key: str, annotation: Any, default: Any) -> Any:
    given = arguments.take(key, default)
    try:
        return coerce(given, annotation)
    except Mismatch:
        raise Refused(f"{key}: {complaint(given, annotation)}") from None


def refuse_to_replace(out: Path, inputs: Sequence[Path]) -> None:
    """An existing file inside a folder of inputs counts as one of them."""
    for path in inputs if out.exists() else ():
        if os.path.exists(path) and (out.samefile(path) or out.resolve().is_relative_to(path.resolve())):
            raise Refused(f"out={out} is one of the inputs, or belongs to the run. Choose another name.")


def _show(piece: dict[str, Any]) -> None:
    import pyarrow as pa

    rows = pa.table(piece).slice(0, _ROWS_ON_SCREEN).to_pylist()
    shown = rows_table([{name: value(cell)[:60] for name, cell in list(row.items())[:8]} for row in rows])
    console().print(shown, "", "Those are the first rows and columns. out=FILE.csv writes them all.", sep="\n")
