"""What the verbs that use a model share: opening a run, and an `out=` that replaces nothing it should not."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trainer import urls
from trainer.cli.arguments import Arguments
from trainer.cli.importing import importing
from trainer.config.fields import Trait, keys_with
from trainer.config.overrides import Override
from trainer.config.settings import Config
from trainer.errors import Refused
from trainer.report.terminal import Terminal
from trainer.store.folder import OWN_FILES

if TYPE_CHECKING:
    from trainer.inference.predictor import Predictor

# How to run and how to read new files. Anything else would describe a model other than the one that was trained.
_RUNNING = ["runner.*", "run.code", "trust", "task.metrics", *keys_with(Config, Trait.LOADING)]
_READING = "input target column labels missing header names separator encoding sheet decimal dates".split()
SETTABLE = [*_RUNNING, *(f"data.{key}" for key in ("test", "test.*", "test_path", *_READING))]


def load_run(arguments: Arguments, terminal: Terminal) -> "Predictor":
    """Open the run or ensemble that the first path names."""
    if not arguments.paths:
        raise Refused(f"`trainer {arguments.verb}` needs the folder of a run. `trainer runs` lists them.")
    checkpoint = arguments.take("checkpoint", "best" if arguments.verb == "eval" else "final")
    arguments.allow_only(SETTABLE)
    with importing():
        from trainer.inference.runs import open_run

    return open_run(arguments.paths[0], checkpoint, [Override("runner.device", "auto"), *arguments.overrides], terminal)


def output_path(arguments: Arguments, suffixes: Sequence[str]) -> Path | None:
    """The file that `out=` names, which must have one of these endings and be none of the run's own."""
    out = arguments.take_path("out")
    if out and out.suffix.lower() not in suffixes:
        raise Refused(f"out={out}: expected a file that ends in {' or '.join(suffixes)}.")
    if out and arguments.paths:
        refuse_to_replace(out, [arguments.paths[0] / name for name in OWN_FILES])
    return out


def refuse_to_replace(out: Path, inputs: Sequence[Path]) -> None:
    """Refuse an `out` that is one of the inputs, or an existing file inside a folder of them."""
    for path in filter(os.path.exists, inputs):
        if urls.copy_of(out):
            replaces = f"{urls.shown(out)}/".startswith(f"{urls.shown(path)}/")
        else:
            replaces = out.exists() and (out.samefile(path) or out.resolve().is_relative_to(path.resolve()))
        if replaces:
            raise Refused(f"out={out} is one of the inputs, or belongs to the run. Choose another name.")
