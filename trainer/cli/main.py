"""`trainer VERB [PATH ...] [key=value ...]`: find the verb, call it, and turn its end into an exit status."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from trainer import __version__, urls
from trainer.cli.verbs import VERBS
from trainer.errors import NotUploaded, Refused, TrainerError, explain, suggest
from trainer.processes import exit_now
from trainer.shutdown import clean_up
from trainer.signals import Interrupted, interrupt_on_signals, interrupted_by

_EXAMPLES = """Examples:
  trainer fit config=mnist
  trainer fit config=mnist model=mlp optim=sgd optim.lr=0.1 optim.momentum=0.9
  trainer fit config=table data.path=titanic.csv data.target=Survived
  trainer fit config=images data.path=photos/
  trainer fit data.path=train.npz model._target_=nets.Mlp train.epochs=3
  trainer sweep config=mnist 'optim.lr=tag(log,interval(1e-4,1e-1))' sweep.trials=30
  trainer resume runs/mnist/20270102-093000 train.epochs=10

`trainer check config=...` prints every key with its value.
Exit status: 0 done or paused, 2 config or data refused, 1 run failed, 128 + N stopped by signal N."""


def run() -> NoReturn:
    interrupt_on_signals()
    urls.begin_command()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not end the run
    status = main(sys.argv[1:])
    try:
        clean_up(hurried=status > 128)
    finally:
        exit_now(status)


def main(arguments: Sequence[str]) -> int:
    try:
        return _dispatch(arguments)
    except Interrupted as interruption:
        return 128 + interruption.number
    except BrokenPipeError:
        return 1
    except Exception as error:
        if (number := interrupted_by()) and not isinstance(error, NotUploaded):
            return 128 + number  # an import that is cut short fails with an error of its own
        from trainer.report.text import harmless

        if not getattr(error, "told_elsewhere", False):
            heading = "Refused" if isinstance(error, Refused) else "Failed"
            message = explain(error) if isinstance(error, NotUploaded) else urls.with_urls(explain(error))
            print(f"{heading}: {harmless(message)}", file=sys.stderr)
        return error.exit_status if isinstance(error, TrainerError) else 1


def _dispatch(arguments: Sequence[str]) -> int:
    name, *rest = arguments or ["--help"]
    if name in ("--version", "-V"):
        print(f"trainer {__version__}")
        return 0
    if name in ("--help", "-h", "help") or {"--help", "-h"} & set(rest):
        print(_help([word for word in arguments if word in VERBS] or list(VERBS)))
        return 0
    if name == "fit" and (multirun := {"-m", "--multirun"} & set(rest)):
        name, rest = "sweep", [word for word in rest if word not in multirun]
    if name not in VERBS:
        hint = f"Did you mean `trainer fit {name}`?" if "=" in name else suggest(name, VERBS)
        raise Refused(f"There is no command {name!r}. {hint}")
    from trainer.cli.arguments import Arguments

    run_verb = getattr(import_module(f"trainer.cli.{VERBS[name].module}"), f"run_{name}")
    parsed = Arguments.parse(name, rest)
    if VERBS[name].module == "train":  # these write a URL as they go
        return run_verb(parsed)
    from trainer.remote.copies import local_copies

    with local_copies(parsed.paths, parsed.outputs, with_weights=name != "runs"):
        return run_verb(parsed)


def _help(names: list[str]) -> str:
    usages = {name: f"trainer {name} {VERBS[name].usage}".rstrip() for name in names}
    verbs = "\n".join(f"  {usage}\n      {VERBS[name].summary}" for name, usage in usages.items())
    return f"Train a model from a YAML config.\n\nUsage:\n{verbs}\n\n{_EXAMPLES}"
