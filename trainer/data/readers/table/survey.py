"""One pass over a column, to learn what it holds. Work is done on each chunk's distinct values."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data.readers.table import number_lists, spellings, units
from trainer.data.readers.table.cells import text_at
from trainer.data.readers.table.distinct import Distinct
from trainer.data.readers.table.plain_numbers import PlainNumbers
from trainer.data.readers.table.spellings import DIGIT_DATES, SURELY_A_POINT, Values, any_match, is_plain_number

MAX_DISTINCT = 1_000_000
_DISTINCT_NUMBERS = 100  # enough to tell codes from amounts
RIVALS = {"point": "comma", "dmy": "mdy"}
_TELLS_APART = {"comma": "[.,]", "mdy": r"^\D*\d\d?\D"}  # without such a value, a reader agrees with its rival

Cell = tuple[int, str]  # a row, and its value
Results = dict[str, tuple[Values, NDArray[np.bool_]]]  # by reader: the values, and which of them it cannot take


@dataclass
class Reading:
    """How a column fares under one reader."""

    good: int = 0
    bad: int = 0
    first_bad: Cell | None = None
    unlike_rival: Cell | None = None  # the first value that the rival reader takes for another
    low: float = np.inf
    high: float = -np.inf
    is_whole: bool = True
    is_monthly: bool = True  # of dates with a day and a month: each is the first of its month


@dataclass
class Lists:
    """How a column fares as lists of numbers."""

    filled: int = 0
    items: int = 0
    longest: int = 0
    first_bad: Cell | None = None


@dataclass
class Survey:
    readings: dict[str, Reading]  # of the readers that may still fit
    keeps_readers: bool = False  # however badly they fare, until another is sure
    counts_all: bool = False  # whether to count distinct values far, though they are numbers
    seeks_form: bool = False  # whether the first filled cells are yet to show a unit or lists
    seeks_codes: bool = False  # whether leading zeros matter
    unit: str | None = None
    lists: Lists | None = None

    rows: int = 0
    empty: int = 0
    words: float = 0.0
    distinct: set[str] = field(default_factory=set)
    rows_counted: int = 0  # when `distinct` was last added to
    counts_rows: bool = True  # the values so far are 0, 1, 2, ... or 1, 2, 3, ...
    has_leading_zeros: bool = False
    is_plain: bool = False  # it has been given plain numbers, which leave no record of their text

    @property
    def takes_plain_numbers(self) -> bool:
        """Whether plain numbers could be nothing else here, such as dates, quantities or identifiers."""
        return next(iter(self.readings), None) == "point" and not (self.counts_all or self.unit or self.lists)

    def add_plain(self, numbers: PlainNumbers) -> None:
        """Come to the same readings as `add` would. A survey takes rows by the one method or the other, never both."""
        if self.rows and not self.is_plain:
            return
        reading = self.readings["point"]
        reading.good += numbers.filled
        reading.low = min(reading.low, numbers.low)
        reading.high = max(reading.high, numbers.high)
        reading.is_whole = reading.is_whole and numbers.is_whole
        # Numbers without a decimal mark read the same under either.
        comma_fits = "comma" in self.readings and not numbers.proves_point
        self.readings = {"point": reading, "comma": reading} if comma_fits else {"point": reading}
        self.counts_rows = self.counts_rows and reading.low in (0, 1) and self._counts_on(numbers.values)
        self.rows += len(numbers.values)
        self.is_plain = True

    def add(self, chunk: Distinct) -> None:
        if self.is_plain:
            return
        if self.seeks_form:
            self._find_form(chunk)
        if self.lists:
            self._add_lists(chunk, self.lists)
        if self.lists and not self.lists.first_bad:
            self.readings = {}
        else:
            self._add_readings(chunk)
            may_count = self.counts_rows and "point" in self.readings and self.readings["point"].low in (0, 1)
            self.counts_rows = may_count and self._counts_on(chunk.read("point", self.unit)[0][chunk.places])
            if self.seeks_codes and not self.has_leading_zeros and self._pads_with_zeros(chunk):
                self.has_leading_zeros = self.counts_all = True
            self._add_words(chunk)
        self.rows += len(chunk.places)
        if not self.keeps_readers:  # one that fails on much of a column is not how the column is meant
            slack = 20 if self.rows < 200 else 0
            self.readings = {name: fit for name, fit in self.readings.items() if fit.bad <= max(fit.good, slack)}

    def _find_form(self, chunk: Distinct) -> None:
        if number_lists.may_hold(chunk.values):
            self.lists = Lists()
        elif pa.types.is_string(chunk.values.type) and not all(map(is_plain_number, chunk.values[:3].to_pylist())):
            text = chunk.text()[:2_000]
            filled = text.filter(~spellings.means_missing(text))
            if not len(filled):
                return
            self.unit = units.usual_unit(filled)
        self.seeks_form = False

    def _add_lists(self, chunk: Distinct, found: Lists) -> None:
        lists, bad = chunk.lists()
        lengths = number_lists.lengths(lists)
        found.filled += chunk.rows_with(lengths > 0)
        found.items += int(lengths[chunk.places].sum())
        found.longest = max(found.longest, int(lengths.max()))
        found.first_bad = found.first_bad or self._first(chunk, bad)

    def _add_readings(self, chunk: Distinct) -> None:
        results = self._read(chunk)
        for name, (values, bad) in results.items():
            reading, is_lacking = self.readings[name], np.isnan(values)
            reading.good += len(chunk.places)
            good = values
            if is_lacking.any():
                good = values[~is_lacking]
                reading.good -= chunk.rows_with(is_lacking)
                reading.bad += chunk.rows_with(bad)
                reading.first_bad = reading.first_bad or self._first(chunk, bad)
            reading.low = good.min(initial=reading.low)
            reading.high = good.max(initial=reading.high)
            reading.is_whole = reading.is_whole and bool((good == good.round()).all())
            if name in ("dmy", "mdy") and reading.is_monthly:
                moments = good.astype("datetime64[s]")
                reading.is_monthly = bool((moments == moments.astype("datetime64[M]")).all())
            rival = results.get(RIVALS.get(name, ""))
            if rival and rival[0] is not values and not reading.unlike_rival:
                reading.unlike_rival = self._first(chunk, abs(values - rival[0]) > 0)

    def _read(self, chunk: Distinct) -> Results:
        """The chunk under each reader. Those that it rules out are dropped."""
        results: Results = {}
        sure = None  # a reader of numbers that takes the whole chunk
        for name in list(self.readings):
            may_rival = name == "comma" and sure and not any_match(chunk.values, SURELY_A_POINT)
            twin = next((first for first, rival in RIVALS.items() if rival == name and first in results), None)
            if sure and not may_rival:
                del self.readings[name]
            elif twin and not any_match(chunk.values, _TELLS_APART[name]):
                results[name] = results[twin]
            elif self.keeps_readers or self._may_fit(name, chunk):
                results[name] = values, bad = chunk.read(name, self.unit)
                if name in ("point", "comma") and not bad.any() and not np.isnan(values).all():
                    sure = name
            else:
                del self.readings[name]
        return results

    def _may_fit(self, name: str, chunk: Distinct) -> bool:
        """A look at a few values saves reading a million numbers as dates."""
        if self.readings[name].good or len(chunk.values) < 30:
            return True
        if name == "point" and is_plain_number(text_at(chunk.values, 0)):
            return True
        _, bad = chunk.sample.read(name, self.unit)
        return bool(bad.mean() <= 0.7)

    def _counts_on(self, values: Values) -> bool:
        """Whether these rows go on counting up from the column's least value."""
        return np.array_equal(values, self.readings["point"].low + self.rows + np.arange(len(values)))

    def _pads_with_zeros(self, chunk: Distinct) -> bool:
        numbers = self.readings.get("point")
        is_dated = any(name in self.readings and not self.readings[name].bad for name in DIGIT_DATES)
        return bool(numbers and numbers.is_whole) and not is_dated and any_match(chunk.values, r"^0\d+$")

    def _add_words(self, chunk: Distinct) -> None:
        is_readable = any(reading.good and not reading.bad for reading in self.readings.values())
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
            self.words += float(spellings.word_counts(text)[chunk.places].sum())

    def _first(self, chunk: Distinct, among: NDArray[np.bool_]) -> Cell | None:
        if not among.any():
            return None
        row = int(among[chunk.places].argmax())
        return self.rows + row, text_at(chunk.values, int(chunk.places[row]))
