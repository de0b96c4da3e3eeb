"""Where the table lies within a file: its separator, any title above it, and whether it has a header."""

import csv
import re
import statistics
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trainer.errors import Refused

SAMPLE_ROWS = 300
MAX_COLUMNS = 20_000
_SEARCHED_CELLS = 10_000  # for a header, below the first row that looks like part of the table
_SEPARATORS = ("\t", ";", ",", "|")  # the likelier first, where two fit alike
_VALUE = re.compile(r"[-+(−$€£¥\s]*[.,]?\d[-\d\s.,:/'’eET+Z%)$€£¥]*")  # noqa: RUF001  (a number or a date, roughly)
_MISSING = re.compile(r"|n/?a|nan|null|none|[?*.-]+", re.IGNORECASE)

csv.field_size_limit(1 << 26)


@dataclass
class Format:
    """The keys that settle a doubt about a file."""

    header: bool | None = None  # Whether the first row names the columns.
    names: list[str] | None = None  # Names for the columns of a file that has none.
    separator: str | None = None  # A character, `tab` or `space`.
    encoding: str | None = None  # For any but UTF-8, UTF-16 and Windows-1252, as in `cp1250`.
    sheet: str | None = None  # Of a workbook that has several tables.
    decimal: Literal["point", "comma"] | None = None  # Asked for when no value in the file decides.
    dates: Literal["dmy", "mdy"] | None = None  # The same, for the order of day and month.
    missing: list[float | str] | None = None  # More values that mean missing, as in `[-200]`.


@dataclass(frozen=True)
class Layout:
    names: list[str]
    skipped: int  # rows above the data, the header among them
    has_header: bool
    titles: int  # those of the skipped rows that are neither the header nor empty

    @classmethod
    def named(cls, path: Path, names: Sequence[str]) -> "Layout":
        """Of a format that keeps the names apart from the rows."""
        _check_width(path, len(names))
        return cls(unique_names(names), 0, True, 0)


@dataclass(frozen=True)
class Headerless:
    """How the columns stood in a training file that did not name them. Other files are matched to it by position."""

    names: list[str]
    inputs: list[str]  # the names without the targets
    separator: str | None


def name_key(name: object) -> str:
    """Columns match by name whatever their letter case and spacing."""
    return " ".join(unicodedata.normalize("NFC", str(name)).casefold().split())


def find_separator(lines: Sequence[str]) -> str:
    """Of those that split most rows, the one that gives the table's width soonest, and so splits the header too."""
    standings: dict[str, int] = {}
    for separator in [mark for mark in (*_SEPARATORS, " ") if any(mark in line for line in lines)]:
        rows = [row for row in csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t") if any(row)]
        later = [len(row) for row in rows[len(rows) // 2 :]]
        width = statistics.mode(later or [1])
        fits = width > 1 and sum(length > 1 for length in later) >= 0.8 * len(later)
        if fits and separator == " ":  # words in one column of text are not columns
            fits = not standings and len(set(later)) == 1 and all(any(map(_VALUE.fullmatch, row)) for row in rows[1:])
        if fits:
            standings[separator] = next(index for index, row in enumerate(rows) if len(row) >= width)
    return min(standings, key=standings.__getitem__, default=",")


def find_layout(
    path: Path, rows: list[list[str]], header: bool | None, names: Sequence[str] | None, sought: Collection[str]
) -> Layout:
    """`rows` are the file's first. `sought` are names that a header would hold, which is the surest sign of one."""
    rows = [[cell.strip() for cell in row] for row in rows]
    if not any(map(any, rows)):
        raise Refused(f"{path} is empty.")
    keys = {name_key(name) for name in (*sought, *(names or ()))} - {""}
    start = _first_table_row(rows)
    searched = rows[: max(start + 3, min(40, _SEARCHED_CELLS // max(map(len, rows))))]
    matches = [len(keys & {name_key(cell.lstrip("# ")) for cell in row}) for row in searched]
    # A title may mention the target too, so the row must be part of the table or hold several of the names.
    best = [index for index, count in enumerate(matches) if count == max(matches) > 0]
    named = [index for index in best if index >= start or matches[index] > 1]
    if named and header is not False:
        start, header = named[0], True
    elif header is None:
        header = _is_header(path, rows[start], [row for row in rows[start + 1 :] if any(row)])
    width = len(rows[start]) if header else max(len(row) for row in rows[start:])
    _check_width(path, width)
    if names and len(names) != max(_filled_width(row) for row in rows[start:]) and len(names) != width:
        raise Refused(f"data.names has {len(names)} names, but {path} has {width} columns.")
    cells = list(names or ([rows[start][0].removeprefix("# "), *rows[start][1:]] if header else [""] * width))
    return Layout(unique_names(cells), start + header, header, sum(map(any, rows[:start])))


def unique_names(cells: Sequence[str]) -> list[str]:
    names: dict[str, str] = {}
    for position, cell in enumerate(cells):
        name = " ".join(cell.split()) or f"column{position}"
        name = f"{name}_{position}" if name_key(name) in names else name
        names[name_key(name)] = name
    return list(names.values())


def _check_width(path: Path, width: int) -> None:
    if not 0 < width <= MAX_COLUMNS:
        raise Refused(f"{path} has {width:,} columns; it needs some, and the limit is {MAX_COLUMNS:,}.")


def _filled_width(row: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(row) if cell), default=0)


def _first_table_row(rows: list[list[str]]) -> int:
    filled = [row for row in rows if any(row)]
    later = filled[len(filled) // 2 :]
    width, cells = statistics.mode(map(len, later)), statistics.median(sum(map(bool, row)) for row in later)

    def is_title(row: list[str]) -> bool:
        count = sum(map(bool, row))
        words = bool(row[0]) and not _VALUE.fullmatch(row[0])
        return words and (len(row) < width or (count < cells and _filled_width(row) <= max(1, cells / 2)))

    return next((index for index, row in enumerate(rows) if any(row) and not is_title(row)), rows.index(filled[0]))


def _is_header(path: Path, first: list[str], rest: list[list[str]]) -> bool:
    if first == [str(position) for position in range(len(first))] and len(first) > 2:  # as pandas names columns
        return True
    columns = [[row[index] for row in rest if index < len(row)] for index in range(len(first))]
    filled = ([cell for cell in column if not _MISSING.fullmatch(cell)] for column in columns)
    pairs = [(cell, below) for cell, below in zip(first, filled, strict=True) if below and not _MISSING.fullmatch(cell)]
    above_values = [cell for cell, below in pairs if sum(map(bool, map(_VALUE.fullmatch, below))) > 0.8 * len(below)]
    if above_values or not rest:
        return not all(map(_VALUE.fullmatch, above_values or first))
    # In a table of words, a header is the row whose cells do not come again.
    if any(cell in column for cell, column in pairs):
        return False
    if any(len(set(column)) <= len(column) / 4 for _, column in pairs):
        return True
    raise Refused(f"{path}: is the first row, {first[:4]}, a header? Set data.header=true or data.header=false.")
