"""A table file of any format as a stream of Arrow columns. What the cells mean is decided elsewhere."""

import datetime
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.readers.table import number_lists
from trainer.data.readers.table.layout import Layout
from trainer.data.readers.table.spellings import without_nulls
from trainer.errors import Refused

Chunk = list[pa.Array]  # one array for each column
CELLS_PER_CHUNK, MOST_BYTES_PER_CHUNK = 500_000, 64 << 20


class Cells(ABC):
    path: Path
    layout: Layout
    separator: str | None = None
    guessed_encoding: str | None = None
    is_in_memory = False  # then the caller expects a result for each row, even an empty one
    is_one_chunk = False  # then there is nothing to read ahead

    def chunks(self) -> Iterator[Chunk]:
        """Every row that is not wholly empty. Text is trimmed, and an empty cell is an empty string."""
        for chunk in self._chunks():
            are_text = [pa.types.is_string(column.type) for column in chunk]
            chunk = [_trimmed(column) if is_text else column for column, is_text in zip(chunk, are_text, strict=True)]
            chunk = _without_empty_rows(chunk) if all(are_text) and not self.is_in_memory else chunk
            if len(chunk[0]):
                yield chunk

    @abstractmethod
    def locate(self, row: int) -> str:
        """Where a person finds the row with this number among those that `chunks` gives."""

    @abstractmethod
    def _chunks(self) -> Iterator[Chunk]: ...


class Lines(Cells):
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
        while group := list(islice(rows, max(100, CELLS_PER_CHUNK // width))):
            yield [pa.array(column, pa.string()) for column in zip(*group, strict=True)]


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return "" if value is None else json.dumps(value, default=str, ensure_ascii=False)


def number_date_or_text(column: pa.Array) -> pa.Array:
    """A typed column as the readers take it: numbers, lists of them and timestamps as they are, the rest as text."""
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if is_number or pa.types.is_timestamp(column.type) or number_lists.is_typed(column):
        return column
    return as_texts(column)


def as_texts(column: pa.Array) -> pa.Array:
    """A column of any type as text, with an empty string where a cell is missing."""
    try:
        return without_nulls(column if pa.types.is_string(column.type) else column.cast(pa.string()))
    except pa.ArrowException:
        return pa.array(map(as_text, column.to_pylist()), pa.string())


def _trimmed(text: pa.Array) -> pa.Array:
    """The cells without white space at their ends. Most columns have none at all, which their bytes show quickly."""
    content = np.frombuffer(text.buffers()[2] or b"", np.int8)  # all but ASCII is then negative
    has_no_space = content.min(initial=127) > ord(" ")
    return without_nulls(text if has_no_space else pc.utf8_trim_whitespace(text))


def _without_empty_rows(chunk: Chunk) -> Chunk:
    is_filled = np.zeros(len(chunk[0]), bool)
    for column in chunk:
        is_filled |= pc.binary_length(column).to_numpy() > 0
        if is_filled.all():
            return chunk
    return [column.filter(is_filled) for column in chunk]
