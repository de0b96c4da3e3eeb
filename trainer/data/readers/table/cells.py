"""A table file of any format as a stream of Arrow batches. What the cells mean is decided elsewhere."""

import datetime
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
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

CELLS_PER_BATCH = 500_000


class Cells(ABC):
    path: Path
    layout: Layout
    separator: str | None = None
    guessed_encoding: str | None = None
    typed_fractions: Collection[str] = ()  # the `name_key` of each column in which `as_cell` wrote a decimal mark
    is_in_memory = False  # then the caller expects a result for each row, even an empty one

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Every row that is not wholly empty. Columns go by position, and text is yet to be `trimmed`."""
        for batch in self._batches():
            batch = batch if self.is_in_memory else _without_empty_rows(batch)
            if len(batch):
                yield batch

    @abstractmethod
    def locate(self, row: int) -> str:
        """Where a person finds the row with this number among those that `batches` gives."""

    @abstractmethod
    def _batches(self) -> Iterator[pa.RecordBatch]: ...


class Lines(Cells):
    """A format that is read row by row."""

    def locate(self, row: int) -> str:
        filled = (line for line, cells in self._numbered_rows() if any(cell.strip() for cell in cells))
        return f"{self.path}, line {next(islice(filled, row, None))}"

    @abstractmethod
    def _numbered_rows(self) -> Iterator[tuple[int, list[str]]]: ...

    def _batches(self) -> Iterator[pa.RecordBatch]:
        return self._transposed(self._numbered_rows())

    def _transposed(self, numbered: Iterable[tuple[int, list[str]]]) -> Iterator[pa.RecordBatch]:
        width = len(self.layout.names)

        def padded(line: int, row: list[str]) -> list[str]:
            if any(cell.strip() for cell in row[width:]):
                raise Refused(
                    f"{self.path}, line {line} has {len(row)} cells, but the table has {width} columns. "
                    "Quote a cell that holds the separator, or set data.separator."
                )
            return [*row[:width], *[""] * (width - len(row))]

        rows = (row if len(row) == width else padded(line, row) for line, row in numbered)
        while group := list(islice(rows, max(100, CELLS_PER_BATCH // width))):
            yield as_batch([pa.array(column, pa.string()) for column in zip(*group, strict=True)])


def as_batch(columns: Sequence[pa.Array]) -> pa.RecordBatch:
    """The columns have no names, so that batches from shards that spell them differently can be joined."""
    return pa.RecordBatch.from_arrays(columns, [""] * len(columns))


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return "" if value is None else json.dumps(value, default=str, ensure_ascii=False)


def as_cell(value: Any, decimal: str | None) -> str:
    """A typed value as text, with the decimal mark that `data.decimal` says the table has."""
    return as_text(value).replace(".", ",") if decimal == "comma" and isinstance(value, float) else as_text(value)


def is_fraction(value: Any) -> bool:
    return isinstance(value, float) and not value.is_integer()


def is_number_type(arrow_type: pa.DataType) -> bool:
    return pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type)


def number_date_or_text(column: pa.Array) -> pa.Array:
    """A typed column as the readers take it: numbers, lists of them and timestamps as they are, the rest as text."""
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if is_number_type(column.type) or pa.types.is_timestamp(column.type) or number_lists.is_typed(column):
        return column
    return as_texts(column)


def as_texts(column: pa.Array) -> pa.Array:
    """A column of any type as text, with an empty string where a cell is missing."""
    try:
        return without_nulls(column if pa.types.is_string(column.type) else column.cast(pa.string()))
    except pa.ArrowException:
        return pa.array(map(as_text, column.to_pylist()), pa.string())


def text_at(column: pa.Array, index: int) -> str:
    """One cell as text. Python has no type for some that Arrow has, such as a time in nanoseconds."""
    return as_texts(column.slice(index, 1))[0].as_py()


def trimmed(column: pa.Array) -> pa.Array:
    """Text without white space at its ends, and with an empty string where it is missing. Other types are kept."""
    if not pa.types.is_string(column.type):
        return column
    # Most columns have no space at all, which their bytes show quickly. As int8, all but ASCII is negative.
    has_no_space = np.frombuffer(column.buffers()[2] or b"", np.int8).min(initial=127) > ord(" ")
    return without_nulls(column if has_no_space else pc.utf8_trim_whitespace(column))


def _without_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    """A batch with a typed column keeps all of its rows."""
    is_filled = np.zeros(len(batch), bool)
    for column in map(batch.column, range(batch.num_columns)):
        if not pa.types.is_string(column.type):
            return batch
        is_filled |= pc.binary_length(trimmed(column)).to_numpy() > 0
        if is_filled.all():
            return batch
    return batch.filter(is_filled)
