"""The `trainer` command. Help is answered here, before anything slow has been imported."""

import os
import sys
from contextlib import suppress
from typing import NoReturn

from trainer.cli.help import help_for


def run() -> NoReturn:
    words = sys.argv[1:]
    if text := help_for(words):
        with suppress(BrokenPipeError):
            print(text, flush=True)
        os._exit(0)  # or Python would try the closed pipe again as it ends

    from trainer.cli.command import run_command

    run_command(words)
