"""Find the files that a path key names, and fingerprint them."""

import glob
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer import disk
from trainer.config.settings import PATH_KEYS, DataConfig
from trainer.data import cache
from trainer.errors import Failed, Refused, abridge, suggest
from trainer.remote.copies import fetch

TABLE_SUFFIXES = ".csv .tsv .tab .data .parquet .pq .jsonl .ndjson .xlsx .xlsm .xls .ods".split()
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


def split_paths(config: DataConfig) -> dict[str, list[Path]]:
    """The files or folders of each split that has any. Several validation sets are named `val/NAME`."""
    if not config.path:
        raise Refused("data.path needs a value: the file, folder or glob to train on.")
    given = with_named_splits({split: getattr(config, key) for split, key in PATH_KEYS.items()})
    where = config.component.where
    return {split: expand(paths, where(key_of(split).removeprefix("data."))) for split, paths in given.items()}


def with_named_splits(given: Mapping[str, Any]) -> dict[str, Any]:
    """The splits that are set, with a mapping under `val` spelt out as `val/NAME`."""
    splits = {}
    for split, value in given.items():
        if not isinstance(value, dict):
            splits[split] = value
            continue
        for name in value:
            if not re.fullmatch(r"[\w-]+", str(name)):
                raise Refused(f"A validation set's name takes letters, digits, _ and -, but one is called {name!r}.")
            splits[f"{split}/{name}"] = value[name]
    return {split: value for split, value in splits.items() if value}


def expand(paths: Sequence[Path], where: str) -> list[Path]:
    """The files and folders that these paths name. One that exists stands for itself; any other is a glob."""
    found: list[Path] = []
    for path in map(fetch, paths):
        matches = [path] if os.path.exists(path) else _glob(path)
        if not matches:
            beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
            raise Refused(f"{where}: there is no {path}. {suggest(path.name, beside) if beside else ''}".strip())
        found += matches
    return found


def natural_order(path: Path | str) -> list[str]:
    """A sort key that puts part-2 before part-10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), str(path)]


def is_visible(name: str) -> bool:
    """False for what operating systems, editors and archives leave lying about."""
    return not name.startswith((".", "~$", "__MACOSX", "__pycache__", "@eaDir", "_SUCCESS"))


def visible(folder: Path) -> list[Path]:
    """What a folder holds, in natural order and without clutter."""
    try:
        return [folder / name for name in sorted(filter(is_visible, os.listdir(folder)), key=natural_order)]
    except OSError as error:
        raise Refused(f"Cannot read {folder}: {error.strerror}.") from None


def within(paths: Sequence[Path], is_wanted: Callable[[Path], bool], lack: str) -> list[Path]:
    """Each file as it is, and in place of each folder the wanted files in it."""
    found = []
    for path in paths:
        if not (inside := list(filter(is_wanted, visible(path))) if path.is_dir() else [path]):
            raise Refused(f"{path} holds {lack}.")
        found += inside
    return found


def is_table(path: Path) -> bool:
    return suffix_of(path) in TABLE_SUFFIXES and path.is_file()


def suffix_of(path: Path) -> str:
    """The file's suffix in lower case, not counting `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def digest(files: Iterable[Path]) -> str:
    """One digest of the content of all these files."""
    return hashlib.sha256("".join(map(_file_digest, files)).encode()).hexdigest()


def fingerprints(paths: Mapping[str, Sequence[Path]]) -> dict[str, dict[str, str]]:
    """The name and digest of each split's files, under the config key that names them."""
    return {key_of(split): {"name": abridge(files, 3), "digest": digest(files)} for split, files in paths.items()}


def key_of(split: str) -> str:
    """The config key that holds a split's paths, such as `data.val_path.NAME` for `val/NAME`."""
    kind, *name = split.split("/")
    return ".".join(["data", PATH_KEYS[kind], *name])


def _glob(pattern: Path) -> list[Path]:
    # The folders that exist are taken as they are, brackets and all.
    root = next(parent for parent in pattern.parents if os.path.isdir(parent))
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return sorted((root / match for match in matches), key=natural_order)


def _file_digest(path: Path) -> str:
    """A large file's digest is remembered for as long as the file system shows no change to it."""
    try:
        status = path.stat()
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino} "
        # A file written a moment ago could change again within the same tick of the clock.
        memo = _memo(path) if status.st_size > 1_000_000 and time.time() - status.st_ctime > 2 else None
        with suppress(OSError):
            if memo and (known := memo.read_text()).startswith(stamp):
                return known.removeprefix(stamp)
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from None
    if memo:
        with suppress(Failed):
            disk.write_text(memo, stamp + found)
    return found


def _memo(path: Path) -> Path:
    return cache.folder() / "digests" / hashlib.sha256(os.fsencode(path)).hexdigest()[:24]
