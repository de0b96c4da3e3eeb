"""Which rows go to which split."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.config.settings import DataConfig
from trainer.data import cache
from trainer.data.batch import shares
from trainer.data.loading.order import Rows
from trainer.errors import Refused
from trainer.seeding import derive

Labels = Callable[[Rows], NDArray[Any]]
_NAMES = ("train", "val", "test")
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

    @classmethod
    def of(cls, config: DataConfig, given: set[str], val: float, test: float) -> "Holdout":
        """`given` names the splits with their own data; `val` and `test` are the source's default fractions."""
        if config.fold and ("val" in given or config.fold[0] > config.fold[1] or config.fold[1] < 2):
            raise Refused("data.fold is [fold, folds], with at least two folds and no validation data of its own.")
        val = val if config.val_fraction is None else config.val_fraction
        test = test if config.test_fraction is None else config.test_fraction
        return cls(0 if "val" in given or config.fold else val, 0 if "test" in given else test, config.fold)

    def random(self, size: int, seed: int, labels: Labels | None = None) -> dict[str, Rows]:
        """With labels, each class is split in proportion."""
        generator, stretches = np.random.default_rng(derive(seed, "split")), -(-size // _ROWS_AT_ONCE)

        def assign(start: int, stop: int) -> NDArray[np.uint8]:
            order: Rows = generator.permutation(stop - start)
            spare = len(order) - 1
            classes = labels(np.arange(start, stop)) if labels else None
            if classes is not None:
                order, spare = _spread_classes(order, classes)
            tested = min(round(len(order) * self.test), spare)
            validated = min(round(len(order) * self.val), spare - tested)
            splits, rest = np.zeros(len(order), np.uint8), order[tested + validated :]
            splits[order[:tested]], splits[order[tested : tested + validated]] = _TEST, _VAL
            by_class = rest if classes is None or not self.fold else rest[np.argsort(classes[rest], kind="stable")]
            splits[self._of_this_fold(by_class)] = _VAL
            return splits

        return _rows_by_split(assign(*share) for share in shares(size, stretches))

    def by_group(self, groups: NDArray[Any], seed: int) -> dict[str, Rows]:
        """All the rows of a group go to one split."""
        distinct = np.unique(np.concatenate([np.unique(piece) for piece in cache.in_pieces(groups)]))
        wanted = 1 + bool(self.val or self.fold) + bool(self.test)
        if len(distinct) < wanted:
            raise Refused(f"data.split: {wanted} splits need as many groups, but there are {len(distinct)}.")
        val, test = (share and max(share, 1 / len(distinct)) for share in (self.val, self.test))  # a group at least
        split_of = np.zeros(len(distinct), np.uint8)
        for name, chosen in Holdout(val, test, self.fold).random(len(distinct), seed).items():
            split_of[chosen] = _NAMES.index(name)
        return _rows_by_split(split_of[np.searchsorted(distinct, piece)] for piece in cache.in_pieces(groups))

    def by_time(self, times: NDArray[np.float64]) -> dict[str, Rows]:
        """The latest rows test and those before them validate. Rows of the same moment stay together."""
        self.refuse_folds()
        sample = np.concatenate([piece[:: 1 + len(times) // _ROWS_AT_ONCE] for piece in cache.in_pieces(times)])
        sample = np.sort(sample[~np.isnan(sample)])
        held = [round(len(sample) * share) for share in (self.val + self.test, self.test)]
        starts = [max(sample[-count], np.nextafter(sample[0], np.inf)) if count else np.inf for count in held]
        pieces = cache.in_pieces(times)
        return _rows_by_split((piece >= starts[0]).astype(np.uint8) + (piece >= starts[1]) for piece in pieces)

    def in_order(self, size: int) -> dict[str, tuple[int, int]]:
        """For data that is one sequence: where each split starts and stops."""
        self.refuse_folds()
        bounds = [0, size - round(size * (self.val + self.test)), size - round(size * self.test), size]
        return {name: span for name, span in zip(_NAMES, pairwise(bounds), strict=True) if span[1] > span[0]}

    def refuse_folds(self) -> None:
        if self.fold:
            raise Refused("Folds would train on the future of what they validate, so data split in time takes none.")

    def _of_this_fold(self, rows: Rows) -> Rows:
        """Dealt out like cards."""
        if self.fold and len(rows) < self.fold[1]:
            raise Refused(f"{self.fold[1]} folds need at least as many samples, but there are {len(rows)}.")
        return rows[self.fold[0] - 1 :: self.fold[1]] if self.fold else rows[:0]


def _rows_by_split(stretches: Iterable[NDArray[np.uint8]]) -> dict[str, Rows]:
    splits = np.concatenate(list(stretches))
    found: dict[str, Any] = {}
    for code, name in enumerate(_NAMES):
        rows, filled = np.empty(np.count_nonzero(splits == code), np.int32 if len(splits) < 2**31 else np.int64), 0
        for start in range(0, len(splits), _ROWS_AT_ONCE):
            chosen = start + np.flatnonzero(splits[start : start + _ROWS_AT_ONCE] == code)
            rows[filled : (filled := filled + len(chosen))] = chosen
        found[name] = rows
    return {name: rows for name, rows in found.items() if len(rows)}


def _spread_classes(rows: Rows, labels: NDArray[Any]) -> tuple[Rows, int]:
    """The rows ordered so that every prefix holds each class in proportion, and how many of them training can spare."""
    rows = rows[np.argsort(labels[rows], kind="stable")]
    counts = np.unique(labels, return_counts=True)[1]
    class_size = np.repeat(counts, counts)
    rank = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    kept = (rank == class_size - 1) | (class_size < 3)
    return rows[np.argsort(np.where(kept, 2, (rank + 0.5) / class_size), kind="stable")], int((~kept).sum())
