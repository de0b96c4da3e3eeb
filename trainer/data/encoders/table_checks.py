"""What a careful reader would point out about a table. None of it changes a result."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.encoders.table_features import Feature
from trainer.data.encoders.table_target import Targets, class_names
from trainer.data.encoders.table_vectors import Vectorizer, Vectors
from trainer.data.loading.order import Rows
from trainer.data.readers.table.store import Store
from trainer.data.readers.table.survey import MAX_DISTINCT
from trainer.errors import abridge
from trainer.schema import Field

_FEWEST_ENTITIES = 20
_FEWEST_ROWS = 20  # to say that a whole column is too small or empty
_SHRUNK = 30  # how many times smaller than usual the numbers of such a column are
_MOST_ROWS = 300_000  # that are searched for repeated entities


def odd_classes(store: Store, target: Field, training_rows: int, renamed: Mapping[str, str]) -> Iterator[str]:
    """Spellings that were taken for another, and classes so rare that they may be misspelt."""
    if not target.classes or target.multi_label:
        return
    if (name := target.columns[0]) in store.vocabularies and not renamed:
        pairs = zip(store.vocabularies[name], class_names(store, name, {}, target.classes), strict=True)
        if joined := [f"{spelling!r} as {label!r}" for spelling, label in pairs if spelling != label]:
            yield f"Read the labels {abridge(joined, 5)}."
    shares = zip(target.classes, target.mean, strict=False)
    if training_rows and (rare := [label for label, share in shares if round(share * training_rows) < 3]):
        yield f"These classes have under three training rows. Are they misspelt? {abridge(map(repr, rare))}"


def overflowing(store: Store) -> Iterator[str]:
    for name, vocabulary in store.vocabularies.items():
        if len(vocabulary) >= MAX_DISTINCT and name not in store.roles["watched"]:
            yield f"Only the first {MAX_DISTINCT:,} distinct values of {name} are told apart."


def repeated_entities(store: Store, targets: Targets) -> Iterator[str]:
    """A column such as a customer's, whose rows always share one target. Dealt at random, they give the answer away."""
    names = [
        column.name
        for column in store.columns
        if column.kind == "category" and column.name not in store.roles["targets"]
        if len(store.vocabularies[column.name]) >= _FEWEST_ENTITIES
    ]
    if not names:
        return
    rows = np.arange(min(len(store), _MOST_ROWS))
    values = targets(rows).reshape(len(rows), -1)
    outcomes = (
        np.unique(values, axis=0, return_inverse=True)
        if values.shape[1] > 1
        else np.unique(values, return_inverse=True)
    )
    for name in sorted(names, key=lambda name: -len(store.vocabularies[name])):
        if count := _entities_with_one_outcome(store.values(name)[: len(rows)], outcomes[1].ravel()):
            yield (
                f"{count:,} values of {name} have several rows each, all with the same target, so held-out rows have "
                f"twins in training and the scores may flatter. data.split=group:{name} scores on unseen ones."
            )
            return


def _entities_with_one_outcome(entities: NDArray[Any], outcomes: NDArray[Any]) -> int:
    """How many entities repeat, if next to none varies in its outcome and chance cannot explain that; else 0."""
    outcomes, entities = outcomes[entities >= 0], entities[entities >= 0]
    sizes = np.bincount(entities)
    one_outcome = np.zeros(len(sizes), outcomes.dtype)
    one_outcome[entities] = outcomes
    varied = int(np.count_nonzero(np.bincount(entities, outcomes != one_outcome[entities])))
    repeated = sizes[sizes > 1]
    commonest_share = np.bincount(outcomes).max() / len(outcomes)
    varied_by_chance = (1 - commonest_share ** (repeated - 1)).sum()
    is_clear = len(repeated) >= _FEWEST_ENTITIES and varied_by_chance >= 8 and varied <= 0.02 * varied_by_chance
    return len(repeated) - varied if is_clear and repeated.sum() > len(entities) / 10 else 0


