"""Decoded data, kept on disk and memory-mapped, so that runs and trials decode once and share the pages."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock
from numpy.typing import NDArray

from trainer import disk

Arrays = dict[str, NDArray[Any]]
VERSION = 1


def folder() -> Path:
    return Path(os.environ.get("TRAINER_CACHE") or platformdirs.user_cache_dir("trainer"))


def cached(name: str, content: str, decode: Callable[[], Arrays]) -> Arrays:
    """The arrays that `decode` gives. Each `name` keeps one entry, which is replaced when its `content` changes."""
    entry = folder() / hashlib.sha256(f"{VERSION} {name}".encode()).hexdigest()[:24]
    try:
        entry.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(entry.with_suffix(".lock")):
            if (arrays := _open(entry, content)) is None:
                _store(entry, name, content, decode())
                arrays = _open(entry, content)
            assert arrays is not None
            return arrays
    except OSError:  # a cache that is full or read-only costs time, not the run
        return decode()


def _open(entry: Path, content: str) -> Arrays | None:
    try:
        index = json.loads((entry / "index.json").read_bytes())
        if index["content"] != content:
            return None
        return {name: np.load(entry / f"{number}.npy", mmap_mode="c") for number, name in enumerate(index["arrays"])}
    except (OSError, ValueError, EOFError):
        return None


def _store(entry: Path, name: str, content: str, arrays: Arrays) -> None:
    for stale in [entry, *entry.parent.glob(f"{entry.name}.part*")]:
        shutil.rmtree(stale, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{entry.name}.part", dir=entry.parent) as scratch:
        part = Path(scratch, "entry")
        part.mkdir()
        for number, array in enumerate(arrays.values()):
            np.save(part / f"{number}.npy", array)
            disk.sync(part / f"{number}.npy")
        (part / "index.json").write_text(json.dumps({"name": name, "content": content, "arrays": list(arrays)}))
        part.rename(entry)
