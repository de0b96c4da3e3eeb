"""Files in a folder for every class, perhaps within a folder for every split."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.readers import files
from trainer.data.readers.files import SPLIT_WORDS
from trainer.data.readers.folders import Walker, refuse_broken_links, subfolders, suffix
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
    inside = subfolders(root)
    while len(inside) == 1 and inside[0].name.lower() not in SPLIT_WORDS and subfolders(inside[0]):
        root, inside = inside[0], subfolders(inside[0])  # as archives unpack
    found = {SPLIT_WORDS[folder.name.lower()]: folder for folder in inside if folder.name.lower() in SPLIT_WORDS}
    if "train" not in found or _is_a_class(found["train"], inside, suffixes):
        return paths | {"train": [root]}
    if unused := [folder.name for folder in inside if folder not in found.values() and by_class(folder, suffixes)]:
        notice(f"Left out {abridge(unused, 5)} in {root}, which has a folder for each split.")
    for split, folder in list(found.items()):
        if split != "train" and len(by_class(folder, suffixes)) < min(2, len(by_class(found["train"], suffixes))):
            notice(f"{found.pop(split)} has no folders for classes, so it is not used. `trainer predict` can label it.")
    own_paths = {split: given for split, given in paths.items() if split != "train"}
    return {split: [folder] for split, folder in found.items()} | own_paths


def _is_a_class(train: Path, folders: list[Path], suffixes: Collection[str]) -> bool:
    """Whether the folder `train` is one like `bus` and `car` beside it. Beside `test1` it is a split with no labels."""
    others = [folder for folder in folders if folder != train and _holds_any(folder, suffixes)]
    speaks_of_splits = any(folder.name.lower().startswith(("train", "val", "test")) for folder in others)
    return len(others) > 1 and not speaks_of_splits and not by_class(train, suffixes)


def _holds_any(folder: Path, suffixes: Collection[str]) -> bool:
    return next(below(folder, suffixes, order=str), None) is not None


def by_class(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """The folders within this one that hold a file of these kinds."""
    return [child for child in subfolders(folder) if _holds_any(child, suffixes)]


def from_folders(
    folders: Sequence[Path],
    suffixes: Collection[str],
    notice: Callable[[str], None],
    is_unreadable_sample: Callable[[str], bool] = lambda path: False,
    follow_links: bool = True,
) -> Labelled:
    """The files that end in `suffixes`, each labelled by its class's folder. Whatever is left out is named."""
    items: list[str] = []
    labels: list[str] = []
    unreadable: list[str] = []
    for folder in folders:
        classes = subfolders(folder) if folder.is_dir() else []
        walker, count_before = Walker(classes, follow_links), len(items)
        without_samples = []
        for class_folder in classes:
            samples, others = partition(walker.files(class_folder), suffixes)
            refuse_broken_links(others)
            lost = list(filter(is_unreadable_sample, others))
            if lost and not samples:
                raise Refused(f"The class {class_folder.name} would vanish: {describe_unreadable(lost)}")
            if not samples:
                without_samples.append(class_folder.name)
            unreadable += lost
            items += samples
            labels += [unicodedata.normalize("NFC", class_folder.name)] * len(samples)
        endings = abridge(sorted(suffixes), 5)
        if len(items) == count_before:
            raise Refused(f"{folder} needs a folder for each class, with files that end in {endings}.")
        if without_samples:
            notice(f"Not classes, since no file in them ends in {endings}: {abridge(without_samples, 5)}.")
        if walker.repeated_links:
            notice(f"Left out links that lead to files which are read already: {abridge(walker.repeated_links, 3)}.")
        _tell_of_loose_files(folder, suffixes, notice)
    if unreadable:
        notice(f"Left out: {describe_unreadable(unreadable)}")
    return Labelled(folders, items, np.array(labels))


def below(
    path: Path, suffixes: Collection[str], order: Callable[[str], Any] = files.natural_order, follow_links: bool = True
) -> Iterator[str]:
    """The files of these kinds in a folder and those within it; or the one file itself."""
    if not path.is_dir():
        return iter([str(path)])
    return (name for name in Walker([path], follow_links).files(path, order) if suffix(name) in suffixes)


def partition(paths: Iterable[str], suffixes: Collection[str]) -> tuple[list[str], list[str]]:
    """The paths that end in one of the suffixes, and the others."""
    wanted: list[str] = []
    others: list[str] = []
    for path in paths:
        (wanted if suffix(path) in suffixes else others).append(path)
    return wanted, others


def describe_unreadable(paths: Sequence[str]) -> str:
    counts = Counter(suffix(path) or "no ending" for path in paths)
    kinds = abridge((f"{count:,} with {ending}" for ending, count in counts.most_common()), 5)
    return f"{len(paths):,} file(s) of a kind that is not read ({kinds}), such as {paths[0]}. Convert or rename them."


def _tell_of_loose_files(folder: Path, suffixes: Collection[str], notice: Callable[[str], None]) -> None:
    contents = files.visible(folder)
    refuse_broken_links(contents)
    if loose := [path.name for path in contents if suffix(path) in suffixes and path.is_file()]:
        where = f"that lie in {folder} and not in a class's folder"
        notice(f"Left out {len(loose):,} file(s) {where}: {abridge(loose, 3)}.")
