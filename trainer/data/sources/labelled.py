"""What images and documents share: items with a label each, listed, split, and decoded once into the cache."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from trainer.data import cache
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.targets import describe_target, encode_target, with_statistics
from trainer.data.loading.gathered import GatheredSplit
from trainer.data.loading.order import Rows
from trainer.data.readers import files, labelled_files
from trainer.data.readers.labelled_files import Labelled
from trainer.data.readers.table.layout import Format, name_key
from trainer.data.seen_rows import SeenRows
from trainer.data.source import Data, Request, Source, Split
from trainer.data.splitting import Holdout
from trainer.errors import abridge
from trainer.schema import Field, Schema

if TYPE_CHECKING:
    from trainer.data.readers.table.listing import Listing


@dataclass
class LabelledSource(Format, Source):
    column: int | str | None = None  # In a table, the column of paths or texts. By default the likeliest.
    target: int | str | None = None  # In a table, the column of labels.
    follow_links: bool = True  # Whether to read the folders that links within a class's folder lead to.

    suffixes: ClassVar[tuple[str, ...]]

    @abstractmethod
    def likeness(self, cells: list[str]) -> float:
        """How much a table's column looks like the one that holds the items."""

    def is_unreadable_sample(self, path: str) -> bool:
        """Whether a file with none of the `suffixes` is meant as a sample all the same, and so is no clutter."""
        return False

    @abstractmethod
    def fit(self, train: Labelled, rows: Rows, target: Field, request: Request) -> Encoder:
        """An encoder for these training rows, which keeps what it can of `request.encoder`."""

    @abstractmethod
    def decode(self, found: Labelled, encoder: Encoder, request: Request) -> cache.Entry:
        """Its notes hold a `digest` of the content."""

    @abstractmethod
    def as_split(self, decoded: cache.Entry, labels: np.ndarray) -> GatheredSplit: ...

    def load(self, request: Request) -> Data:
        return self.load_labelled(self.split_paths(request), request)

    def load_labelled(self, paths: dict[str, list[Path]], request: Request) -> Data:
        found = {"train": self.find(paths["train"], request)}
        for name, given in paths.items():
            if name != "train":
                found[name] = self.with_column(found["train"].column, given).find(given, request)
        earlier_classes = request.encoder.target.classes if request.encoder else None
        spelt = _respelt(found["train"], earlier_classes or ())
        target = describe_target(spelt, (), request.target_kind, "data.path", request.ignore_index)
        labels = {split: encode_labels(samples, target) for split, samples in found.items()}
        holdout, label_of = Holdout.of(request.config, set(paths), val=0.1, test=0.1), labels["train"].__getitem__
        if found["train"].is_in_table:
            rows = holdout.random(len(labels["train"]), label_of if target.classes else None)
        else:
            rows = holdout.random_files(found["train"].items, labels["train"])

        encoder = self.fit(found["train"], rows["train"], target, request)
        decoded = {split: self.decode(samples, encoder, request) for split, samples in found.items()}
        whole = {split: self.as_split(decoded[split], labels[split]) for split in found}
        seen = SeenRows(request.earlier_rows, request.notice)
        nbytes = sum(array.nbytes for array in decoded["train"].arrays.values())
        rows = seen.follow(rows, whole["train"].digests, nbytes, holdout.lasting)
        encoder = replace(encoder, target=with_statistics(target, label_of, rows["train"]))
        splits: dict[str, Split] = {split: whole["train"].part(chosen) for split, chosen in rows.items()}
        for name, split in whole.items():
            if name != "train":
                splits[name] = split.part(seen.unseen(name, split.size, split.digests))
        fingerprints = {
            files.key_of(split): {"name": abridge(paths[split]), "digest": entry.notes["digest"]}
            for split, entry in decoded.items()
        }
        return Data(encoder.schema, splits, fingerprints, encoder=encoder, seen=seen)

    def labelled(self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request) -> Split:
        assert schema.target and encoder
        found = self.with_column(getattr(encoder, "column", None), paths).find(paths, request)
        labels = encode_labels(found, schema.target)
        return self.as_split(self.decode(found, encoder, request), labels)

    def split_paths(self, request: Request) -> dict[str, list[Path]]:
        return labelled_files.with_split_folders(files.split_paths(request.config), request.notice, self.suffixes)

    def find(self, paths: Sequence[Path], request: Request) -> Labelled:
        if paths[0].is_file():
            return self.listing(paths).labelled(request.notice)
        return labelled_files.from_folders(
            paths, self.suffixes, request.notice, self.is_unreadable_sample, self.follow_links
        )

    def with_column(self, heading: str | None, paths: Sequence[Path]) -> Self:
        """The source that takes its items from the column that training did, if these are tables that have it."""
        if self.column is not None or heading is None or not files.is_table(paths[0]):
            return self
        has_it = name_key(heading) in map(name_key, self.listing(paths).table.names)
        return replace(self, column=heading) if has_it else self

    def listing(self, paths: Sequence[Path]) -> "Listing":
        # Arrow takes a while to import, and folders need none of it.
        from trainer.data.readers.table.listing import Listing

        return Listing(paths, self, self.column, self.target, self.likeness)


def encode_labels(found: Labelled, target: Field) -> np.ndarray:
    return encode_target(_respelt(found, target.classes or ()), target, abridge(found.paths))


def _respelt(found: Labelled, known: Sequence[Any]) -> np.ndarray:
    """Labels that people typed into a table. Folders are told apart as the file system does."""
    if found.labels.dtype.kind != "U" or not found.is_in_table:
        return found.labels
    from trainer.data.readers.table.listing import in_one_spelling

    return in_one_spelling(found.labels, known)
