"""Notice that files have changed: between one sitting of a run and the next, and while it reads them."""

import hashlib
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from trainer.data.readers.files import is_visible
from trainer.errors import Failed

# Of one folder: the files that are listed, those of them that are read, and the bytes that are read.
_MOST_LISTED, _MOST_READ, _MOST_BYTES = 1_000_000, 10_000, 64 << 20
_PIECES = 4  # in which a file is read that is too large to read whole
_WAIT_PER_CHECK = 100  # times as long as the last one took
# What changes beside the data without being data. A folder that holds one of the markers is a run, a sweep or a venv.
_NOT_DATA = (".py", ".pyc", ".ipynb", ".md", ".log", ".out", ".err", ".lock", ".tmp", "-wal", "-shm", "-journal")
_OUTPUT_FOLDERS = {"wandb", "mlruns", "lightning_logs"}
_MARKERS = {"run.json", "sweep.json", "pyvenv.cfg"}

Stamp = tuple[int, int, int]  # inode, size and time of the last write


@dataclass
class _Watched:
    stamp: Stamp
    checksum: int | None  # if all of the file was read


class FileWatch:
    """Ends the run when a file changes that its samples are read from."""

    def __init__(self, mapped: Iterable[Path] = ()) -> None:
        """A `mapped` file may be deleted, or have another take its name, since the run keeps the one it has."""
        self.files = {str(path): _Watched(stamp, None) for path in mapped if (stamp := _stamp(str(path)))}
        self.mapped = set(self.files)
        self.not_before = 0.0

    def add(self, path: str, most_bytes: int) -> str:
        """Watch a file, and return a digest of its size and of up to `most_bytes` of it."""
        if not (stamp := _stamp(path)):
            return ""
        checksum = _checksum(path, stamp[1], most_bytes)
        self.files[path] = _Watched(stamp, checksum if stamp[1] <= most_bytes else None)
        return f"{stamp[1]} {checksum}"

    def check_if_due(self) -> None:
        """Check, but spend no more than a hundredth of the time on that."""
        if (began := time.monotonic()) >= self.not_before:
            self.check()
            self.not_before = began + _WAIT_PER_CHECK * (time.monotonic() - began)

    def check(self) -> None:
        for path, watched in self.files.items():
            stamp = _stamp(path)
            if stamp == watched.stamp or (path in self.mapped and (not stamp or stamp[0] != watched.stamp[0])):
                continue
            size = watched.stamp[1]
            if stamp and stamp[1] == size and watched.checksum is not None:
                watched.stamp = stamp
                if _checksum(path, size, size) == watched.checksum:
                    continue
            raise Failed(
                f"{path} {'changed' if stamp else 'was removed'} while this run was reading it. "
                "With the file as it was, `trainer resume` goes on from the last checkpoint."
            )


def folder_digests(folder: Path, watch: FileWatch) -> dict[str, str]:
    """A digest for each kind of file in a folder, under a name such as `400 .npy files`. Those read are watched.

    The digests hold the files' names, and the content of as many as is quick. They do not change when it is copied.
    """
    by_suffix = defaultdict(list)
    for name in islice(_data_files(str(folder), "", set()), _MOST_LISTED):
        by_suffix[os.path.splitext(name)[1].lower()].append(name)
    digests = {}
    for suffix, names in by_suffix.items():
        read = [os.path.join(folder, name) for name in names[:: 1 + (len(names) - 1) // _MOST_READ]]
        contents = [watch.add(path, _MOST_BYTES // len(read)) for path in read]
        digest = hashlib.sha256(os.fsencode("\0".join(names + contents))).hexdigest()
        digests[" ".join(filter(None, [str(len(names)), suffix, "files"]))] = digest
    return digests


def _data_files(folder: str, prefix: str, visited: set[str]) -> Iterator[str]:
    """The names of the files below a folder, sorted. Links are followed once."""
    try:
        entries = sorted((entry for entry in os.scandir(folder) if is_visible(entry.name)), key=lambda e: e.name)
    except OSError:
        return
    if (real := os.path.realpath(folder)) in visited or any(entry.name in _MARKERS for entry in entries):
        return
    visited.add(real)
    # As with `root="."`: the loose files of a project's own folder are notes, configs and predictions.
    is_project = not prefix and any(entry.name.endswith(".py") for entry in entries)
    for entry in entries:
        if entry.is_dir() and entry.name not in _OUTPUT_FOLDERS:
            yield from _data_files(entry.path, f"{prefix}{entry.name}/", visited)
        elif entry.is_file() and not is_project and not entry.name.endswith(_NOT_DATA):
            yield prefix + entry.name


def _stamp(path: str) -> Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _checksum(path: str, size: int, most_bytes: int) -> int:
    """Of the whole file or, if it has more than `most_bytes`, of pieces from its start to its end."""
    length = size if size <= most_bytes else most_bytes // _PIECES
    offsets = [0] if size <= most_bytes else [(size - length) * piece // (_PIECES - 1) for piece in range(_PIECES)]
    checksum = 0
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        for offset in offsets:
            checksum = zlib.crc32(os.pread(file.fileno(), length, offset), checksum)
    return checksum
