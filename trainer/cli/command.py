"""`trainer VERB [PATH ...] [key=value ...]`: find the verb, call it, and turn its end into an exit status."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from trainer import urls
from trainer.cli.importing import importing
from trainer.cli.verbs import VERBS
from trainer.errors import NotUploaded, Refused, TrainerError, explain, suggest
from trainer.processes import exit_now
from trainer.shutdown import clean_up
from trainer.signals import Interrupted, interrupt_on_signals, interrupted_by

# What other trainers call our verbs.
_SYNONYMS = {"train": "fit", "test": "eval", "validate": "eval", "infer": "predict", "generate": "predict"}


def run_command(words: Sequence[str]) -> NoReturn:
    interrupt_on_signals()
    urls.begin_command()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not end the run
    status = _exit_status(words)
    try:
        clean_up(hurried=status > 128)
    finally:
        exit_now(status)


def _exit_status(words: Sequence[str]) -> int:
    try:
        return _run_verb(*words)
    except Interrupted as interruption:
        return 128 + interruption.number
    except BrokenPipeError:
        return 1
    except Exception as error:
        if (number := interrupted_by()) and not isinstance(error, NotUploaded):
            return 128 + number  # an import that is cut short fails with an error of its own
        if not getattr(error, "told_elsewhere", False):
            _print_error(error)
        return error.exit_status if isinstance(error, TrainerError) else 1


def _run_verb(name: str, *words: str) -> int:
    if name == "fit" and (multirun := {"-m", "--multirun"} & set(words)):
        name, words = "sweep", tuple(word for word in words if word not in multirun)
    if name not in VERBS:
        hint = f"Did you mean `trainer fit {name}`?" if "=" in name else suggest(_SYNONYMS.get(name, name), VERBS)
        raise Refused(f"There is no command {name!r}. {hint}")
    with importing():
        from trainer.cli.arguments import Arguments

        run_verb = getattr(import_module(f"trainer.cli.{VERBS[name].module}"), f"run_{name}")
    arguments = Arguments.parse(name, words)
    if name in ("fit", "resume", "sweep"):  # these upload to a URL as they go, and not at the end
        return run_verb(arguments)
    from trainer.remote.copies import local_copies

    with local_copies(arguments.paths, arguments.outputs, with_weights=name != "runs"):
        return run_verb(arguments)


def _print_error(error: Exception) -> None:
    from trainer.report.text import harmless

    heading = "Refused" if isinstance(error, Refused) else "Failed"
    message = explain(error)
    if not isinstance(error, NotUploaded):  # which must say where the local copy is
        message = urls.with_urls(message)
    print(f"{heading}: {harmless(message)}", file=sys.stderr)
