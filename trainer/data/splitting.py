"""Which rows go to which split."""

import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.config.settings import DataConfig
from trainer.data import cache
from trainer.data.batch import shares
from trainer.errors import Refused
from trainer.seeding import derive

Rows = NDArray[np.integer]
Labels = Callable[[Rows], NDArray[Any]]
SPLITS = ("train", "val", "test")
_TRAIN, _VAL, _TEST = range(3)
_ROWS_AT_ONCE = 1 << 20  # larger data is split a stretch at a time, which bounds the memory


@dataclass(frozen=True)
class Holdout:
    """How much of the training data goes to the splits that have no data of their own.

    Each method gives, for each split that gets any rows, those rows in file order.
    """

    val: float
    test: float
    fold: tuple[int, int] | None
    seed: int = 0
    by_class_names: bool = False

    @classmethod
    def of(cls, config: DataConfig, given: Collection[str], val: float, test: float) -> "Holdout":
        """`given` names the splits with their own data; `val` and `test` are the source's default fractions."""
        has_val = any(name.partition("/")[0] == "val" for name in given)
        if config.fold and (has_val or config.fold[0] > config.fold[1] or config.fold[1] < 2):
            raise Refused("data.fold is [fold, folds], with at least two folds and no validation data of its own.")
        val = val if config.val_fraction is None else config.val_fraction
        test = test if config.test_fraction is None else config.test_fraction
        val = 0 if has_val or config.fold else val
        test = 0 if "test" in given else test
        return cls(val, test, config.fold, config.split_seed, config.split_by_class_names)

    def random(self, size: int, labels: Labels | None = None) -> dict[str, Rows]:
        """With labels, each class is split in proportion."""
        generator = np.random.default_rng(derive(self.seed, "split"))

        def assign(start: int, stop: int) -> NDArray[np.uint8]:
            order: Rows = generator.permutation(stop - start)
            spare = len(order) - 1
            classes = self._class_numbers(labels(np.arange(start, stop))) if labels else None
            if classes is not None:
                order, spare = _spread_classes(order, classes)
            tested = min(round(len(order) * self.test), spare)
            validated = min(round(len(order) * self.val), spare - tested)
            splits = np.full(len(order), _TRAIN, np.uint8)
            splits[order[:tested]] = _TEST
            splits[order[tested : tested + validated]] = _VAL
            if self.fold:
                rest = order[tested + validated :]
                by_class = rest if classes is None else rest[np.argsort(classes[rest], kind="stable")]
                splits[_of_fold(by_class, *self.fold)] = _VAL
            return splits

        stretches = shares(size, -(-size // _ROWS_AT_ONCE))
        return rows_by_split(assign(start, stop) for start, stop in stretches)

    def random_files(self, paths: Sequence[str], labels: NDArray[Any]) -> dict[str, Rows]:
        """As `random`, for files in a folder for each class, which are listed in order of the folders' names."""
        if self.by_class_names:
            return self.random(len(labels), labels.__getitem__)
        _, first_rows, classes = np.unique(labels, return_index=True, return_inverse=True)
        checksums = np.array([_checksum(paths[row]) for row in first_rows])
        order = np.argsort(checksums[classes], kind="stable")
        splits = self.random(len(order), labels[order].__getitem__)
        return {name: np.sort(order[places]) for name, places in splits.items()}

    @property
    def lasting(self) -> list[str]:
        """The splits that are a share of the rows, and so can hold the same rows as an earlier run's."""
        return [name for name, share in (("val", self.val), ("test", self.test)) if share]

    def by_group(self, groups: NDArray[Any]) -> dict[str, Rows]:
        """All the rows of a group go to one split."""
        distinct = np.unique(np.concatenate([np.unique(piece) for piece in cache.in_pieces(groups)]))
        wanted = 1 + bool(self.val or self.fold) + bool(self.test)
        if len(distinct) < wanted:
            raise Refused(f"data.split: {wanted} splits need as many groups, but there are {len(distinct)}.")
        val, test = (share and max(share, 1 / len(distinct)) for share in (self.val, self.test))  # a group at least
        split_of = np.zeros(len(distinct), np.uint8)
        for name, chosen in replace(self, val=val, test=test).random(len(distinct)).items():
            split_of[chosen] = SPLITS.index(name)
        return rows_by_split(split_of[np.searchsorted(distinct, piece)] for piece in cache.in_pieces(groups))

    def by_time(self, times: NDArray[np.float64]) -> dict[str, Rows]:
        """The latest rows test and those before them validate. Rows of the same moment stay together."""
        self.refuse_folds()
        sample = np.concatenate([piece[:: 1 + len(times) // _ROWS_AT_ONCE] for piece in cache.in_pieces(times)])
        sample = np.sort(sample[~np.isnan(sample)])

        def start_of_last(share: float) -> float:
            count = round(len(sample) * share)
            return max(sample[-count], np.nextafter(sample[0], np.inf)) if count else np.inf

        val_start, test_start = start_of_last(self.val + self.test), start_of_last(self.test)
        pieces = cache.in_pieces(times)
        return rows_by_split((piece >= val_start).astype(np.uint8) + (piece >= test_start) for piece in pieces)

    def in_order(self, size: int) -> dict[str, tuple[int, int]]:
        """For data that is one sequence: where each split starts and stops."""
        self.refuse_folds()
        bounds = [0, size - round(size * (self.val + self.test)), size - round(size * self.test), size]
        return {name: span for name, span in zip(SPLITS, pairwise(bounds), strict=True) if span[1] > span[0]}

    def refuse_folds(self) -> None:
        if self.fold:
            raise Refused("Folds would train on the future of what they validate, so data split in time takes none.")

    def _class_numbers(self, labels: NDArray[Any]) -> NDArray[Any]:
        """Classes numbered in the order that they first appear, so that their names break no tie."""
        if self.by_class_names:
            return labels
        _, first_rows, classes = np.unique(labels, return_index=True, return_inverse=True)
        return first_rows[classes]


def rows_by_split(stretches: Iterable[NDArray[np.uint8]]) -> dict[str, Rows]:
    """From each row's index into SPLITS, a stretch of rows at a time, the rows of each split that has any."""
    splits = np.concatenate(list(stretches))
    found: dict[str, Any] = {}
    for code, name in enumerate(SPLITS):
        rows = np.empty(np.count_nonzero(splits == code), np.int32 if len(splits) < 2**31 else np.int64)
        filled = 0
        for start in range(0, len(splits), _ROWS_AT_ONCE):
            chosen = start + np.flatnonzero(splits[start : start + _ROWS_AT_ONCE] == code)
            rows[filled : filled + len(chosen)] = chosen
            filled += len(chosen)
        found[name] = rows
    return {name: rows for name, rows in found.items() if len(rows)}


def _of_fold(rows: Rows, fold: int, folds: int) -> Rows:
    """The rows of one fold, counted from 1, when they are dealt out like cards."""
    if len(rows) < folds:
        raise Refused(f"{folds} folds need at least as many samples, but there are {len(rows)}.")
    return rows[fold - 1 :: folds]


def _spread_classes(rows: Rows, labels: NDArray[Any]) -> tuple[Rows, int]:
    """The rows ordered so that every prefix holds each class in proportion, and how many of them training can spare."""
    rows = rows[np.argsort(labels[rows], kind="stable")]
    counts = np.unique(labels, return_counts=True)[1]
    class_size = np.repeat(counts, counts)
    rank = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    kept = (rank == class_size - 1) | (class_size < 3)
    return rows[np.argsort(np.where(kept, 2, (rank + 0.5) / class_size), kind="stable")], int((~kept).sum())


def _checksum(path: str) -> int:
    """Of the start of a file. One that cannot be read is named later, by what decodes it."""
    with suppress(OSError), open(path, "rb") as file:
        return zlib.crc32(file.read(1 << 20))
    return 0
