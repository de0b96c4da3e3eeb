"""What each column of a table is: a number, category, boolean, date, list of numbers, free text or identifier."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from trainer.data.readers.table.layout import MAX_COLUMNS, Format
from trainer.data.readers.table.shards import Shards
from trainer.data.readers.table.spellings import DIGIT_DATES, READERS
from trainer.data.readers.table.survey import RIVALS, Lists, Reading, Survey
from trainer.errors import Refused

Kind = Literal["number", "category", "boolean", "date", "list", "text", "identifier"]
NUMERIC = ("number", "boolean", "date", "list")
STORED = (*NUMERIC, "category", "text")  # the kinds that a model can learn from

# These are matched against `_words_of` a column's name.
_NAMED_LIKE_ID = re.compile(r"(^| )(id|uuid|guid|key)$|^(customer|client|user|patient|subject)( no| number)?$")
_NAMED_LIKE_ROW = re.compile(r"^(index|idx|row|no|unnamed.*|index level.*)$")
_NAMED_LIKE_DATE = re.compile(
    r"date|time|stamp|epoch|yyyy|birth|\b(day|month|period|dt|ts|ds|dob|at|on|created|updated|modified|start|end)\b"
)
_NAMED_LIKE_STEP = re.compile(r"\b(t|time|step|second|minute|hour|day|week|month|quarter|year|period|age|rank)s?$")
_KEYS = {"point": "data.decimal=point or data.decimal=comma", "dmy": "data.dates=dmy or data.dates=mdy"}
_NUMBER_READERS = ("point", "comma", "either")
_YEAR = 365 * 86_400
_UNIQUE = 0.9  # the share of distinct values past which a column only tells its rows apart
_FEWEST_ROWS = 20  # to judge that by


@dataclass
class Column:
    name: str
    kind: str  # a Kind, or why the column is of no use: "empty" or "constant"
    reader: str | None = None  # how its numbers or dates are spelt
    missing: int = 0
    extent: str = ""  # its range, or how many values it has
    is_proven: bool = False  # the file's values showed `reader` to be right, and its rival wrong
    unit: str | None = None  # that its numbers are converted to
    width: int = 1  # numbers in each cell: the length of the longest list
    is_label: bool = False  # it reads as numbers, but is written like names: with leading zeros, or as `36 months`

    @property
    def holds_numbers(self) -> bool:
        """Whether its cells read as numbers, even if it is taken for an identifier or a category."""
        return self.reader in _NUMBER_READERS

    @property
    def habit(self) -> str | None:
        """The reader, if it may settle a doubt in another file."""
        return self.reader if self.is_proven else None


def infer(
    table: Shards,
    names: Sequence[str],
    known: Mapping[str, Column],
    progress: Callable[[int], None] = lambda rows: None,
    features: Collection[str] = (),
    targets: Collection[str] = (),
) -> list[Column]:
    """The columns with these names, judged by every row. Those that are `known` keep their kind.

    Units and codes are looked for in `features` and `targets`, and dates in whole numbers in `features` alone.
    """
    roles = dict.fromkeys(features, "feature") | dict.fromkeys(targets, "target")

    def new_surveys(names: Iterable[str]) -> dict[str, Survey]:
        return {name: _survey_for(name, known.get(name), roles.get(name), table.options) for name in names}

    surveys = new_surveys(names)
    may_be_plain = {name for name, survey in surveys.items() if survey.takes_plain_numbers}
    rows = _fill(surveys, table, may_be_plain, progress)
    # These held plain numbers in some pieces only, so they are read again as text.
    if unfinished := new_surveys(name for name, survey in surveys.items() if survey.rows < rows):
        _fill(unfinished, table, (), progress)
        surveys |= unfinished
    fitting = {
        name: [reader for reader, reading in survey.readings.items() if not reading.bad]
        for name, survey in surveys.items()
    }
    # What some columns show of the file's habits settles the columns that could be read either way.
    habits = {readers[0] for readers in fitting.values() if len(readers) == 1}
    return [
        _Judge(table, name, survey, known.get(name), habits).column(fitting[name]) for name, survey in surveys.items()
    ]


def of_kinds(columns: Sequence[Column], kinds: Collection[str]) -> list[Column]:
    return [column for column in columns if column.kind in kinds]


def is_named_like_id(name: str) -> bool:
    return bool(_NAMED_LIKE_ID.search(_words_of(name)))


def _words_of(name: str) -> str:
    """`orderDate` and `ORDER_DATE` are `order date`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name)
    return spaced.lower().strip()


