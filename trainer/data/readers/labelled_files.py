"""Files in a folder for every class, perhaps within a folder for every split."""

import hashlib
import os
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.readers import files
from trainer.data.readers.files import SPLIT_WORDS
from trainer.errors import Refused, abridge


@dataclass
class Labelled:
    """The samples of one split."""

    paths: Sequence[Path]  # the folders or tables that they are listed in
    items: list[str]  # paths, or texts
    labels: np.ndarray  # names, or numbers
    column: str | None = None  # the heading of the items, in a table that has one

    @property
    def is_in_table(self) -> bool:
        return self.paths[0].is_file()

    def only(self, kept: np.ndarray) -> "Labelled":
        return replace(self, items=list(compress(self.items, kept)), labels=self.labels[kept])

    @cached_property
    def stamp(self) -> str:
        """Changes whenever one of the files does, without reading any."""
        digest = hashlib.sha256(self.labels.tobytes())
        for path in self.items:
            try:
                status = os.stat(path)
            except OSError as error:
                raise Refused(f"Cannot read {path}: {error.strerror}.") from None
            digest.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"))
        return digest.hexdigest()


def with_split_folders(
    paths: dict[str, list[Path]], notice: Callable[[str], None], suffixes: Collection[str]
) -> dict[str, list[Path]]:
    """Paths for each split, taken from `train`, `val` and `test` folders where data.path holds those."""
    root = paths["train"][0]
    if len(paths["train"]) > 1 or not root.is_dir():
        return paths
    inside = _folders_in(root)
    while len(inside) == 1 and inside[0].name.lower() not in SPLIT_WORDS and _folders_in(inside[0]):
        root, inside = inside[0], _folders_in(inside[0])  # as archives unpack
    found = {SPLIT_WORDS[each.name.lower()]: each for each in inside if each.name.lower() in SPLIT_WORDS}
    if "train" not in found:
        return paths | {"train": [root]}
    for split, folder in list(found.items()):
        if split != "train" and len(by_class(folder, suffixes)) < min(2, len(by_class(found["train"], suffixes))):
            notice(f"{found.pop(split)} has no folders for classes, so it is not used. `trainer predict` can label it.")
    own_paths = {split: each for split, each in paths.items() if split != "train"}
    return {split: [folder] for split, folder in found.items()} | own_paths


def by_class(folder: Path, suffixes: Collection[str]) -> list[Path]:
    return [each for each in _folders_in(folder) if next(below(each, suffixes, order=str), None)]


def from_folders(folders: Sequence[Path], suffixes: Collection[str], notice: Callable[[str], None]) -> Labelled:
    items: list[str] = []
    labels: list[str] = []
    for folder in folders:
        if not folder.is_dir() or not (classes := by_class(folder, suffixes)):
            endings = abridge(sorted(suffixes), 5)
            raise Refused(f"{folder} needs a folder for each class, with files that end in {endings}.")
        if loose := [each.name for each in files.visible(folder) if each.suffix.lower() in suffixes and each.is_file()]:
            where = f"that lie in {folder} and not in a class's folder"
            notice(f"Left out {len(loose):,} file(s) {where}: {abridge(loose, 3)}.")
        for each in classes:
            items += below(each, suffixes)
            labels += [unicodedata.normalize("NFC", each.name)] * (len(items) - len(labels))
    return Labelled(folders, items, np.array(labels))


def below(path: Path, suffixes: Collection[str], order: Callable[[str], Any] = files.natural_order) -> Iterator[str]:
    """The files of these kinds in a folder and those within it; or the one file itself."""
    if not path.is_dir():
        yield str(path)
    for folder, children, names in os.walk(path):
        children[:] = sorted(filter(files.is_visible, children), key=order)
        wanted = (name for name in names if files.is_visible(name) and os.path.splitext(name)[1].lower() in suffixes)
        yield from (os.path.join(folder, name) for name in sorted(wanted, key=order))


def _folders_in(folder: Path) -> list[Path]:
    return [each for each in files.visible(folder) if each.is_dir()]
