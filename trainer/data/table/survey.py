"""One pass over a column, to learn what it holds. Work is done on each chunk's distinct values."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data.table import spellings
from trainer.data.table.spellings import READERS, Values

MAX_DISTINCT = 1_000_000
_DISTINCT_NUMBERS = 100  # enough to tell codes from amounts
RIVALS = {"point": "comma", "dmy": "mdy"}
_TELLS_APART = {"comma": "[.,]", "mdy": r"^\D*\d\d?\D"}  # without such a value, a reader agrees with its rival
_SURELY_A_POINT = r"\.\d\d?$|\.\d{4}|^-?0?\.\d"


@dataclass
class Distinct:
    """A chunk of a column as its distinct values, and each row's place among them."""

    values: pa.Array
    places: NDArray[np.integer]
    declared_missing: Sequence[float | str]

    @classmethod
    def of(cls, column: pa.Array, missing: Sequence[float | str]) -> "Distinct":
        encoded = pc.dictionary_encode(column, null_encoding="encode")
        return cls(encoded.dictionary, encoded.indices.to_numpy(), missing)

    @property
    def is_text(self) -> bool:
        return pa.types.is_string(self.values.type)

    def text(self) -> pa.Array:
        """With `data.missing` made empty."""
        text = self.values.cast(pa.string()).fill_null("")
        if not self.declared_missing:
            return text
        words = [f"{each:g}" if isinstance(each, float) else each for each in self.declared_missing]
        return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array([word.lower() for word in words])), "", text)

    def read(self, reader: str) -> tuple[Values, NDArray[np.bool_]]:
        """Each distinct value as this reader takes it, and which of them it cannot take."""
        kind, read = READERS[reader]
        natural = ("dmy", "mdy") if pa.types.is_timestamp(self.values.type) else ("point", "comma")
        if not self.is_text and reader in natural:
            typed = (
                spellings.seconds(self.values)
                if kind == "date"
                else self.values.cast(pa.float64(), safe=False).to_numpy(False)
            )
            values, bad = np.where(np.isfinite(typed), typed, np.nan), np.zeros(len(typed), bool)
        else:
            text = self.text()
            values = np.array(read(pc.if_else(pc.equal(text, ""), _STAND_INS[reader], text)))
            values[pc.equal(text, "").to_numpy(zero_copy_only=False)] = np.nan
            bad = np.isnan(values)
            if bad.any():
                bad[bad] = ~spellings.means_missing(text.filter(bad))
        if kind == "number" and self.declared_missing:
            values[np.isin(values, [each for each in self.declared_missing if isinstance(each, float)])] = np.nan
        return values, bad


# An empty cell would send a whole chunk down a reader's slow path.
_STAND_INS = {"point": "0", "comma": "0", "truth": "no", "clock": "0:00", "dmy": "1970-01-01", "mdy": "1970-01-01"}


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
    forced: tuple[str, ...] = ()  # readers that are kept however badly they fare
    readings: dict[str, Reading] = field(default_factory=lambda: {name: Reading() for name in READERS})
    rows: int = 0
    empty: int = 0
    words: float = 0.0
    distinct: set[str] = field(default_factory=set)
    rows_counted: int = 0  # when `distinct` was last added to
    counts_rows: bool = True  # the values so far are 0, 1, 2, ... or 1, 2, 3, ...

    def add(self, chunk: Distinct) -> None:
        counts = np.bincount(chunk.places, minlength=len(chunk.values))
        results = self._read(chunk)
        for name, (values, bad) in results.items():
            reading, good = self.readings[name], values[~np.isnan(values)]
            reading.good += int(counts[~np.isnan(values)].sum())
            reading.bad += int(counts[bad].sum())
            reading.first_bad = reading.first_bad or self._first(chunk, bad)
            reading.low, reading.high = good.min(initial=reading.low), good.max(initial=reading.high)
            reading.is_whole &= bool((good % 1 == 0).all())
            if RIVALS.get(name) in results:
                reading.unlike_rival = reading.unlike_rival or self._first(
                    chunk, abs(values - results[RIVALS[name]][0]) > 0
                )
        if self.counts_rows and (point := self.readings.get("point")) and point.low in (0, 1):
            self.counts_rows = np.array_equal(
                results["point"][0][chunk.places], point.low + self.rows + np.arange(len(chunk.places))
            )
        else:
            self.counts_rows = False
        self._add_words(chunk, counts)
        self.rows += len(chunk.places)
        # A reader that fails on much of a column is not how the column is meant.
        self.readings = {
            name: each
            for name, each in self.readings.items()
            if each.bad <= max(each.good, 20 * (self.rows < 200)) or name in self.forced
        }

    def _read(self, chunk: Distinct) -> dict[str, tuple[Values, NDArray[np.bool_]]]:
        results: dict[str, tuple[Values, NDArray[np.bool_]]] = {}
        are_numbers = False
        for name in list(self.readings):
            twin = next((first for first, rival in RIVALS.items() if rival == name and first in results), None)
            ruled_out = are_numbers and (name != "comma" or _any_match(chunk, _SURELY_A_POINT))
            if twin and not ruled_out and not _any_match(chunk, _TELLS_APART[name]):
                results[name] = results[twin]
            elif name in self.forced or (not ruled_out and self._may_fit(name, chunk)):
                results[name] = values, bad = chunk.read(name)
                are_numbers |= name == "point" and not bad.any() and not np.isnan(values).all()
            else:
                del self.readings[name]
        return results

    def _may_fit(self, name: str, chunk: Distinct) -> bool:
        """A look at a few values saves reading a million numbers as dates."""
        if self.readings[name].good or len(chunk.values) < 30:
            return True
        spread = np.linspace(0, len(chunk.values) - 1, 20).astype(int)
        return not Distinct(chunk.values.take(spread), spread, chunk.declared_missing).read(name)[1].mean() > 0.7

    def _add_words(self, chunk: Distinct, counts: NDArray[np.integer]) -> None:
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
            self.empty += int(counts[pc.equal(text, "").to_numpy(zero_copy_only=False)].sum())
            self.words += float(counts @ pc.count_substring_regex(text, r"\p{Han}|[^\s\p{Han}]+").to_numpy())

    def _first(self, chunk: Distinct, among: NDArray[np.bool_]) -> tuple[int, str] | None:
        if not among.any():
            return None
        row = int(among[chunk.places].argmax())
        return self.rows + row, str(chunk.values[int(chunk.places[row])])


def _any_match(chunk: Distinct, pattern: str) -> bool:
    return chunk.is_text and bool(pc.any(pc.match_substring_regex(chunk.values, pattern)).as_py())
