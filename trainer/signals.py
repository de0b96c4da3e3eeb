"""SIGINT and SIGTERM. At first they end the command at once; once there is work to lose, they ask for a stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(BaseException):
    """A signal came when there was nothing to save."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._interrupts = 0

    def handle(self, number: int, _: FrameType | None) -> None:
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            if os.isatty(1):
                os.write(1, b"\x1b[?25h\n")  # the live display hides the cursor
            os._exit(128 + number)
        self.signal = self.signal or number


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Turn signals into a request that the caller looks at. A second SIGINT ends the process there and then."""
    request = StopRequest()
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, request.handle) for number in STOP_SIGNALS if on_main_thread}
    try:
        yield request
    finally:
        # A calling program gets its handlers back. Our own command is ending, which a late signal must not cut short.
        for number, previous in before.items():
            if previous is not _interrupt:
                signal.signal(number, previous)


def interrupt_on_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, _interrupt)


def _interrupt(number: int, _: FrameType | None) -> None:
    raise Interrupted(number)
