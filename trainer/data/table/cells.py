"""A table file of any format as a stream of Arrow columns. What the cells mean is decided elsewhere."""

import csv
import datetime
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainer.data import decoding
from trainer.data.files import TABLE_SUFFIXES, suffix_of
from trainer.data.table import layout as layouts
from trainer.data.table.layout import SAMPLE_ROWS, Format, Layout, find_layout, name_key
from trainer.errors import Refused, suggest

Chunk = list[pa.Array]  # one array for each column
_CELLS_PER_CHUNK = 500_000


def open_cells(path: Path, options: Format, sought: Collection[str]) -> "Cells":
    suffix = suffix_of(path)
    if suffix in (".parquet", ".pq"):
        return _Parquet(path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _JsonLines(path, options)
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        return _Sheet(path, options, sought)
    return _Delimited(path, options, sought)


class Cells(ABC):
    path: Path
    layout: Layout
    separator: str | None = None

    def chunks(self) -> Iterator[Chunk]:
        """Every row that is not wholly empty. Text is trimmed, and an empty cell is an empty string."""
        for chunk in self._chunks():
            chunk = [
                pc.utf8_trim_whitespace(each).fill_null("") if pa.types.is_string(each.type) else each for each in chunk
            ]
            if all(pa.types.is_string(each.type) for each in chunk):
                empty = pc.equal(chunk[0], "")
                for column in chunk[1:]:
                    if not empty.true_count:
                        break
                    empty = pc.and_(empty, pc.equal(column, ""))
                chunk = [each.filter(pc.invert(empty)) for each in chunk] if empty.true_count else chunk
            if len(chunk[0]):
                yield chunk

    @abstractmethod
    def locate(self, row: int) -> str:
        """Where a person finds the row with this number among those that `chunks` gives."""

    @abstractmethod
    def _chunks(self) -> Iterator[Chunk]: ...


class _Lines(Cells):
    """A format that is read row by row."""

    def locate(self, row: int) -> str:
        filled = (line for line, cells in self._numbered_rows() if any(cell.strip() for cell in cells))
        return f"{self.path}, line {next(islice(filled, row, None))}"

    @abstractmethod
    def _numbered_rows(self) -> Iterator[tuple[int, list[str]]]: ...

    def _chunks(self) -> Iterator[Chunk]:
        return self._transposed(self._numbered_rows())

    def _transposed(self, numbered: Iterable[tuple[int, list[str]]]) -> Iterator[Chunk]:
        width = len(self.layout.names)

        def padded(line: int, row: list[str]) -> list[str]:
            if any(cell.strip() for cell in row[width:]):
                raise Refused(
                    f"{self.path}, line {line} has {len(row)} cells, but the table has {width} columns. "
                    "Quote a cell that holds the separator, or set data.separator."
                )
            return [*row[:width], *[""] * (width - len(row))]

        rows = (row if len(row) == width else padded(line, row) for line, row in numbered)
        while group := list(islice(rows, max(100, _CELLS_PER_CHUNK // width))):
            yield [pa.array(column, pa.string()) for column in zip(*group, strict=True)]


class _Delimited(_Lines):
    separator: str

    def __init__(self, path: Path, options: Format, sought: Collection[str]) -> None:
        self.path, self.encoding = path, options.encoding or decoding.encoding_of(path)
        with decoding.open_text(path, self.encoding, newline="") as file:
            lines = list(islice(file, SAMPLE_ROWS))
        if any("\0" in line for line in lines):
            raise Refused(f"{path} is not a text file. Tables are read from {', '.join(TABLE_SUFFIXES)}.")
        spelt = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
        # Under a header that is just the one column sought, a comma is part of the text.
        is_one_column = len(sought) == 1 and [name_key(line.strip('" \r\n')) for line in lines[:1]] == [
            *map(name_key, sought)
        ]
        found = "\x1f" if is_one_column else layouts.find_separator(lines)
        self.separator = spelt.get(options.separator or "") or options.separator or found
        if len(self.separator) != 1:
            raise Refused(f"data.separator: expected one character, or tab or space, got {self.separator!r}.")
        self.has_padded_quotes = self.separator == " " or any(f'{self.separator} "' in line for line in lines)
        self.quoting: Any = csv.QUOTE_MINIMAL
        if self.separator == "\t" and not self._quotes_pair_up():
            self.quoting = csv.QUOTE_NONE  # most programs that write tabs treat a quote as any other character
        first_rows = list(islice(self._all_rows(), SAMPLE_ROWS))
        self.layout = find_layout(path, [row for _, row in first_rows], options.header, options.names, sought)
        self.skipped_lines = (
            first_rows[self.layout.skipped][0] - 1 if self.layout.skipped < len(first_rows) else len(lines)
        )

    def _chunks(self) -> Iterator[Chunk]:
        """Arrow is ten times faster, but takes only rows of one width. Python's reader goes on where it gives up."""
        done = 0
        try:
            for batch in () if self.has_padded_quotes else self._arrow_batches():
                done += len(batch)
                yield batch.columns
            if not self.has_padded_quotes:
                return
        except pa.ArrowInvalid:
            pass
        yield from self._transposed(islice((each for each in self._numbered_rows() if each[1]), done, None))

    def _arrow_batches(self) -> Iterator[pa.RecordBatch]:
        names = [str(index) for index in range(len(self.layout.names))]
        reading = pa.csv.ReadOptions(
            column_names=names,
            skip_rows=self.skipped_lines,
            encoding="utf8" if decoding.is_utf8(self.encoding) else self.encoding,
            block_size=min(max(2 << 20, len(names) << 15), 32 << 20),
        )
        quote = '"' if self.quoting == csv.QUOTE_MINIMAL else False
        parsing = pa.csv.ParseOptions(delimiter=self.separator, quote_char=quote, newlines_in_values=True)
        as_text = pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        with (
            decoding.reading(self.path, self.encoding),
            pa.csv.open_csv(pa.input_stream(self.path), reading, parsing, as_text) as batches,
        ):
            for batch in batches:
                # Arrow lets a quote that is never closed swallow the rows after it, so those go to the strict reader.
                if pc.any(pc.match_substring(batch.columns[-1], "\n")).as_py():
                    raise pa.ArrowInvalid
                yield batch

    def _numbered_rows(self) -> Iterator[tuple[int, list[str]]]:
        return islice(self._all_rows(), self.layout.skipped, None)

    def _all_rows(self) -> Iterator[tuple[int, list[str]]]:
        """A cell that spans lines must be quoted properly; within one line, a stray quote can lose no row."""
        with decoding.open_text(self.path, self.encoding, newline="") as file:
            taken: list[str] = []
            dialect: dict[str, Any] = {
                "delimiter": self.separator,
                "quoting": self.quoting,
                "skipinitialspace": self.has_padded_quotes,
            }
            reader, line = csv.reader((taken.append(each) or each for each in file), **dialect), 1  # type: ignore[func-returns-value]
            try:
                for row in reader:
                    if len(taken) > 1 or taken[0].count('"') % 2:
                        self._check_quotes(taken, row, dialect)
                    yield line, row
                    line += len(taken)
                    taken.clear()
            except csv.Error:
                raise Refused(f"{self.path}, line {line}: a quote opens here and is not closed properly.") from None

    @staticmethod
    def _check_quotes(lines: list[str], row: list[str], dialect: dict[str, Any]) -> None:
        if any("\n" in cell or "\r" in cell for cell in row):
            list(csv.reader(lines, strict=True, **dialect))

    def _quotes_pair_up(self) -> bool:
        with decoding.open_text(self.path, self.encoding, newline="") as file:
            try:
                return all(True for _ in csv.reader(file, delimiter=self.separator, strict=True))
            except csv.Error:
                return False


class _Sheet(_Lines):
    def __init__(self, path: Path, options: Format, sought: Collection[str]) -> None:
        import python_calamine

        self.path = path
        try:
            book = python_calamine.load_workbook(path)
            if options.sheet and options.sheet not in book.sheet_names:
                raise Refused(
                    f"data.sheet: {path} has no sheet {options.sheet!r}. {suggest(options.sheet, book.sheet_names)}"
                )
            sheets = {
                name: book.get_sheet_by_name(name) for name in ([options.sheet] if options.sheet else book.sheet_names)
            }
        except (python_calamine.CalamineError, OSError) as error:
            raise Refused(f"Cannot read {path}: {error}.") from None
        tables = [name for name, sheet in sheets.items() if sheet.height > 1 and sheet.width > 1] or list(sheets)[:1]
        if len(tables) > 1:
            raise Refused(f"{path} has several sheets: {', '.join(tables)}. Choose one with data.sheet.")
        self.rows = [list(map(as_text, row)) for row in sheets[tables[0]].to_python()]
        self.first_line = 1 + (sheets[tables[0]].start or (0,))[0]
        self.layout = find_layout(path, self.rows[:SAMPLE_ROWS], options.header, options.names, sought)

    def _numbered_rows(self) -> Iterator[tuple[int, list[str]]]:
        return islice(enumerate(self.rows, self.first_line), self.layout.skipped, None)


class _JsonLines(_Lines):
    def __init__(self, path: Path, options: Format) -> None:
        self.path, self.encoding = path, options.encoding or decoding.encoding_of(path)
        self.keys = list(dict.fromkeys(key for _, record in self._records() for key in record))
        if not 0 < len(self.keys) <= layouts.MAX_COLUMNS:
            raise Refused(
                f"{path} has {len(self.keys):,} columns; it needs some, and the limit is {layouts.MAX_COLUMNS:,}."
            )
        self.layout = Layout(layouts.unique_names(self.keys), 0, True, 0)

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with decoding.open_text(self.path, self.encoding) as file:
            for line, text in enumerate(file, start=1):
                try:
                    record = json.loads(text) if text.strip() else {}
                except (ValueError, RecursionError):
                    record = None
                if not isinstance(record, dict):
                    raise Refused(f"{self.path}, line {line} is not one JSON object: {text.strip()[:60]!r}.")
                yield line, record

    def _numbered_rows(self) -> Iterator[tuple[int, list[str]]]:
        return ((line, [as_text(record.get(key)) for key in self.keys]) for line, record in self._records())


class _Parquet(Cells):
    def __init__(self, path: Path) -> None:
        from pyarrow.parquet import ParquetFile

        self.path = path
        try:
            self.file = ParquetFile(path)
        except (pa.ArrowException, OSError) as error:
            raise Refused(f"Cannot read {path}: {error}") from None
        self.layout = Layout(layouts.unique_names(self.file.schema_arrow.names), 0, True, 0)

    def locate(self, row: int) -> str:
        return f"{self.path}, row {row + 1}"

    def _chunks(self) -> Iterator[Chunk]:
        try:
            for batch in self.file.iter_batches(max(1_000, _CELLS_PER_CHUNK // len(self.layout.names))):
                yield [_number_date_or_text(column) for column in batch.columns]
        except (pa.ArrowException, OSError) as error:
            raise Refused(f"Cannot read {self.path}: {error}") from None


def _number_date_or_text(column: pa.Array) -> pa.Array:
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_timestamp(column.type):
        return column
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        return pa.array(map(as_text, column.to_pylist()), pa.string())


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return "" if value is None else json.dumps(value, default=str, ensure_ascii=False)
