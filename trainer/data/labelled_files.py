"""Files with a label each: a folder for every class, or a table with a row for every file or text."""

import hashlib
import os
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainer.data import files
from trainer.data.files import SPLIT_WORDS
from trainer.data.source import Request
from trainer.data.table.layout import Format
from trainer.errors import Refused, abridge


@dataclass
class Labelled:
    items: list[str]  # paths, or texts
    labels: np.ndarray  # names, or numbers
    column: str | None = None  # the heading of the items, in a table that has one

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
    inside = [each for each in files.visible(root) if each.is_dir()]
    while (
        len(inside) == 1
        and inside[0].name.lower() not in SPLIT_WORDS
        and any(each.is_dir() for each in files.visible(inside[0]))
    ):
        root, inside = inside[0], [each for each in files.visible(inside[0]) if each.is_dir()]  # as archives unpack
    found = {SPLIT_WORDS[each.name.lower()]: each for each in inside if each.name.lower() in SPLIT_WORDS}
    if "train" not in found:
        return paths | {"train": [root]}
    for split, folder in list(found.items()):
        if split != "train" and len(by_class(folder, suffixes)) < min(2, len(by_class(found["train"], suffixes))):
            notice(f"{found.pop(split)} has no folders for classes, so it is not used. `trainer predict` can label it.")
    return {split: [folder] for split, folder in found.items()} | {
        split: each for split, each in paths.items() if split != "train"
    }


def by_class(folder: Path, suffixes: Collection[str]) -> list[Path]:
    return [each for each in files.visible(folder) if each.is_dir() and next(below(each, suffixes), None)]


def from_folders(folders: Sequence[Path], suffixes: Collection[str], notice: Callable[[str], None]) -> Labelled:
    items: list[str] = []
    labels: list[str] = []
    for folder in folders:
        if not folder.is_dir() or not (classes := by_class(folder, suffixes)):
            raise Refused(
                f"{folder} needs a folder for each class, with files that end in {abridge(sorted(suffixes), 5)}."
            )
        if loose := [each.name for each in files.visible(folder) if each.suffix.lower() in suffixes and each.is_file()]:
            notice(
                f"Left out {len(loose):,} file(s) that lie in {folder} and not in a class's folder: "
                f"{abridge(loose, 3)}."
            )
        for each in classes:
            items += below(each, suffixes)
            labels += [unicodedata.normalize("NFC", each.name)] * (len(items) - len(labels))
    return Labelled(items, np.array(labels))


def below(path: Path, suffixes: Collection[str]) -> Iterator[str]:
    """The files of these kinds in a folder and those within it, in natural order; or the one file itself."""
    if not path.is_dir():
        yield str(path)
    for folder, children, names in os.walk(path):
        children[:] = sorted(filter(files.is_visible, children), key=files.natural_order)
        wanted = (name for name in names if files.is_visible(name) and os.path.splitext(name)[1].lower() in suffixes)
        yield from (os.path.join(folder, name) for name in sorted(wanted, key=files.natural_order))


def from_table(
    paths: Sequence[Path],
    options: Format,
    column: int | str | None,
    target: int | str | None,
    fits: Callable[[list[str]], float],
    request: Request | None,
) -> Labelled:
    """`fits` scores a column's first cells, to find the items when no column is named. No request, no labels."""
    from trainer.data.table import columns, store
    from trainer.data.table.survey import Distinct

    table = store.open_table(store.list_files(paths), options, [each for each in (column, target) if each is not None])
    first = next(table.chunks(table.names), None)
    if first is None:
        raise Refused(f"{paths[0]} has no rows.")
    label = None if target is None or not request else table.find(target, "data.target")
    scores = {
        name: fits(list(map(str, cells[:200].to_pylist())))
        for name, cells in zip(table.names, first, strict=True)
        if name != label
    }
    name = max(scores, key=scores.__getitem__) if column is None else table.find(column, "data.column")
    others = [each for each in table.names if each != name]
    if request and label is None and len(others) != 1:
        raise Refused(f"data.target needs a value: the column to predict. {paths[0].name} has {abridge(table.names)}.")
    items = [cell for (cells,) in table.chunks([name]) for cell in cells.cast("string").fill_null("").to_pylist()]
    if not request:
        return Labelled(items, np.empty(0))
    (kind,) = columns.infer(table, [label or others[0]], {}, lambda rows: None)
    chunks: list[Distinct] = [chunk for (chunk,) in table.distinct_chunks([kind.name])]
    if kind.reader in ("point", "comma"):
        labels = np.concatenate([chunk.read(kind.reader)[0][chunk.places] for chunk in chunks])
        kept = ~np.isnan(labels)
    else:
        labels = np.concatenate([np.array(chunk.text().to_pylist())[chunk.places] for chunk in chunks])
        kept = labels != ""
    if not kept.all():
        request.notice(f"Left out {(~kept).sum():,} of {len(kept):,} rows in {paths[0].name}, which have no target.")
    return Labelled(
        [item for item, keep in zip(items, kept, strict=True) if keep],
        labels[kept],
        name if table.shards[0].layout.has_header else None,
    )


def is_table(path: Path) -> bool:
    return path.is_file() and files.suffix_of(path) in files.TABLE_SUFFIXES
