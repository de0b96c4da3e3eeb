"""Keep two jobs from writing one URL, with nothing but files that any store can write and list.

A writer keeps rewriting a file of its own under `.leases/`. One whose file stands still is taken for dead, and is
replaced by a writer of a higher generation. Times are those of the local clock alone, so machines need not agree.
A lease's name is GENERATION-OWNER-RANDOM.
"""

import math
import random
import socket
import sys
import threading
import time
import uuid
from typing import TYPE_CHECKING

from trainer.errors import Failed, Refused

if TYPE_CHECKING:
    from trainer.remote.filesystem import Remote

FOLDER = ".leases"
RENEW_SECONDS, _EXPIRY_SECONDS = 3, 12


class TakenOver(Failed):
    """Another job took this one for dead, and now writes the URL."""


class Lease:
    def __init__(self, remote: "Remote", name: str) -> None:
        self.remote, self.name = remote, name
        self._renewed_at = -math.inf
        self._lock = threading.Lock()

    @classmethod
    def acquire(cls, remote: "Remote", owner: str) -> "Lease":
        """The caller must be the `owner`'s only living job, so that its earlier leases need not be waited out."""
        while True:
            expired = _wait_out_holders(remote, owner)
            generation = max(map(_generation, expired), default=0) + 1
            lease = cls(remote, f"{generation}-{owner}-{uuid.uuid4().hex}")
            lease._write()
            for name in expired:
                remote.remove(f"{FOLDER}/{name}")
            if holders(remote) == {lease.name}:
                return lease
            lease.release()  # two came at once, and the one that is back first wins
            time.sleep(random.random())

    def confirm(self) -> None:
        """Renew the lease if that is due. Call this before each write, and at least every `RENEW_SECONDS`."""
        with self._lock:
            if time.time() - self._renewed_at < RENEW_SECONDS:  # this clock also runs while a laptop sleeps
                return
            names = holders(self.remote)
            if self.name not in names or max(map(_generation, names)) > _generation(self.name):
                raise TakenOver(f"{self.remote.name} has been taken over by another job, or deleted.")
            self._write()

    def release(self) -> None:
        with self._lock:
            self.remote.remove(f"{FOLDER}/{self.name}")

    def _write(self) -> None:
        now = time.time()
        self.remote.write(f"{FOLDER}/{self.name}", f"{socket.gethostname()} {now}".encode())
        self._renewed_at = now


def holders(remote: "Remote") -> set[str]:
    return {name for name in remote.files(FOLDER) if name.partition("-")[0].isdigit()}


def _generation(name: str) -> int:
    return int(name.partition("-")[0])


def _wait_out_holders(remote: "Remote", owner: str) -> set[str]:
    """The leases that are there, once those of others have stood still for long enough. Refuses if one is renewed."""
    first_content: dict[str, bytes] = {}
    deadline = 0.0
    while True:
        names = holders(remote)
        others = [name for name in names if f"-{owner}-" not in name]
        if others and not first_content:
            print(f"Waiting {_EXPIRY_SECONDS} seconds to see if a job still writes {remote.name}", file=sys.stderr)
        for name in others:
            content = remote.read(f"{FOLDER}/{name}") or b""
            if name not in first_content:
                first_content[name], deadline = content, time.monotonic() + _EXPIRY_SECONDS
            elif content and content != first_content[name]:
                host = content.decode(errors="replace").rpartition(" ")[0]
                raise Refused(f"{remote.name} is in use by another job, on {host}.")
        if not others or time.monotonic() > deadline:
            return names
        time.sleep(0.5)
