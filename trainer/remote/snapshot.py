"""A consistent view of a run or sweep that is being written, in an order that is safe to upload."""

import os
import shutil
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainer.remote.copies import CHECKPOINT_FILE, MANIFEST

# Each of these vouches for what follows it and for the rest of its folder: a result for everything, a sweep's study for
# its trials, a checkpoint for the metrics up to its step. So they are read in this order and uploaded in reverse.
_READ_FIRST = ("result.json", "study.log", "trials", "checkpoints", "metrics.jsonl", "config.yaml", MANIFEST)

Stamp = list[int]  # changes whenever the file does


@dataclass
class File:
    name: str
    stamp: Stamp
    copy: Path | None  # None if the file has been uploaded as it is


class Snapshot:
    """`files` are in the order to upload them. Those that are not yet `uploaded` are set aside in the `outbox`."""

    def __init__(self, root: Path, outbox: Path, uploaded: dict[str, Stamp]) -> None:
        self.root, self.outbox, self.uploaded = root, outbox, uploaded
        self._copies = 0
        shutil.rmtree(outbox, ignore_errors=True)
        outbox.mkdir()
        self.files = self._read(root)[::-1]

    def _read(self, path: Path) -> list[File]:
        with suppress(FileNotFoundError):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode):
                return [self._set_aside(path, _stamp(status))]
            if stat.S_ISDIR(status.st_mode):
                return self._read_checkpoints(path) if path.name == "checkpoints" else self._read_folder(path)
        return []

    def _read_folder(self, folder: Path) -> list[File]:
        files = [file for name in _READ_FIRST for file in self._read(folder / name)]
        others = [name for name in _names(folder) if name not in _READ_FIRST]
        return files + [file for name in others for file in self._read(folder / name)]

    def _read_checkpoints(self, folder: Path) -> list[File]:
        """Read again if one was dropped or saved anew meanwhile: it may be half read, or the newest one's best."""
        while True:
            before = _identities(folder)
            files = [file for name in _names(folder) if name in before for file in self._read(folder / name)]
            if before.items() <= _identities(folder).items():
                return files

    def _set_aside(self, path: Path, stamp: Stamp) -> File:
        name = str(path.relative_to(self.root))
        if self.uploaded.get(name) == stamp:
            return File(name, stamp, None)
        self._copies += 1
        copy = self.outbox / f"{self._copies}{path.suffix}"
        # These are large and never changed in place, so a link will do where the disk has links.
        if CHECKPOINT_FILE.fullmatch(name) or name.endswith(".safetensors"):
            with suppress(OSError):
                copy.hardlink_to(path)
        if not copy.exists():
            shutil.copyfile(path, copy)
        return File(name, stamp, copy)


def stamps(root: Path) -> dict[str, Stamp]:
    return {str(path.relative_to(root)): _stamp(path.stat()) for path in root.rglob("*") if path.is_file()}


def _stamp(status: os.stat_result) -> Stamp:
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def _identities(folder: Path) -> dict[str, int]:
    with os.scandir(folder) as entries:
        return {entry.name: entry.inode() for entry in entries if entry.name[0] != "."}


def _names(folder: Path) -> list[str]:
    """Newest first, without locks and what is half written."""
    return sorted((name for name in os.listdir(folder) if name[0] != "." and not name.endswith(".lock")), reverse=True)
