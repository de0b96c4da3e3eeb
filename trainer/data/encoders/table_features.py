"""Turn a table's rows into one vector each, with statistics fitted on training rows alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.loading.order import Rows
from trainer.data.readers.table import spellings
from trainer.data.readers.table.columns import NUMERIC, Column
from trainer.data.readers.table.store import Store
from trainer.errors import Refused
from trainer.schema import Field

_MOST_CATEGORIES, _MOST_WORDS = 256, 8_192
_FITTED_VALUES = 4_000_000  # statistics come from an even sample of this many cells
_PERIODS = {"day": 86_400, "week": 7 * 86_400, "year": 365.2425 * 86_400}
_MOST_BINS, _ROWS_PER_BIN, _BINS_IN_ALL = 256, 100, 2_048
_MOST_BINNED_COLUMNS = 128
_OUTLIER = 3.0  # standard deviations, past which values are squashed


@dataclass
class Feature:
    """One column's part of the vector. All of it is plain JSON, saved with the run."""

    name: str
    kind: str
    reader: str | None = None
    mean: float = 0.0
    scale: float = 1.0
    bounds: list[float] = field(default_factory=list)  # a date outside the training range counts as its nearest end
    bins: list[float] = field(default_factory=list)  # standardised edges, for models that embed numbers piece by piece
    flags_missing: bool = False
    periods: list[float] = field(default_factory=list)  # in seconds; each gives a sine and a cosine
    values: list[str] = field(default_factory=list)  # categories or words, each with a place of its own
    weights: list[float] = field(default_factory=list)  # each word's inverse document frequency


