"""Find the files that a path key names, and fingerprint them."""

import glob
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from trainer import disk
from trainer.config.settings import PATH_KEYS, DataConfig
from trainer.data import cache
from trainer.errors import Failed, Refused, abridge, suggest

TABLE_SUFFIXES = ".csv .tsv .tab .data .parquet .pq .jsonl .ndjson .xlsx .xlsm .xls .ods".split()
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


def split_paths(config: DataConfig) -> dict[str, list[Path]]:
    """The files or folders of each split that has any."""
    if not config.path:
        raise Refused("data.path needs a value: the file, folder or glob to train on.")
    given = {split: getattr(config, key) for split, key in PATH_KEYS.items()}
    return {split: expand(paths, config.component.where(PATH_KEYS[split])) for split, paths in given.items() if paths}


def expand(paths: Sequence[Path], where: str) -> list[Path]:
    """A path that exists stands for itself; any other is a glob."""
    found: list[Path] = []
    for path in paths:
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
    return Path(path.name.lower().removesuffix(".gz")).suffix


def digest(files: Iterable[Path]) -> str:
    return hashlib.sha256("".join(map(_file_digest, files)).encode()).hexdigest()


def fingerprints(paths: Mapping[str, Sequence[Path]]) -> dict[str, dict[str, str]]:
    """For each split's files, under the key that names them."""
    return {key_of(split): {"name": abridge(each, 3), "digest": digest(each)} for split, each in paths.items()}


def key_of(split: str) -> str:
    return f"data.{PATH_KEYS[split]}"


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
