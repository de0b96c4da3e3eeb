"""What every child process of ours has in common."""

import multiprocessing
import os
import signal
import sys
import threading
from typing import NoReturn


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def die_with_parent() -> None:
    """End this process as soon as its parent is gone, even if that was killed outright."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def describe_exit(exitcode: int | None) -> str:
    if exitcode is not None and exitcode < 0:
        cause = ", perhaps for lack of memory" if exitcode == -signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-exitcode).name}{cause}"
    return f"exited with status {exitcode}"


def exit_now(status: int) -> NoReturn:
    """Leave without tearing the interpreter down, which takes a third of a second once torch is loaded."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
