"""What each column of a table is: a number, category, boolean, date, free text or identifier."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trainer.data.readers.table.distinct import Distinct
from trainer.data.readers.table.layout import Format
from trainer.data.readers.table.shards import Shards
from trainer.data.readers.table.spellings import READERS
from trainer.data.readers.table.survey import RIVALS, Reading, Survey
from trainer.errors import Refused

Kind = Literal["number", "category", "boolean", "date", "text", "identifier"]
NUMERIC = ("number", "boolean", "date")

_NAMED_LIKE_ID = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|key)$|^(index|idx|row|no\.?|unnamed.*|__index.*)$)|[a-z](Id|ID)$"
)
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_KEYS = {"point": "data.decimal=point or data.decimal=comma", "dmy": "data.dates=dmy or data.dates=mdy"}


@dataclass
class Column:
    name: str
    kind: str  # a Kind, or why the column is of no use: "empty" or "constant"
    reader: str | None = None  # how its numbers or dates are spelt
    missing: int = 0
    extent: str = ""  # its range, or how many values it has
    is_proven: bool = False  # the file's values showed `reader` to be right, and its rival wrong

    @property
    def habit(self) -> str | None:
        """The reader, if it may settle a doubt in another file."""
        return self.reader if self.is_proven else None


def infer(
    table: Shards,
    names: Sequence[str],
    known: Mapping[str, Column],
    progress: Callable[[int], None] = lambda rows: None,
) -> list[Column]:
    """The columns with these names, judged by every row. Those that are `known` keep their kind."""
    surveys = {name: _survey_for(name, known.get(name), table.options) for name in names}
    rows = 0
    for chunks in table.distinct_chunks(names):
        for survey, chunk in zip(surveys.values(), chunks, strict=True):
            survey.add(chunk)
        progress(rows := rows + len(chunks[0].places))
    if not rows:
        raise Refused(f"{table.shards[0].path} has no rows.")
    _refuse_a_row_of_totals(table, chunks[0], rows)
    fitting = {
        name: [reader for reader, each in survey.readings.items() if not each.bad] for name, survey in surveys.items()
    }
    # What some columns show of the file's habits settles the columns that could be read either way.
    habits = {readers[0] for readers in fitting.values() if len(readers) == 1}
    return [
        _Judge(table, name, survey, known.get(name), habits).column(fitting[name]) for name, survey in surveys.items()
    ]


def _refuse_a_row_of_totals(table: Shards, last_chunk: Distinct, rows: int) -> None:
    cells, places = last_chunk.text().take(last_chunk.places[-2:]).to_pylist(), last_chunk.places
    if [bool(_TOTAL.fullmatch(cell)) for cell in cells] == [False, True] and (places == places[-1]).sum() == 1:
        raise Refused(f"{table.locate(rows - 1)} begins with {cells[1]!r}, so it sums up the others. Remove it.")


def _survey_for(name: str, known: Column | None, options: Format) -> Survey:
    readers = [reader for reader, (kind, _) in READERS.items() if not known or kind == known.kind]
    if known and known.kind == "boolean":
        readers.append("point")  # as 0 and 1
    for chosen, pair in ((options.decimal, ("point", "comma")), (options.dates, ("dmy", "mdy"))):
        readers = [reader for reader in readers if not chosen or reader not in pair or reader == chosen]
    is_named_like_id = bool(_NAMED_LIKE_ID.search(name))
    return Survey(is_named_like_id, tuple(readers) if known else (), {each: Reading() for each in readers})


@dataclass
class _Judge:
    table: Shards
    name: str
    survey: Survey
    known: Column | None
    habits: set[str]

    def column(self, fitting: list[str]) -> Column:
        survey, known = self.survey, self.known
        if fitting and (known or survey.readings[fitting[0]].good):
            return self._readable(self._reader(fitting), RIVALS.get(fitting[0]) in fitting)
        self._refuse_a_stray_cell()
        count, filled = len(survey.distinct - {""}), survey.rows - survey.empty
        share = count / survey.rows_counted
        if known:
            kind = known.kind
        elif len(survey.distinct) == 1 or (fitting and count == 1):
            kind = "empty" if fitting else "constant"
        elif survey.words >= 3 * filled and (share > 0.5 or count > 100):
            kind = "text"
        else:
            kind = "identifier" if survey.rows > 20 and share > (0.3 if survey.counts_all else 0.5) else "category"
        if kind == "empty":
            return Column(self.name, kind, missing=survey.rows)
        more = "+" * (survey.rows_counted < survey.rows)
        return Column(self.name, kind, missing=survey.empty, extent=f"{count:,}{more} values")

    def _readable(self, reader: str, rival_fits: bool) -> Column:
        survey, reading = self.survey, self.survey.readings[reader]
        kind = self.known.kind if self.known else READERS[reader][0]
        if not self.known and reading.low == reading.high and reading.good == survey.rows:
            kind = "constant"
        elif not self.known and kind == "number" and reading.is_whole and survey.rows > 20:
            is_rare = len(survey.distinct) > 0.3 * survey.rows_counted
            if survey.counts_all or (survey.counts_rows and len(self.table.names) > 2):
                kind = "identifier" if is_rare else "category"
        extent = " to ".join(_spelt(each, reader) for each in (reading.low, reading.high)) if reading.good else ""
        is_proven = not rival_fits or reader in self.habits
        return Column(self.name, kind, reader, survey.rows - reading.good, extent, is_proven)

    def _reader(self, fitting: list[str]) -> str:
        first, rival = fitting[0], RIVALS.get(fitting[0], "")
        doubt = self.survey.readings[first].unlike_rival if rival in fitting else None
        if not doubt:
            return first
        if len(shown := self.habits & {first, rival}) == 1:
            return shown.pop()
        if self.known and self.known.reader in (first, rival):
            return str(self.known.reader)
        # 1.234 is a fraction unless the file shows otherwise, and where commas part the cells, none marks a decimal.
        if first == "point" and ("," not in doubt[1] or self.table.shards[0].separator == ","):
            return first
        raise Refused(f"{self._cell(*doubt)} can be read in two ways, and no other value decides. Set {_KEYS[first]}.")

    def _refuse_a_stray_cell(self) -> None:
        """A column of numbers or dates with a few cells that are neither must not quietly become a category."""
        readings = {name: each for name, each in self.survey.readings.items() if each.first_bad}
        for reader, reading in sorted(readings.items(), key=lambda item: item[1].bad)[:1]:
            assert reading.first_bad
            kind = READERS[reader][0]
            mostly = reading.good >= 4 * reading.bad and (len(self.survey.distinct) > 12 or reading.bad <= 2)
            if self.known or (mostly and kind != "boolean"):
                raise Refused(
                    f"{self._cell(*reading.first_bad)} is not a {kind}, as the rest of the column is. Correct it, "
                    "list it in data.missing, or give the column another kind in data.types."
                )

    def _cell(self, row: int, value: str) -> str:
        return f"{self.table.locate(row)}, column {self.name}: {value[:60]!r}"


def _spelt(value: float, reader: str) -> str:
    if READERS[reader][0] != "date":
        return f"{value:.6g}"
    stamp = str(np.datetime64(round(value), "s"))
    return stamp[11:16] if reader == "clock" else stamp[:10]