class Novelty:
    """Compares the columns of a new file with the training rows, a chunk at a time."""

    def __init__(self, vectorizer: Vectorizer) -> None:
        self.vectorizer = vectorizer
        usual = [feature.usual or [-np.inf, np.inf, 0] for feature in vectorizer.numeric]
        low, high, self.usual_size = np.array(usual).reshape(-1, 3).T
        # As far again as the whole range; or a tenth of the least, for numbers that were all positive.
        self.too_low = np.where(low > 0, np.maximum(low / 10, 2 * low - high), 2 * low - high)
        self.too_high = 2 * high - low
        self.rows = 0
        self.present, self.far, self.nonzero = np.zeros((3, len(usual)), int)
        self.low, self.high = np.full(len(usual), np.inf), np.full(len(usual), -np.inf)
        self.unseen: dict[str, int] = {}
        self.examples: dict[str, list[str]] = {}
        self.longer_lists: set[str] = set()

    def add(self, vectors: Vectors) -> None:
        store = vectors.store
        self.rows += len(store)
        for piece in cache.in_pieces(store.arrays["numbers"]):
            self._add_numbers(vectors.inputs_among(piece))
        widths = {feature.name: feature.item + 1 for feature in self.vectorizer.numeric}
        self.longer_lists |= {column.name for column in store.columns if column.width > widths.get(column.name, 1)}
        for column, ranks in zip(self.vectorizer.listed, vectors.ranks, strict=True):
            if column.feature.unlisted is not None:
                self._add_categories(store, column.feature.name, ranks)

    def notices(self) -> list[str]:
        by_column = {
            feature.name: remark
            for index, feature in enumerate(self.vectorizer.numeric)
            if (remark := self._of_number(index, feature))
        }
        remarks = [*by_column.values(), *filter(None, (self._of_category(c.feature) for c in self.vectorizer.listed))]
        remarks += [
            f"{name} has longer lists than in training, whose ends are not read." for name in sorted(self.longer_lists)
        ]
        more = [f"{len(remarks) - 5:,} more columns are unlike training."] if len(remarks) > 5 else []
        return remarks[:5] + more

    def _add_numbers(self, numbers: NDArray[np.float64]) -> None:
        self.present += len(numbers) - np.isnan(numbers).sum(axis=0, dtype=np.int32)
        low, high = np.fmin.reduce(numbers, axis=0), np.fmax.reduce(numbers, axis=0)
        self.low, self.high = np.fmin(self.low, low), np.fmax(self.high, high)
        # The other two counts matter only for the few columns whose range is odd.
        wide = np.flatnonzero((low < self.too_low) | (high > self.too_high))
        self.far[wide] += ((numbers[:, wide] < self.too_low[wide]) | (numbers[:, wide] > self.too_high[wide])).sum(0)
        small = np.flatnonzero(np.fmax(-low, high) < self.usual_size / _SHRUNK)
        self.nonzero[small] += (abs(numbers[:, small]) > 0).sum(axis=0)

    def _add_categories(self, store: Store, name: str, ranks: Rows) -> None:
        self.unseen[name] = self.unseen.get(name, 0) + int((ranks[store.values(name)] < 0).sum())
        if not self.examples.get(name):
            self.examples[name] = [store.vocabularies[name][code] for code in np.flatnonzero(ranks[:-1] < 0)[:3]]

    def _of_number(self, index: int, feature: Feature) -> str | None:
        if not self.present[index] and self.rows >= _FEWEST_ROWS and not feature.flags_missing:
            return f"{feature.label} is empty here, and never was in training."
        largest = max(abs(self.low[index]), abs(self.high[index]))
        is_shrunk = self.nonzero[index] >= _FEWEST_ROWS and largest < self.usual_size[index] / _SHRUNK
        if not is_shrunk and self.far[index] <= self.present[index] / 10:
            return None
        return (
            f"{feature.label} runs from {self.low[index]:.4g} to {self.high[index]:.4g} here, but from "
            f"{feature.usual[0]:.4g} to {feature.usual[1]:.4g} in training. Is it in the same units?"
        )

    def _of_category(self, feature: Feature) -> str | None:
        if feature.unlisted is None or not self.rows:
            return None
        unseen, expected = self.unseen[feature.name], feature.unlisted
        by_chance = expected + 3 * np.sqrt(expected * (1 - expected) / self.rows)
        if unseen / self.rows <= max(by_chance, expected + (1 - expected) / 4):
            return None
        examples = abridge(map(repr, self.examples[feature.name]))
        return f"{feature.name} has values that training lacked in {unseen:,} of {self.rows:,} rows: {examples}."