def fit(store: Store, columns: Sequence[Column], rows: Rows) -> list[Feature]:
    rows = rows[:: 1 + len(rows) * max(len(columns), 8) // _FITTED_VALUES]
    numbers, codes = (np.concatenate(list(cache.in_pieces(store.arrays[name], rows))) for name in ("numbers", "codes"))
    features, bins = [], min(_MOST_BINS, len(rows) // _ROWS_PER_BIN, _BINS_IN_ALL // max(1, numbers.shape[1]))
    bins *= numbers.shape[1] <= _MOST_BINNED_COLUMNS
    for column in columns:
        if column.kind in NUMERIC:
            features.append(_fit_numeric(column, numbers[:, store.place(column.name)], bins))
        elif column.kind == "category":
            chosen, _ = _commonest(codes[:, store.place(column.name)], _MOST_CATEGORIES, at_least=1 + (len(rows) > 200))
            features.append(Feature(column.name, "category", values=_keys(store, column.name, chosen)))
        else:
            documents = rows[:: 1 + len(rows) // 100_000]
            owners, tokens = store.tokens(column.name, documents)
            once_per_row = np.unique(owners << 32 | tokens.astype(np.uint32)).astype(np.uint32).view(np.int32)
            chosen, counts = _commonest(once_per_row, _MOST_WORDS, at_least=1 + (len(rows) > 50))
            weights = (1 + np.log((1 + len(documents)) / (1 + counts))).round(4).tolist()
            features.append(Feature(column.name, "text", values=_keys(store, column.name, chosen), weights=weights))
    return features


class Vectorizer:
    """The vector holds, in turn: each number and date standardised; missing flags and cycles; categories; words."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self.numeric = [each for each in features if each.kind in NUMERIC]
        self.mean, self.scale = (np.array([getattr(each, name) for each in self.numeric]) for name in ("mean", "scale"))
        self.low, self.high = np.array([each.bounds or [-np.inf, np.inf] for each in self.numeric]).reshape(-1, 2).T
        self.has_bounds = any(each.bounds for each in self.numeric)
        self.flagged = np.flatnonzero([each.flags_missing for each in self.numeric])
        cycles = [(index, 1 / period) for index, each in enumerate(self.numeric) for period in each.periods]
        self.cyclic, self.speeds = [index for index, _ in cycles], np.array([speed for _, speed in cycles])
        self.width = len(self.numeric) + len(self.flagged) + 2 * len(cycles)
        self.listed: list[tuple[Feature, int, dict[str, int]]] = []
        for each in sorted((each for each in features if each.kind not in NUMERIC), key=lambda each: each.kind):
            self.listed.append((each, self.width, {value: place for place, value in enumerate(each.values)}))
            self.width += len(each.values)

    def field(self) -> Field:
        if not self.width:
            raise Refused("No value of any column comes often enough in the training rows to learn from.")
        names, bins = tuple(each.name for each in self.numeric), tuple(tuple(each.bins) for each in self.numeric)
        return Field(("features",), (self.width,), "float32", columns=names, bins=bins)

    def over(self, store: Store) -> Callable[[Rows], NDArray[np.float32]]:
        """A function from rows of this store to their vectors."""
        lookups = []
        for feature, _, place_of in self.listed:
            keys = spellings.word_keys(store.vocabularies[feature.name])
            # Rare and unseen values get no place. The last entry serves the code of an unlisted one.
            lookups.append(np.array([*(place_of.get(key, -1) for key in keys), -1]))
        return partial(self._vectors, store, np.array([store.place(each.name) for each in self.numeric], int), lookups)

    def _vectors(
        self, store: Store, numeric: Rows, lookups: list[NDArray[np.int64]], rows: Rows
    ) -> NDArray[np.float32]:
        vectors = np.zeros((len(rows), self.width), np.float32)
        raw = store.arrays["numbers"].take(rows, axis=0).take(numeric, axis=1)
        standard = (raw.clip(self.low, self.high) if self.has_bounds else raw) - self.mean
        standard /= self.scale
        turns = raw[:, self.cyclic] * self.speeds
        angles = (2 * np.pi * (turns - np.floor(turns))).astype(np.float32)  # whose sines are several times faster
        parts = [_squashed(standard), np.isnan(raw[:, self.flagged]), np.sin(angles), np.cos(angles)]
        dense = np.concatenate(parts, axis=1, dtype=np.float32)
        dense[np.isnan(dense)] = 0
        vectors[:, : dense.shape[1]] = dense
        codes, row_starts = store.arrays["codes"].take(rows, axis=0), np.arange(len(rows)) * self.width
        for (feature, start, _), lookup in zip(self.listed, lookups, strict=True):
            if feature.kind == "category":
                places = lookup.take(codes[:, store.place(feature.name)])
                vectors.put((row_starts + start + places)[places >= 0], 1)
            else:
                owners, tokens = store.tokens(feature.name, rows)
                cells = np.unique((owners * len(feature.values) + lookup[tokens])[lookup[tokens] >= 0])
                owners, places = np.divmod(cells, max(1, len(feature.values)))
                weights = np.asarray(feature.weights)[places]
                vectors[owners, start + places] = weights / np.sqrt(np.bincount(owners, weights**2))[owners]
        return vectors


def _fit_numeric(column: Column, values: NDArray[np.float64], bins: int) -> Feature:
    present = values[~np.isnan(values)]
    feature = Feature(column.name, column.kind, column.habit, flags_missing=len(present) < len(values))
    if len(present):
        feature.mean, feature.scale = float(present.mean()), float(present.std()) or 1.0
    if column.kind == "number" and bins >= 4 and len(distinct := np.unique(present)) > 2:
        # Half the edges divide the rows evenly and half the distinct values, for columns of mostly zeros.
        shares = np.linspace(0, 1, 1 + bins // 2)
        edges = np.concatenate([np.quantile(each, shares, method="nearest") for each in (present, distinct)])
        feature.bins = np.unique(_squashed((edges - feature.mean) / feature.scale).round(4)).tolist()
    if len(present) and column.kind == "date":
        feature.bounds = [float(present.min()), float(present.max())]
        has_hours, days = bool((present % 86_400).any()), np.ptp(present) / 86_400
        seen = {"day": has_hours, "week": days >= 14, "year": days >= 300}
        feature.periods = [_PERIODS[name] for name, is_seen in seen.items() if is_seen] + [43_200] * has_hours
    return feature


def _squashed(standard: NDArray[np.float64]) -> NDArray[np.float64]:
    far = np.flatnonzero(abs(standard) > _OUTLIER)
    values = standard.take(far)
    standard.put(far, np.sign(values) * (_OUTLIER + np.log1p(abs(values) - _OUTLIER)))
    return standard


def _commonest(codes: NDArray[np.int32], most: int, at_least: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Ties go to the value that the training rows show first, so that no other row has a say."""
    distinct, first, counts = np.unique(codes[codes >= 0], return_index=True, return_counts=True)
    order = np.lexsort((first, -counts))[:most]
    order = order[counts[order] >= at_least]
    return distinct[order], counts[order]


def _keys(store: Store, name: str, codes: NDArray[Any]) -> list[str]:
    return spellings.word_keys(store.vocabularies[name][code] for code in codes)
