"""Find the files that a path key names, and fingerprint them."""

import glob
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from trainer.config.settings import DataConfig
from trainer.errors import Refused, abridge, suggest

PATH_KEYS = {"train": "path", "val": "val_path", "test": "test_path"}


def split_paths(config: DataConfig) -> dict[str, list[Path]]:
    """The files or folders of each split that has any."""
    if not config.path:
        raise Refused(f"data.path needs a value: the {config.component.name.lower()} to train on.")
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


def natural_order(path: Path) -> list[tuple[int, str]]:
    """A sort key that puts part-2 before part-10."""
    return [(int(piece), "") if piece.isdecimal() else (-1, piece) for piece in re.split(r"(\d+)", str(path))]


def digest(files: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for path in files:
        try:
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise Refused(f"Cannot read {path}: {error.strerror}.") from None
    return whole.hexdigest()


def fingerprint(files: Sequence[Path]) -> dict[str, str]:
    return {"name": abridge(files, 3), "digest": digest(files)}


def _glob(pattern: Path) -> list[Path]:
    # The folders that exist are taken as they are, brackets and all.
    root = next(parent for parent in pattern.parents if os.path.isdir(parent))
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return sorted((root / match for match in matches), key=natural_order)
