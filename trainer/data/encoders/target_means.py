"""Embed a column with many categories by the mean target of each.

A row's own target must not reach its input, or the model would learn to trust what new rows cannot give it. So the
training rows are dealt into folds, and each gets the means of the other folds. All other rows get those of every fold.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.loading.order import Rows
from trainer.data.readers.table.store import Store
from trainer.schema import Field

FEWEST_VALUES = 256  # a column with no more than these is learnt as well one-hot
_FOLD_BITS = 3
_MOST_PARTS, _MOST_MEANS = 8, 2_000_000  # of a target with many classes or columns; and of one column in all
_MOST_ROWS = 4_000_000
_PRIOR_ROWS = 2  # each mean is pulled towards the overall one as if by this many rows


def fold_of(rows: Rows) -> NDArray[np.uint32]:
    """Scrambled, so that a pattern in the order of the rows does not follow the folds."""
    return (rows.astype(np.uint32) * np.uint32(2654435761)) >> np.uint32(32 - _FOLD_BITS)


class TargetMeans:
    def __init__(self, store: Store, rows: Rows, target: Field, targets: Callable[[Rows], NDArray[Any]]) -> None:
        """`rows` are those that train."""
        self.store, self.target, self.targets = store, target, targets
        self.rows = rows[:: 1 + len(rows) // _MOST_ROWS]

    def codes(self, name: str) -> NDArray[np.int32]:
        return np.concatenate(list(cache.in_pieces(self.store.values(name), self.rows)))

    def of_all_rows(self, name: str, chosen: NDArray[Any]) -> NDArray[np.float64]:
        """[parts of the target, chosen codes], in standard deviations of the target."""
        sums, counts = self._totals(name, chosen)
        return (sums.sum(0) / (counts.sum(0) + _PRIOR_ROWS)).round(3)

    def of_other_folds(self, name: str, chosen: NDArray[Any]) -> NDArray[np.float32]:
        """[folds, parts of the target, chosen codes]."""
        sums, counts = self._totals(name, chosen)
        return ((sums.sum(0) - sums) / (counts.sum(0) - counts + _PRIOR_ROWS)).astype(np.float32)

    def _totals(self, name: str, chosen: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """For each fold and chosen code: the sum of each part of the target, and the number of rows."""
        folds, size = 1 << _FOLD_BITS, len(chosen) + 1
        rank_of = np.full(len(self.store.vocabularies[name]) + 1, size - 1)
        rank_of[chosen] = np.arange(len(chosen))
        cells = fold_of(self.rows).astype(np.int64) * size + rank_of[self.codes(name)]

        def total(values: NDArray[np.float32] | None) -> NDArray[Any]:
            return np.bincount(cells, values, folds * size).reshape(folds, size)[:, :-1]

        parts = self._parts[: max(1, _MOST_MEANS // size)]
        return np.stack([total(part) for part in parts], axis=1), total(None)[:, None]

    @cached_property
    def _parts(self) -> list[NDArray[np.float32]]:
        """The training rows' targets, standardised: each column, or whether the class is one of the commonest."""
        values = self.targets(self.rows)
        if self.target.dtype == "int64":
            counts = np.bincount(values[values >= 0])
            commonest = np.argsort(-counts, kind="stable")[: 1 if len(counts) == 2 else _MOST_PARTS]
            parts = [(values == label).astype(np.float32) for label in commonest]
        else:
            values = np.log(values + values.mean() / 100) if self.target.long_tailed else values
            parts = list(values.reshape(len(values), -1).T[:_MOST_PARTS])
        return [((part - part.mean()) / (part.std() or 1)).astype(np.float32) for part in parts]
