"""One pass over a column, to learn what it holds. Work is done on each chunk's distinct values."""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data.readers.table import spellings
from trainer.data.readers.table.distinct import Distinct
from trainer.data.readers.table.spellings import READERS, Values

MAX_DISTINCT = 1_000_000
_DISTINCT_NUMBERS = 100  # enough to tell codes from amounts
RIVALS = {"point": "comma", "dmy": "mdy"}
_TELLS_APART = {"comma": "[.,]", "mdy": r"^\D*\d\d?\D"}  # without such a value, a reader agrees with its rival
_SURELY_A_POINT = r"\.\d\d?$|\.\d{4}|^-?0?\.\d"
_PLAIN_NUMBER = re.compile(r"-?[\d.]+")


@dataclass
class Reading:
    """How a column fares under one reader."""

    good: int = 0
    bad: int = 0
    first_bad: tuple[int, str] | None = None  # row and value
    unlike_rival: tuple[int, str] | None = None  # the first value that the rival reader takes for another
    low: float = np.inf
    high: float = -np.inf
    is_whole: bool = True


@dataclass
class Survey:
    counts_all: bool  # whether to count distinct values far, though they are numbers
    forced: tuple[str, ...] = ()  # readers that are kept, however badly they fare, until another is sure
    readings: dict[str, Reading] = field(default_factory=lambda: {name: Reading() for name in READERS})
    rows: int = 0
    empty: int = 0
    words: float = 0.0
    distinct: set[str] = field(default_factory=set)
    rows_counted: int = 0  # when `distinct` was last added to
    counts_rows: bool = True  # the values so far are 0, 1, 2, ... or 1, 2, 3, ...

    def add(self, chunk: Distinct) -> None:
        results = self._read(chunk)
        for name, (values, bad) in results.items():
            reading, is_lacking = self.readings[name], np.isnan(values)
            good, reading.good = values, reading.good + len(chunk.places)
            if is_lacking.any():
                good, reading.good = values[~is_lacking], reading.good - chunk.rows_with(is_lacking)
                reading.bad += chunk.rows_with(bad)
                reading.first_bad = reading.first_bad or self._first(chunk, bad)
            reading.low, reading.high = good.min(initial=reading.low), good.max(initial=reading.high)
            reading.is_whole = reading.is_whole and bool((good == good.round()).all())
            if RIVALS.get(name) in results and not reading.unlike_rival:
                reading.unlike_rival = self._first(chunk, abs(values - results[RIVALS[name]][0]) > 0)
        self.counts_rows = self.counts_rows and self._counts_on(chunk)
        self._add_words(chunk)
        self.rows += len(chunk.places)
        # A reader that fails on much of a column is not how the column is meant.
        self.readings = {
            name: each
            for name, each in self.readings.items()
            if each.bad <= max(each.good, 20 * (self.rows < 200)) or name in self.forced
        }

    def _counts_on(self, chunk: Distinct) -> bool:
        if "point" not in self.readings or (first := self.readings["point"].low) not in (0, 1):
            return False
        return np.array_equal(chunk.read("point")[0][chunk.places], first + self.rows + np.arange(len(chunk.places)))

    def _read(self, chunk: Distinct) -> dict[str, tuple[Values, NDArray[np.bool_]]]:
        results: dict[str, tuple[Values, NDArray[np.bool_]]] = {}
        are_numbers = False
        for name in list(self.readings):
            twin = next((first for first, rival in RIVALS.items() if rival == name and first in results), None)
            ruled_out = are_numbers and (name != "comma" or _any_match(chunk.values, _SURELY_A_POINT))
            if twin and not ruled_out and not _any_match(chunk.values, _TELLS_APART[name]):
                results[name] = results[twin]
            elif not ruled_out and (name in self.forced or self._may_fit(name, chunk)):
                results[name] = values, bad = chunk.read(name)
                are_numbers |= name == "point" and not bad.any() and not np.isnan(values).all()
            else:
                del self.readings[name]
        return results

    def _may_fit(self, name: str, chunk: Distinct) -> bool:
        """A look at a few values saves reading a million numbers as dates."""
        if self.readings[name].good or len(chunk.values) < 30:
            return True
        if name == "point" and _PLAIN_NUMBER.fullmatch(str(chunk.values[0])):
            return True
        spread = np.linspace(0, len(chunk.values) - 1, 20).astype(int)
        return not Distinct(chunk.values.take(spread), spread, chunk.declared_missing).read(name)[1].mean() > 0.7

    def _add_words(self, chunk: Distinct) -> None:
        is_readable = any(each.good and not each.bad for each in self.readings.values())
        if is_readable and not self.counts_all:
            if len(self.distinct) < _DISTINCT_NUMBERS:
                self.distinct.update(chunk.text()[:_DISTINCT_NUMBERS].to_pylist())
                self.rows_counted = self.rows + min(len(chunk.places), _DISTINCT_NUMBERS)
        elif len(self.distinct) < MAX_DISTINCT:
            self.distinct.update(spellings.word_key(chunk.text()).to_pylist())
            self.rows_counted = self.rows + len(chunk.places)
        if not is_readable:
            text = chunk.text()
            self.empty += chunk.rows_with(pc.binary_length(text).to_numpy() == 0)
            words = pc.count_substring_regex(text, r"\p{Han}|[^\s\p{Han}]+").to_numpy()
            self.words += float(words[chunk.places].sum())

    def _first(self, chunk: Distinct, among: NDArray[np.bool_]) -> tuple[int, str] | None:
        if not among.any():
            return None
        row = int(among[chunk.places].argmax())
        return self.rows + row, str(chunk.values[int(chunk.places[row])])


def _any_match(values: pa.Array, pattern: str) -> bool:
    """The first few values mostly settle it, and Arrow would compile the pattern anew for each column."""
    if not pa.types.is_string(values.type):
        return False
    is_early = any(re.search(pattern, value, re.ASCII) for value in values[:8].to_pylist())
    return is_early or pc.match_substring_regex(values, pattern).true_count > 0
