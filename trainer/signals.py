"""SIGINT, SIGTERM and SIGHUP. At first they end the command; once there is work to lose, they ask for a stop."""

import _thread
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import NoReturn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECONDS_TO_UNWIND = 5  # for StopNow to get out of a read, before the process is ended without a save
_POLL_SECONDS = 0.25

_interrupted_by: int | None = None


class Interrupted(BaseException):
    """A signal came when there was nothing to save."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class StopNow(Interrupted):
    """Raised out of a read that is still blocked some seconds after a stop signal."""


class _Reads:
    """A context manager that only notes which read is under way, so that a step pays next to nothing for it."""

    __slots__ = ("count", "current")

    def __init__(self) -> None:
        self.count = 0
        self.current: int | None = None

    def __enter__(self) -> None:
        self.current = self.count = self.count + 1

    def __exit__(self, *_: object) -> None:
        self.current = None


class StopRequest:
    """`signal` is the first stop signal that came, for the training loop to poll."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._interrupts = 0
        self._reads = _Reads()
        self._overdue_read: int | None = None

    def interruptible(self) -> _Reads:
        """Use `with` around a wait for data. If that is still blocked soon after a signal, it raises `StopNow`."""
        return self._reads

    def handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            self._interrupts += 1
        if self._interrupts > 1:
            if "ipykernel" in sys.modules:  # ending a notebook's kernel would lose all else that it holds
                raise Interrupted(number)
            _exit_at_once(number)
        self.signal = self.signal or number
        if self._overdue_read is not None and self._overdue_read == self._reads.current:
            self._overdue_read = None
            raise StopNow(self.signal)

    def break_blocked_reads(self, patience: float, number: int, done: threading.Event) -> None:
        """Watch from another thread, once the signal `number` has come, for a read that takes over `patience`."""
        read, since, nudged_at = None, 0.0, 0.0
        while True:
            now = time.monotonic()
            if read is None or read != self._reads.current:
                read, since = self._reads.current, now
            elif now - since > patience + _SECONDS_TO_UNWIND:  # in C code, where Python runs no handler
                _exit_at_once(number, "A read is blocked. `trainer resume` goes on from the last checkpoint.\n")
            elif now - max(since, nudged_at) > patience:
                self._overdue_read, nudged_at = read, now
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            if done.wait(_POLL_SECONDS):
                return


@contextmanager
def stop_requests(patience: float | None = 2) -> Iterator[StopRequest]:
    """Turn signals into a request that the caller polls. A second SIGINT ends the process there and then.

    `patience` is how many seconds an `interruptible` read may take after a signal; None if the caller has no reads.
    """
    request = StopRequest()
    request.signal = interrupted_by()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _heeded_signals():
                previous = signal.signal(number, request.handle)
                # A calling program gets its handlers back. Our own command is ending, and must not be cut short.
                if previous is not interrupt:
                    stack.callback(signal.signal, number, previous)
            if patience is not None:
                stack.enter_context(_on_signal(partial(request.break_blocked_reads, patience)))
        yield request


def interrupt(number: int, _: FrameType | None) -> None:
    """The handler for as long as there is nothing to save."""
    global _interrupted_by
    if number in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        signal.raise_signal(number)  # another thread took it during `signals_held`; now it waits for this one
        return
    _interrupted_by = _interrupted_by or number
    raise Interrupted(number)


def interrupted_by() -> int | None:
    """The signal that raised `Interrupted`, if one did. The code that it hit may have caught or replaced the error."""
    return _interrupted_by


def interrupt_on_signals() -> None:
    sys.unraisablehook = _repeat_lost_signal
    for number in _heeded_signals():
        signal.signal(number, interrupt)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def ignore_signals() -> None:
    """For a helper process. Terminals and job schedulers signal every process, and the main one needs its helpers."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextmanager
def signals_held() -> Iterator[None]:
    """Put off stop signals while a child process starts, since an error in Python's fork hooks leaves locks held.

    In the child they stay put off until it calls `interrupt_on_signals` or `ignore_signals`.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _repeat_lost_signal(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops an error that is raised in a destructor or a hook. If a signal raised it, send that again."""
    error = unraisable.exc_value
    if not isinstance(error, Interrupted):
        sys.__unraisablehook__(unraisable)
    elif not isinstance(error, StopNow):  # which `break_blocked_reads` repeats
        # A bare thread, since the interrupted code may hold the locks of `threading`.
        _thread.start_new_thread(_send_later, (error.number,))


def _send_later(number: int) -> None:
    time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), number)


def _heeded_signals() -> list[int]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]


@contextmanager
def _on_signal(action: Callable[[int, threading.Event], None]) -> Iterator[None]:
    """Call `action` in a thread at the first stop signal, even if the main thread is blocked in C code.

    It is given the signal's number, and an event that is set when the block ends.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    done = threading.Event()

    def wait_for_signal() -> None:
        while not done.is_set():
            if (number := os.read(reader, 1)[0]) in STOP_SIGNALS:
                action(number, done)

    thread = threading.Thread(target=wait_for_signal, name="trainer-signals", daemon=True)
    previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    thread.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        done.set()
        with suppress(BlockingIOError):
            os.write(writer, b"\0")
        thread.join()
        os.close(reader)
        os.close(writer)


def _exit_at_once(number: int, message: str = "") -> NoReturn:
    with suppress(OSError):
        if os.isatty(1):
            os.write(1, b"\x1b[?25h\n")  # the live display hides the cursor
        os.write(2, message.encode())
    os._exit(128 + number)


# Otherwise a signal to a forked child would pass for one to its parent.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