def _fill(
    surveys: Mapping[str, Survey], table: Shards, may_be_plain: Collection[str], progress: Callable[[int], None]
) -> int:
    """Give the surveys the table's rows. Returns how many there are."""
    rows = 0
    for piece in table.pieces(list(surveys), may_be_plain):
        for name, numbers in piece.plain.items():
            surveys[name].add_plain(numbers)
        for name, chunk in piece.distinct.items():
            surveys[name].add(chunk)
        rows += piece.rows
        progress(rows)
    if not rows:
        raise Refused(f"{table.shards[0].path} has no rows.")
    return rows


def _survey_for(name: str, known: Column | None, role: str | None, options: Format) -> Survey:
    words = _words_of(name)
    readers = [reader for reader, (kind, _) in READERS.items() if not known or kind == known.kind]
    if known and known.kind == "boolean":
        readers.append("point")  # as 0 and 1
    if not known and not (role == "feature" and _NAMED_LIKE_DATE.search(words)):
        readers = [reader for reader in readers if reader not in DIGIT_DATES]
    if not known and not re.search(r"date\b", words):  # five digits say too little for a name such as `time`
        readers = [reader for reader in readers if reader != "serial"]
    for chosen, choices in ((options.decimal, _NUMBER_READERS), (options.dates, ("dmy", "mdy"))):
        readers = [reader for reader in readers if not chosen or reader not in choices or reader == chosen]
    survey = Survey({reader: Reading() for reader in readers}, keeps_readers=bool(known))
    survey.counts_all = bool(_NAMED_LIKE_ID.search(words) or _NAMED_LIKE_ROW.search(words))
    if known:
        survey.unit = known.unit
        survey.lists = Lists() if known.kind == "list" else None
    survey.seeks_codes = bool(role) and not known
    survey.seeks_form = bool(role) and (not known or (known.kind == "number" and not known.unit))
    return survey


