"""Turn a table's rows into one vector each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.encoders.table_features import Feature, squashed
from trainer.data.encoders.target_means import TargetMeans, fold_of
from trainer.data.loading.order import Rows
from trainer.data.readers.table import spellings
from trainer.data.readers.table.columns import NUMERIC
from trainer.data.readers.table.store import Store
from trainer.errors import Refused
from trainer.schema import Field


@dataclass
class Listed:
    """A column of categories or text. Each array has one for each of its values, and a last for any other value."""

    feature: Feature
    rank_of: dict[str, int]
    places: NDArray[np.int64]  # in the vector, or -1
    weights: NDArray[np.float64]
    means: NDArray[np.float32]  # [parts of the target, values]
    means_start: int  # where in the vector those go

    def ranks_in(self, store: Store) -> NDArray[np.int64]:
        """For each code of the store, and last for an unlisted one, the index of its value or else -1."""
        keys = spellings.word_keys(store.vocabularies[self.feature.name])
        return np.array([*(self.rank_of.get(key, -1) for key in keys), -1])


class Vectorizer:
    """The vector holds, in turn: numbers and dates; target means; missing flags; sines; cosines; categories; words."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self.numeric = [feature for feature in features if feature.kind in NUMERIC]
        self.mean = np.array([feature.mean for feature in self.numeric])
        self.scale = np.array([feature.scale for feature in self.numeric])
        bounds = [feature.bounds or [-np.inf, np.inf] for feature in self.numeric]
        self.low, self.high = np.array(bounds).reshape(-1, 2).T
        self.has_bounds = any(feature.bounds for feature in self.numeric)
        self.flagged = np.flatnonzero([feature.flags_missing for feature in self.numeric])
        cycles = [(index, 1 / period) for index, feature in enumerate(self.numeric) for period in feature.periods]
        self.cyclic = [index for index, _ in cycles]
        self.speeds = np.array([speed for _, speed in cycles])

        listed = [feature for kind in ("category", "text") for feature in features if feature.kind == kind]
        self.flags_start = len(self.numeric) + sum(len(feature.target_means) for feature in listed)
        self.width = self.flags_start + len(self.flagged) + 2 * len(cycles)
        self.listed: list[Listed] = []
        means_start = len(self.numeric)
        for feature in listed:
            places = np.append(feature.places(), -1)
            places[places >= 0] += self.width
            means = np.array([[*part, 0] for part in feature.target_means], np.float32)
            self.listed.append(Listed(feature, feature.ranks(), places, np.array(feature.weights), means, means_start))
            self.width += feature.width
            means_start += len(means)

    def field(self) -> Field:
        if not self.width:
            raise Refused("No value of any column comes often enough in the training rows to learn from.")
        of_means = [column.feature.name for column in self.listed for _ in column.means]
        names = (*(feature.label for feature in self.numeric), *of_means)
        bins = (*(tuple(feature.bins) for feature in self.numeric), *(() for _ in of_means))
        return Field(("features",), (self.width,), "float32", columns=names, bins=bins)


class Vectors:
    """A function from rows of one store to their vectors."""

    def __init__(self, vectorizer: Vectorizer, store: Store, training: TargetMeans | None = None) -> None:
        """With `training`, the rows are those that it was made of, and get the target means of other folds."""
        self.vectorizer, self.store = vectorizer, store
        self.numeric = np.array([store.place(feature.name) + feature.item for feature in vectorizer.numeric], int)
        self.reads_all_numbers = np.array_equal(self.numeric, np.arange(store.arrays["numbers"].shape[1]))
        self.ranks = [column.ranks_in(store) for column in vectorizer.listed]
        self.fold_means = {
            column.feature.name: _fold_means(column, ranks, training)
            for column, ranks in zip(vectorizer.listed, self.ranks, strict=True)
            if training and len(column.means)
        }

    def __call__(self, rows: Rows) -> NDArray[np.float32]:
        vectors = np.zeros((len(rows), self.vectorizer.width), np.float32)
        self._put_numbers(vectors, rows)
        codes = self.store.arrays["codes"].take(rows, axis=0)
        for column, ranks in zip(self.vectorizer.listed, self.ranks, strict=True):
            if column.feature.kind == "category":
                self._put_categories(vectors, rows, column, ranks.take(codes[:, self.store.place(column.feature.name)]))
            else:
                owners, tokens = self.store.tokens(column.feature.name, rows)
                _put_words(vectors, column, owners, ranks[tokens])
        return vectors

    def inputs_among(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        """Of some rows of the store's numbers, a column for each numeric feature."""
        return numbers if self.reads_all_numbers else numbers.take(self.numeric, axis=1)

    def _put_numbers(self, vectors: NDArray[np.float32], rows: Rows) -> None:
        fitted = self.vectorizer
        raw = self.inputs_among(self.store.arrays["numbers"].take(rows, axis=0))
        standard = (raw.clip(fitted.low, fitted.high) if fitted.has_bounds else raw) - fitted.mean
        standard /= fitted.scale
        turns = raw[:, fitted.cyclic] * fitted.speeds
        angles = (2 * np.pi * (turns - np.floor(turns))).astype(np.float32)  # whose sines are several times faster
        means = np.zeros((len(rows), fitted.flags_start - len(self.numeric)), np.float32)
        parts: list[NDArray[Any]] = [
            squashed(standard),
            means,
            np.isnan(raw[:, fitted.flagged]),
            np.sin(angles),
            np.cos(angles),
        ]
        dense = np.concatenate(parts, axis=1, dtype=np.float32)
        dense[np.isnan(dense)] = 0
        vectors[:, : dense.shape[1]] = dense

    def _put_categories(self, vectors: NDArray[np.float32], rows: Rows, column: Listed, ranks: Rows) -> None:
        places = column.places.take(ranks)
        vectors.put((np.arange(len(rows)) * vectors.shape[1] + places)[places >= 0], 1)
        if len(column.means):
            by_fold = self.fold_means.get(column.feature.name)
            means = column.means[:, ranks].T if by_fold is None else by_fold[fold_of(rows), :, ranks]
            vectors[:, column.means_start : column.means_start + len(column.means)] = means


def _put_words(vectors: NDArray[np.float32], column: Listed, owners: Rows, ranks: Rows) -> None:
    """TF-IDF of length 1, in which a word counts once however often the row has it."""
    words = max(1, len(column.weights))
    owners, ranks = np.divmod(np.unique((owners * words + ranks)[ranks >= 0]), words)
    weights = column.weights[ranks]
    vectors[owners, column.places[ranks]] = weights / np.sqrt(np.bincount(owners, weights**2))[owners]


def _fold_means(column: Listed, ranks: NDArray[np.int64], training: TargetMeans) -> NDArray[np.float32] | None:
    """The means by fold; or None if the column's means are not of these rows, as when they are an earlier run's."""
    code_of = np.full(len(column.places), -1)
    code_of[ranks] = np.arange(len(ranks))
    name, chosen, fitted = column.feature.name, code_of[:-1], column.means[:, :-1]
    again = training.of_all_rows(name, chosen)
    if again.shape != fitted.shape or not np.allclose(again, fitted, atol=2e-3):
        return None
    return np.pad(training.of_other_folds(name, chosen), [(0, 0), (0, 0), (0, 1)])
