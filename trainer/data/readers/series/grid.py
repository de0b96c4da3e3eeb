"""A table's series, one after another, with a row for every step of time from each one's first to its last."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.readers.series.frequency import Frequency
from trainer.data.readers.series.times import Times
from trainer.data.readers.table.spellings import word_keys

Steps = NDArray[np.int64]


@dataclass(frozen=True)
class Layout:
    """How a table's rows and columns become a grid."""

    times: dict[str, str]  # the columns of time, with their roles; none if the rows' order is all there is
    numbers: list[str]  # the grid's first columns
    categories: dict[str, list[str]] = field(default_factory=dict)  # then a column of 0 and 1 for each of these words
    ids: list[str] = field(default_factory=list)
    frequency: Frequency = field(default_factory=Frequency)

    def columns_of(self, names: Sequence[str]) -> list[str]:
        """The grid's columns that come from these columns of the table."""
        words = [f"{name}={word}" for name, words in self.categories.items() if name in names for word in words]
        return [name for name in self.numbers if name in names] + words

    @property
    def columns(self) -> list[str]:
        return self.columns_of([*self.numbers, *self.categories])


class Grid:
    """Steps are numbered through all series, so one number says both which series and when."""

    def __init__(self, entry: cache.Entry, layout: Layout, name: str) -> None:
        self.layout, self.name = layout, name
        # [steps, columns]. A gap holds the value before it, or NaN if its series has had none.
        self.filled: NDArray[np.float32] = entry.arrays["filled"]
        self.observed: NDArray[np.bool_] = entry.arrays["observed"]
        self.stops: Steps = entry.arrays["stops"]  # the step after each series' last
        self.starts: Steps = np.concatenate([[0], self.stops[:-1]])
        self.last_times: Times = entry.arrays["last_times"]
        self.ids: dict[str, list[Any]] = entry.notes["ids"]  # for each column of `data.id`, its value in each series
        self.has_gaps: list[bool] = entry.notes["has_gaps"]  # for each column
        self.spacing = Frequency(**entry.notes["spacing"])  # of times after the last, even with `data.frequency=rows`
        self._place_of = {column: place for place, column in enumerate(layout.columns)}
        self._places_among: Steps | None = None

    def __len__(self) -> int:
        return len(self.stops)

    def places(self, columns: Sequence[str]) -> Steps:
        return np.array([self._place_of[name] for name in columns], np.int64)

    def series_at(self, steps: NDArray[np.integer]) -> Steps:
        return np.searchsorted(self.stops, steps, side="right")

    def times_at(self, series: Steps, steps: NDArray[np.integer]) -> Times:
        """The times of these steps, which may lie outside their series."""
        return self.spacing.shift(self.last_times[series], steps - (self.stops[series] - 1))

    def keys(self) -> list[str]:
        """What each series is matched by in another file."""
        parts = [word_keys(values) for values in self.ids.values()]
        return ["\t".join(key) for key in zip(*parts, strict=True)] if parts else [""]

    def places_among(self, keys: list[str]) -> Steps:
        """Where each series stands among these keys, or -1. It is worked out once: a grid serves one encoder."""
        if self._places_among is None:
            place_of = {key: place for place, key in enumerate(keys)}
            self._places_among = np.array([place_of.get(key, -1) for key in self.keys()])
        return self._places_among

    def spelt_ids(self, series: int) -> str:
        """Such as `store 7, item tea`; empty for a file of one series."""
        return ", ".join(f"{name} {values[series]}" for name, values in self.ids.items())

    def label(self, series: int) -> str:
        """A series and its file, for a message."""
        return f"{self.name} ({self.spelt_ids(series)})" if self.ids else self.name

    def measured_from(self, places: Steps) -> Steps:
        """[series, columns]: the first step at which each has a value, or the series' stop if it has none."""
        firsts = np.repeat(self.starts[:, None], len(places), 1)
        for column, place in enumerate(places):
            if self.has_gaps[place]:  # only the steps before a first value are left unfilled
                firsts[:, column] += np.add.reduceat(np.isnan(self.filled[:, place]), self.starts, dtype=np.int64)
                cache.release([self.filled])
        return firsts

    def measured_until(self, columns: Sequence[str]) -> Steps:
        """For each series, the step after the last at which any of these columns has a value."""
        places = self.places(columns)
        stops = self.stops.copy()
        if any(self.has_gaps[place] for place in places):
            is_measured = np.concatenate([piece[:, places].any(1) for piece in cache.in_pieces(self.observed)])
            after_measured = np.concatenate([[0], np.flatnonzero(is_measured) + 1])
            stops = after_measured[np.searchsorted(after_measured, stops, side="right") - 1]
        return np.maximum(stops, self.starts)
