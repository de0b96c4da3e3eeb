"""Decoded data, kept on disk and memory-mapped, so that runs and trials decode once and share the pages."""

import errno
import fcntl
import hashlib
import json
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from trainer import disk
from trainer.config.coerce import Bytes, Mismatch, coerce, complaint
from trainer.errors import Refused
from trainer.remote.copies import cached_copies

Arrays = dict[str, NDArray[Any]]
VERSION = 2
_USUAL_LIMIT = "20GB"
_MOST_DIGESTS = 10_000  # of files, remembered beside the entries
_bypassed = ContextVar("bypassed", default=False)


@dataclass
class Entry:
    arrays: Arrays
    notes: Any  # whatever JSON the decoder returned


class Writer:
    """Builds arrays on disk a piece at a time, so that none has to fit in memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.arrays: dict[str, dict[str, Any]] = {}

    def append(self, name: str, rows: NDArray[Any]) -> None:
        first = {"file": f"{len(self.arrays)}.bin", "dtype": rows.dtype.str, "shape": [0, *rows.shape[1:]]}
        array = self.arrays.setdefault(name, first)
        array["shape"][0] += len(rows)
        with (self.folder / array["file"]).open("ab") as file:
            file.write(np.ascontiguousarray(rows, array["dtype"]).reshape(-1).view(np.uint8).data)

    def length(self, name: str) -> int:
        return self.arrays[name]["shape"][0] if name in self.arrays else 0


def folder() -> Path:
    return Path(os.environ.get("TRAINER_CACHE") or platformdirs.user_cache_dir("trainer"))


def limit() -> int:
    """The bytes above which entries are evicted."""
    text = os.environ.get("TRAINER_CACHE_LIMIT") or _USUAL_LIMIT
    try:
        return int(coerce(text, Bytes))
    except Mismatch:
        raise Refused(f"TRAINER_CACHE_LIMIT: {complaint(text, Bytes)}") from None


def cached(name: str, options: Any, content: str, decode: Callable[[Writer], Any]) -> Entry:
    """What `decode` writes, from the cache if it is there.

    A source's `name` and `options` keep one entry, which is replaced when its `content` changes.
    """
    most_bytes = limit()
    key = hashlib.sha256(json.dumps([VERSION, name, options], default=str).encode()).hexdigest()[:24]
    with disk.writing(folder(), "TRAINER_CACHE moves the cache."):
        try:
            if not _bypassed.get():
                with _locked(folder() / f"entry-{key}") as path:
                    if not (entry := _open(path, content)):
                        entry = _store(path, name, content, decode)
                        evict(most_bytes)
                    return entry
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
                raise
        with tempfile.TemporaryDirectory() as scratch:  # a read-only home costs time, not the run
            return _store(Path(scratch, "entry"), name, content, decode)


@contextmanager
def bypassed() -> Iterator[None]:
    """Keep nothing of what is decoded within this block, as for a file that will never be read again."""
    token = _bypassed.set(True)
    try:
        yield
    finally:
        _bypassed.reset(token)


def entries() -> list[tuple[str, int]]:
    """The name and size in bytes of each entry."""
    found = [path.parent for path in sorted(folder().glob("entry-*/index.json"))]
    decoded = [(disk.read_json(path / "index.json")["name"], _size(path)) for path in found]
    return decoded + [(copy.url, copy.size) for copy in cached_copies()]


def clear() -> None:
    """Remove every entry. That is safe beside running jobs, which keep what they have mapped."""
    for lock in folder().glob("entry-*.lock"):
        with _locked(lock.with_suffix("")) as path:
            _remove(path)
    for copy in cached_copies():
        copy.remove_if_idle()
    shutil.rmtree(folder() / "digests", ignore_errors=True)


def release(arrays: Iterable[NDArray[Any]]) -> None:
    """Let go of the pages of memory-mapped arrays. They are read again when next touched."""
    for array in arrays:
        if (mapping := mapping_of(array)) is not None:
            mapping.madvise(mmap.MADV_DONTNEED)


def mapping_of(array: NDArray[Any]) -> mmap.mmap | None:
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, mmap.mmap) else None


def in_pieces(array: NDArray[Any], rows: NDArray[np.integer] | None = None) -> Iterator[NDArray[Any]]:
    """The array, or some sorted rows of it, a few megabytes at a time, keeping no page mapped."""
    stride = max(1, 2**24 // max(8, array[:1].nbytes, array.strides[0]))
    for start in range(0, len(array), stride):
        if rows is None:
            yield np.array(array[start : start + stride])
        else:
            first, last = np.searchsorted(rows, np.array([start, min(start + stride, len(array))], rows.dtype))
            yield array[rows[first:last]]
        if len(array) > stride:
            release([array])


def sparingly(gather: Callable[[Any], NDArray[Any]], arrays: Collection[NDArray[Any]]) -> Callable[[Any], NDArray[Any]]:
    """Wrap `gather` so that rows from all over these arrays do not map all of the arrays at once. Rows are sorted."""

    def piece_by_piece(rows: NDArray[np.integer]) -> NDArray[Any]:
        pieces = []
        for some in np.array_split(rows, min(len(rows), 1 + sum(array.nbytes for array in arrays) // 2**25)):
            pieces.append(gather(some))
            release(arrays)
        return np.concatenate(pieces)

    return piece_by_piece


@contextmanager
def _locked(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with FileLock(path.with_suffix(".lock")):
        yield path


def evict(most_bytes: int) -> None:
    """Remove the entries that were used longest ago until the cache is within its limit, or all left are in use."""
    paths = [path for path in folder().glob("entry-*") if path.suffix != ".lock"]  # with what a kill left half written
    stored: list[tuple[int, int, Callable[[], bool]]] = [
        *((_last_use(path), _size(path), partial(_remove_if_idle, path.with_suffix(""))) for path in paths),
        *((copy.last_use, copy.size, copy.remove_if_idle) for copy in cached_copies()),
    ]
    excess = sum(size for _, size, _ in stored) - most_bytes
    for _, size, remove_if_idle in sorted(stored, key=lambda item: item[0]):
        if excess > 0 and remove_if_idle():
            excess -= size
    digests = list(folder().glob("digests/*"))
    if len(digests) > _MOST_DIGESTS:
        for path in sorted(digests, key=_last_use)[:-_MOST_DIGESTS]:
            path.unlink(missing_ok=True)


def _remove_if_idle(path: Path) -> bool:
    """Remove an entry unless a process is writing it, opening it, or has one of its arrays mapped."""
    with suppress(Timeout, OSError), FileLock(path.with_suffix(".lock"), timeout=0), ExitStack() as files:
        for array in path.glob("*.bin"):
            fcntl.flock(files.enter_context(array.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        _remove(path)
        return True
    return False


def _size(path: Path) -> int:
    try:
        return sum(file.stat().st_size for file in path.iterdir())
    except OSError:  # another process has just removed it
        return 0


def _last_use(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


def _open(path: Path, content: str) -> Entry | None:
    """The entry, if it is whole and of this content. Opening it counts as a use."""

    def mapped(file: str, dtype: str, shape: list[int]) -> NDArray[Any]:
        if not all(shape):
            return np.empty(shape, dtype)
        with (path / file).open("rb") as opened:
            # The mapping keeps the file open, and with it this sign of being in use, until the array is dropped.
            with suppress(OSError):
                fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return np.asarray(np.memmap(opened, dtype, "c", shape=tuple(shape)))

    try:
        index = json.loads((path / "index.json").read_bytes())
        if index["content"] != content:
            return None
        with suppress(OSError):
            os.utime(path)
        return Entry({name: mapped(**array) for name, array in index["arrays"].items()}, index["notes"])
    except (OSError, ValueError):
        return None


def _store(path: Path, name: str, content: str, decode: Callable[[Writer], Any]) -> Entry:
    _remove(path)
    writer = Writer(path.with_suffix(".part"))
    writer.folder.mkdir()
    try:
        index = {"name": name, "content": content, "notes": decode(writer), "arrays": writer.arrays}
        (writer.folder / "index.json").write_text(json.dumps(index))
        for file in writer.folder.iterdir():
            disk.sync(file)
        writer.folder.rename(path)
    finally:
        shutil.rmtree(writer.folder, ignore_errors=True)
    entry = _open(path, content)
    assert entry
    return entry


def _remove(path: Path) -> None:
    for stale in (path, path.with_suffix(".part")):
        shutil.rmtree(stale, ignore_errors=True)
