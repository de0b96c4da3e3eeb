"""What is fitted on each input column of a table, from its training rows alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.encoders.target_means import FEWEST_VALUES, TargetMeans
from trainer.data.loading.order import Rows
from trainer.data.readers.table import spellings
from trainer.data.readers.table.columns import NUMERIC, Column
from trainer.data.readers.table.store import Store

OUTLIER = 3.0  # standard deviations, past which values are squashed
_OWN_PLACES, _SHARED_PLACES = 256, 768  # in the vector, for the commonest categories and for all the rest
_FEWEST_PLACED_ROWS = 10  # where there are target means, a rarer value's own place would only be overfitted
_BLANKS = ("", "na", "n/a", "nan", "null")
_MOST_WORDS = 8_192
_FITTED_VALUES = 4_000_000  # statistics come from an even sample of this many cells
_DAY = 86_400
_MOST_BINS, _ROWS_PER_BIN, _BINS_IN_ALL = 256, 50, 2_048
_MOST_BINNED_COLUMNS = 128


@dataclass
class Feature:
    """One column's part of the vector, or that of one item of a column of lists."""

    name: str
    kind: str
    reader: str | None = None
    unit: str | None = None
    item: int = 0  # which number of a list
    mean: float = 0.0
    scale: float = 1.0
    bounds: list[float] = field(default_factory=list)  # a date outside the training range counts as its nearest end
    bins: list[float] = field(default_factory=list)  # standardised edges, for models that embed numbers piece by piece
    flags_missing: bool = False
    periods: list[float] = field(default_factory=list)  # in seconds; each gives a sine and a cosine
    values: list[str] = field(default_factory=list)  # categories or words, the commonest first
    weights: list[float] = field(default_factory=list)  # each word's inverse document frequency
    target_means: list[list[float]] = field(default_factory=list)  # for each part of the target, one for each value
    placed: int | None = None  # how many of `values` are one-hot too, if not all
    blank: str | None = None  # the one of `values` that stands for a blank in any spelling, as `NA` does for pandas
    # These two only serve to tell when a new file is unlike the training rows.
    usual: list[float] = field(default_factory=list)  # the least number, the greatest, and the median size of nonzeros
    unlisted: float | None = None  # the share of rows whose category is expected not to be among `values`

    @property
    def label(self) -> str:
        return f"{self.name}[{self.item}]" if self.kind == "list" else self.name

    @property
    def width(self) -> int:
        """The places that its categories or words take in the vector."""
        placed = len(self.values) if self.placed is None else self.placed
        return min(placed, _OWN_PLACES + _SHARED_PLACES) if self.kind == "category" else placed

    def places(self) -> NDArray[np.int64]:
        """The place of each of `values`, or -1. Past 1,024 categories, the rarer ones share places."""
        ranks = np.arange(len(self.values))
        places = np.where(ranks < self.width, ranks, _OWN_PLACES + (ranks - _OWN_PLACES) % _SHARED_PLACES)
        return places if self.placed is None else np.where(ranks < self.placed, places, -1)

    def ranks(self) -> dict[str, int]:
        """Each value's index. A code is also known without its leading zeros, which spreadsheets drop."""
        ranks = {value: rank for rank, value in enumerate(self.values)}
        if self.blank is not None:
            ranks = dict.fromkeys(_BLANKS, ranks[self.blank]) | ranks
        if self.kind == "category" and self.reader:
            return {value.lstrip("0") or "0": rank for value, rank in ranks.items() if value} | ranks
        return ranks


