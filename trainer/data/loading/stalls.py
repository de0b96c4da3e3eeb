"""Name a read of a user's dataset that has hung, while it hangs."""

import os
import sys
import threading
import time
import traceback
from contextlib import suppress

SECONDS = 120.0
_LOOKS = 12  # counted rather than timed, so that a suspended job does not pass for a hung one


class _Reads:
    """Use `with reads:` around some reads, and `reads.begin` before each. Every process has its own watcher."""

    def __init__(self) -> None:
        self.current: tuple[str, int] | None = None
        self.reader = 0
        self.watcher: threading.Thread | None = None

    def __enter__(self) -> None:
        self.reader = threading.get_ident()
        if not (self.watcher and self.watcher.is_alive()):
            self.watcher = threading.Thread(target=self._watch, name="stalled-reads", daemon=True)
            self.watcher.start()

    def __exit__(self, *_: object) -> None:
        self.current = None

    def begin(self, key: str, index: int) -> None:
        self.current = (key, index)

    def _watch(self) -> None:
        read, looks, due = None, 0, _LOOKS
        while True:
            time.sleep(SECONDS / _LOOKS)
            if read is None or read is not self.current:
                read, looks, due = self.current, 0, _LOOKS
            elif (looks := looks + 1) == due:
                self._tell(*read, minutes=looks * SECONDS / _LOOKS / 60)
                due *= 4

    def _tell(self, key: str, index: int, minutes: float) -> None:
        """Straight to stderr, since a worker or a replica has no other way to the user."""
        frames = traceback.extract_stack(sys._current_frames().get(self.reader))
        ours = [place for place, frame in enumerate(frames) if frame.filename.startswith(os.path.dirname(__file__))]
        where = "".join(traceback.format_list(frames[max(ours, default=0) + 1 :][:8]))
        message = f"Sample {index} of {key} is still being read after {minutes:.0f} minutes (pid {os.getpid()}):\n"
        with suppress(OSError):
            os.write(2, (message + where).encode())


reads = _Reads()
