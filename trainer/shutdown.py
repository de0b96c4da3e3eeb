"""What Python does for a program as it exits, without the third of a second that it takes to tear torch down."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
import weakref
from contextlib import suppress
from types import FrameType, ModuleType
from typing import Any

from trainer.processes import kill_children

_SECONDS_FOR_THREADS = 3
# This package, Python's own library, and the script that was run.
_NOT_THE_USERS = tuple(os.path.dirname(file) + os.sep for file in (__file__, os.__file__, sys.executable))
_PLAIN_FILES = (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)


def clean_up(hurried: bool = False) -> None:
    """Wait for threads, run the `atexit` handlers and write out open files. Nothing but `exit_now` may follow.

    After a signal we are `hurried`, and do not wait long for a thread: it may be the read that hung.
    """
    _wait_for_threads(_SECONDS_FOR_THREADS if hurried else 0)
    kill_children()
    atexit._run_exitfuncs()
    files = _open_files()
    _flush(files)
    _release_user_objects()
    for file in files:
        if not isinstance(file, _PLAIN_FILES):  # a compressed file is whole only once it is closed
            with suppress(Exception):
                file.close()
    _flush(files)
    if ctypes := sys.modules.get("ctypes"):
        ctypes.CDLL(None).fflush(None)  # what extensions wrote through C's stdio


def forget_parent() -> None:
    """In a forked child, leave the parent's exit handlers and open files to the parent."""
    gc.freeze()  # which hides everything so far from `_open_files`
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):  # such as the one that removes a TemporaryDirectory
        finalizer.atexit = False
    finalize._registered_with_atexit = False
    if logging := sys.modules.get("logging"):
        atexit.register(logging.shutdown)


def _wait_for_threads(seconds: int) -> None:
    """For as long as it takes, if `seconds` is 0."""

    def give_up(number: int, frame: FrameType | None) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    with suppress(TimeoutError):
        signal.alarm(seconds)
        threading._shutdown()  # type: ignore[attr-defined]  # unlike join(), this also ends idle thread pools
        signal.alarm(0)


def _open_files() -> list[Any]:
    """Those opened since the collector was last frozen, as it is once torch has been imported."""
    objects = gc.get_objects()
    zip_file = getattr(sys.modules.get("zipfile"), "ZipFile", io.IOBase)
    file_types = {kind for kind in set(map(type, objects)) if {io.IOBase.__base__, zip_file} & set(kind.__mro__)}
    return [candidate for candidate in objects if type(candidate) in file_types]


def _flush(files: list[Any]) -> None:
    for file in files:
        with suppress(Exception):  # closed already, most likely
            file.flush()


def _release_user_objects() -> None:
    """Drop the globals of the user's modules, so that what closes itself when deleted does, as an HDF5 file would."""
    namespaces = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    own = [names for names in namespaces if _is_users_file(names.get("__file__") or "")]
    if own:
        gc.collect()
    for names in own:
        for name in reversed(list(names)):
            # Modules, classes and functions stay, for the destructors that use them.
            if not (name.startswith("__") or callable(names.get(name)) or type(names.get(name)) is ModuleType):
                names.pop(name, None)


def _is_users_file(file: str) -> bool:
    return os.path.isabs(file) and not file.startswith(_NOT_THE_USERS) and "-packages/" not in file