def fit(store: Store, columns: Sequence[Column], rows: Rows, means: TargetMeans) -> list[Feature]:
    cells_per_row = sum(column.width for column in columns)
    sample = rows[:: 1 + len(rows) * max(cells_per_row, 8) // _FITTED_VALUES]
    numbers = np.asfortranarray(np.concatenate(list(cache.in_pieces(store.arrays["numbers"], sample))))
    bins = min(_MOST_BINS, len(sample) // _ROWS_PER_BIN, _BINS_IN_ALL // max(1, numbers.shape[1]))
    if numbers.shape[1] > _MOST_BINNED_COLUMNS:
        bins = 0
    features = []
    for column in columns:
        if column.kind in NUMERIC:
            place = store.place(column.name)
            features += [_fit_numeric(column, item, numbers[:, place + item], bins) for item in range(column.width)]
        elif column.kind == "category":
            features.append(_fit_category(store, column, sample, means))
        else:
            features.append(_fit_text(store, column, sample))
    return features


def squashed(standard: NDArray[np.float64]) -> NDArray[np.float64]:
    """Standardised values, changed in place so that those far out grow only as their logarithm."""
    far = np.flatnonzero(abs(standard) > OUTLIER)
    values = standard.take(far)
    standard.put(far, np.sign(values) * (OUTLIER + np.log1p(abs(values) - OUTLIER)))
    return standard


def _fit_numeric(column: Column, item: int, values: NDArray[np.float64], bins: int) -> Feature:
    present = values[~np.isnan(values)]
    feature = Feature(column.name, column.kind, column.habit, column.unit, item)
    feature.flags_missing = len(present) < len(values)
    if not len(present):
        return feature
    feature.mean, feature.scale = float(present.mean()), float(present.std()) or 1.0
    low, high = float(present.min()), float(present.max())
    if column.kind == "date":
        feature.bounds, feature.periods = [low, high], _periods(present)
    elif column.kind != "boolean":
        sizes = np.sort(abs(present[present != 0][:: 1 + len(present) // 500]))
        feature.usual = [low, high, float(sizes[len(sizes) // 2]) if len(sizes) else 0.0]
    if column.kind == "number" and bins >= 4 and len(distinct := np.unique(present)) > 2:
        # Half the edges divide the rows evenly and half the distinct values, for columns of mostly zeros.
        shares = np.linspace(0, 1, 1 + bins // 2)
        edges = np.concatenate([np.quantile(among, shares, method="nearest") for among in (present, distinct)])
        feature.bins = np.unique(squashed((edges - feature.mean) / feature.scale).round(4)).tolist()
    return feature


def _periods(dates: NDArray[np.float64]) -> list[float]:
    """The cycles that these dates go through: of the day and the half day, of the week, and of the year."""
    has_hours, days = bool((dates % _DAY).any()), np.ptp(dates) / _DAY
    is_seen = {_DAY: has_hours, 7 * _DAY: days >= 14, 365.2425 * _DAY: days >= 300, _DAY / 2: has_hours}
    return [period for period, seen in is_seen.items() if seen]


def _fit_category(store: Store, column: Column, sample: Rows, means: TargetMeans) -> Feature:
    codes = np.concatenate(list(cache.in_pieces(store.values(column.name), sample)))
    has_many = np.count_nonzero(np.bincount(codes + 1)) > FEWEST_VALUES
    if has_many:
        codes = means.codes(column.name)  # of many more rows, since each value is rare
    at_least = 2 if len(codes) > 200 else 1
    distinct, counts = _by_frequency(codes)
    chosen = distinct[counts >= at_least]
    values = _keys(store, column.name, chosen)
    blanks = [] if has_many else [value for value in values if value in _BLANKS]
    return Feature(
        column.name,
        "category",
        reader=column.reader if column.is_label else None,
        values=values,
        blank=blanks[0] if len(blanks) == 1 else None,
        target_means=means.of_all_rows(column.name, chosen).tolist() if has_many and len(chosen) else [],
        placed=int((counts >= _FEWEST_PLACED_ROWS).sum()) if has_many else None,
        unlisted=round(1 - float(counts[counts > at_least].sum()) / len(codes), 4),
    )


def _fit_text(store: Store, column: Column, sample: Rows) -> Feature:
    documents = sample[:: 1 + len(sample) // 100_000]
    owners, tokens = store.tokens(column.name, documents)
    once_per_row = np.unique(owners << 32 | tokens.astype(np.uint32)).astype(np.uint32).view(np.int32)
    words, counts = _by_frequency(once_per_row)
    kept = min(_MOST_WORDS, np.count_nonzero(counts >= (2 if len(sample) > 50 else 1)))
    weights = 1 + np.log((1 + len(documents)) / (1 + counts[:kept]))
    return Feature(
        column.name, "text", values=_keys(store, column.name, words[:kept]), weights=weights.round(4).tolist()
    )


def _by_frequency(codes: NDArray[np.int32]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The distinct codes and their counts. Ties go to the one that comes first here, so that no other row has a say."""
    codes = codes[codes >= 0]
    counts = np.bincount(codes)
    first = np.full(len(counts), len(codes))
    np.minimum.at(first, codes, np.arange(len(codes)))
    order = np.lexsort((first, -counts))[: np.count_nonzero(counts)]
    return order, counts[order]


def _keys(store: Store, name: str, codes: NDArray[Any]) -> list[str]:
    vocabulary = store.vocabularies[name]
    return spellings.word_keys(vocabulary[code] for code in codes.tolist())
