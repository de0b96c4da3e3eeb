"""Which rows go to which split, and in what order each epoch visits them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainer.config.settings import DataConfig
from trainer.data.batch import shares
from trainer.data.source import Epoch
from trainer.errors import Refused
from trainer.seeding import derive

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Holdout:
    """How much of the training data goes to the splits that have no data of their own."""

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

    def random(self, size: int, seed: int, labels: NDArray[np.integer] | None = None) -> dict[str, Rows]:
        """The rows of each split that gets any, in file order. With labels, each class is split in proportion."""
        rows = np.random.default_rng(derive(seed, "split")).permutation(size)
        spare = size - 1
        if labels is not None:
            rows, spare = _spread_classes(rows, labels)
        tested = min(round(size * self.test), spare)
        validated = min(round(size * self.val), spare - tested)
        test, val, train = np.split(rows, [tested, tested + validated])
        if self.fold:
            train = train if labels is None else train[np.argsort(labels[train], kind="stable")]
            train, val = self.deal_fold(train)
        return {name: np.sort(part) for name, part in {"train": train, "val": val, "test": test}.items() if len(part)}

    def deal_fold(self, items: Rows) -> tuple[Rows, Rows]:
        """Deal the items out like cards: those of the other folds, and those of this one."""
        assert self.fold
        fold, folds = self.fold
        if len(items) < folds:
            raise Refused(f"{folds} folds need at least as many samples, but there are {len(items)}.")
        chosen = np.arange(len(items)) % folds == fold - 1
        return items[~chosen], items[chosen]


def _spread_classes(rows: Rows, labels: NDArray[np.integer]) -> tuple[Rows, int]:
    """The rows ordered so that every prefix holds each class in proportion, and how many of them training can spare."""
    rows = rows[np.argsort(labels[rows], kind="stable")]
    counts = np.unique(labels, return_counts=True)[1]
    class_size = np.repeat(counts, counts)
    rank = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    kept = (rank == class_size - 1) | (class_size < 3)
    return rows[np.argsort(np.where(kept, 2, (rank + 0.5) / class_size), kind="stable")], int((~kept).sum())


@dataclass(frozen=True)
class Keys:
    """One step's samples, before any is loaded."""

    rows: Rows  # this replica's
    sizes: list[int]
    position: int  # of the global batch within the epoch
    last: bool


def keys_in_order(size: int, epoch: Epoch) -> Iterator[Keys]:
    generator = np.random.default_rng(derive(epoch.seed, "order", epoch.number))
    order = generator.permutation(size) if epoch.training else np.arange(size)
    for position in range(epoch.position, size, epoch.batch_size):
        rows = order[position : position + epoch.batch_size]
        ranges = shares(len(rows), epoch.replicas.size)
        start, stop = ranges[epoch.replicas.rank]
        yield Keys(rows[start:stop], [b - a for a, b in ranges], position, position + len(rows) == size)