@dataclass
class _Judge:
    """Decides a column's kind and reader from its survey."""

    table: Shards
    name: str
    survey: Survey
    known: Column | None
    habits: set[str]

    def column(self, fitting: list[str]) -> Column:
        survey, known = self.survey, self.known
        if survey.lists and (column := self._lists(survey.lists)):
            return column
        if fitting and (known or survey.readings[fitting[0]].good):
            return self._readable(self._reader(fitting), RIVALS.get(fitting[0]) in fitting)
        self._refuse_a_stray_cell()
        count = len(survey.distinct - {""})
        if not known and (len(survey.distinct) == 1 or (fitting and count == 1)):
            kind = "empty" if fitting else "constant"
        else:
            kind = known.kind if known else self._kind_of_words(count)
        if kind == "empty":
            return Column(self.name, kind, missing=survey.rows)
        more = "+" if survey.rows_counted < survey.rows else ""
        return Column(self.name, kind, missing=survey.empty, extent=f"{count:,}{more} values")

    def _kind_of_words(self, count: int) -> str:
        survey, words = self.survey, _words_of(self.name)
        share, words_per_cell = count / survey.rows_counted, survey.words / max(1, survey.rows - survey.empty)
        if words_per_cell >= 3 and (share > 0.5 or count > 100):
            return "text"
        if share <= _UNIQUE or survey.rows <= _FEWEST_ROWS:
            return "category"
        # The words of `red shirt` recur in other rows, though the whole does not.
        return "text" if words_per_cell > 1.5 and not survey.counts_all and "name" not in words else "identifier"

    def _lists(self, lists: Lists) -> Column | None:
        """None if the column only began like lists."""
        rows = self.survey.rows
        if lists.first_bad and (self.known or lists.filled > 0.8 * rows):
            raise self._stray(lists.first_bad, "list of numbers")
        if lists.first_bad:
            return None
        padding = lists.longest * rows - lists.items
        if lists.longest > MAX_COLUMNS or padding > max(20 * lists.items, 100_000_000):
            raise Refused(
                f"The longest list in the column {self.name} has {lists.longest:,} numbers, too many to pad every row "
                "to. Shorten it, or leave the column out with data.ignore."
            )
        width = max(lists.longest, self.known.width if self.known else 0, 1)
        kind = "list" if lists.filled or self.known else "empty"
        return Column(self.name, kind, None, rows - lists.filled, f"{lists.longest:,} numbers", width=width)

    def _readable(self, reader: str, rival_fits: bool) -> Column:
        survey, reading = self.survey, self.survey.readings[reader]
        kind = self.known.kind if self.known else READERS[reader][0]
        unit = survey.unit if kind == "number" else None
        extent = " to ".join(_spelt(end, reader) for end in (reading.low, reading.high)) if reading.good else ""
        is_proven = not rival_fits or reader in self.habits or self._shows_months(reader)
        column = Column(
            self.name, kind, reader, survey.rows - reading.good, f"{extent} {unit or ''}".strip(), is_proven, unit
        )
        if self.known:
            return column
        if reading.low == reading.high and reading.good == survey.rows:
            return replace(column, kind="constant")
        if kind == "number" and reading.is_whole and not unit:
            kind = self._kind_of_whole_numbers()
        is_label = (survey.has_leading_zeros and kind == "category") or bool(unit and len(survey.distinct) <= 20)
        return replace(column, kind=kind, is_label=is_label)

    def _kind_of_whole_numbers(self) -> str:
        survey, words = self.survey, _words_of(self.name)
        is_unique = len(survey.distinct) > _UNIQUE * survey.rows_counted
        if survey.rows > _FEWEST_ROWS:
            is_counter = survey.counts_rows and len(self.table.names) > 2 and not _NAMED_LIKE_STEP.search(words)
            is_named = _NAMED_LIKE_ID.search(words) or _NAMED_LIKE_ROW.search(words)
            if is_counter or (is_named and is_unique):
                return "identifier"
            if _NAMED_LIKE_ID.search(words):
                return "category"
        # Codes that never repeat teach nothing as categories, and may be amounts in a file of fixed widths.
        return "category" if survey.has_leading_zeros and not is_unique else "number"

    def _reader(self, fitting: list[str]) -> str:
        first, rival = fitting[0], RIVALS.get(fitting[0], "")
        if first in DIGIT_DATES and self.known and self.known.reader in DIGIT_DATES and self.known.reader in fitting:
            return self.known.reader
        doubt = self.survey.readings[first].unlike_rival if rival in fitting else None
        if not doubt:
            return first
        if first == "point" and self.table.has_typed_fractions(self.name):
            return first
        if len(shown := self.habits & {first, rival}) == 1:
            return shown.pop()
        if self.known and self.known.reader in (first, rival):
            return str(self.known.reader)
        # 1.234 is a fraction unless the file shows otherwise, and where commas part the cells, none marks a decimal.
        if first == "point" and ("," not in doubt[1] or self.table.shards[0].separator == ","):
            return first
        if monthly := next(filter(self._shows_months, (first, rival)), None):
            return monthly
        raise Refused(f"{self._cell(*doubt)} can be read in two ways, and no other value decides. Set {_KEYS[first]}.")

    def _shows_months(self, reader: str) -> bool:
        """Whether this order of day and month gives the first of each month for over a year, and the other does not."""
        if reader not in ("dmy", "mdy") or not self.survey.readings.get("dmy", Reading()).unlike_rival:
            return False
        reading = self.survey.readings[reader]
        return reading.is_monthly and reading.high - reading.low >= _YEAR and len(self.survey.distinct) >= 8

    def _refuse_a_stray_cell(self) -> None:
        """A column of numbers or dates with a few cells that are neither must not quietly become a category."""
        failed = {name: reading for name, reading in self.survey.readings.items() if reading.first_bad}
        if not failed:
            return
        reader, reading = min(failed.items(), key=lambda item: item[1].bad)
        kind = READERS[reader][0]
        mostly = reading.good >= 4 * reading.bad and (len(self.survey.distinct) > 12 or reading.bad <= 2)
        if reading.first_bad and (self.known or (mostly and kind != "boolean")):
            in_unit = f" in {self.survey.unit}" if self.survey.unit and kind == "number" else ""
            raise self._stray(reading.first_bad, kind + in_unit)

    def _stray(self, cell: tuple[int, str], kind: str) -> Refused:
        return Refused(
            f"{self._cell(*cell)} is not a {kind}, as the rest of the column is. Correct it, list it in data.missing, "
            "or give the column another kind in data.types."
        )

    def _cell(self, row: int, value: str) -> str:
        return f"{self.table.locate(row)}, column {self.name}: {value[:60]!r}"


def _spelt(value: float, reader: str) -> str:
    if READERS[reader][0] != "date":
        return f"{value:.6g}"
    stamp = str(np.datetime64(round(value), "s"))
    return stamp[11:16] if reader == "clock" else stamp[:10]
