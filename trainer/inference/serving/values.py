"""The values in a request's JSON rows, checked and in the form that encoders take."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.data.encoders.arrays import conformed
from trainer.data.readers.table.cells import as_text
from trainer.data.readers.table.columns import Column
from trainer.data.readers.table.layout import name_key
from trainer.errors import Refused, abridge
from trainer.inference.inputs import is_tensor
from trainer.schema import Field

Cell = float | str | None
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?")
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]+)?")


def with_fields(row: Any, required: Sequence[str], optional: Sequence[str], number: int) -> dict[str, Any]:
    """The row with its fields named as in training. As in a file, letter case and spacing do not count."""
    if not isinstance(row, dict):
        raise Refused(f"Row {number} must be an object with the fields {abridge(required)}.")
    if all(name in row for name in required):
        return row
    names = {name_key(name): name for name in (*required, *optional)}
    row = {names.get(name_key(name), name): value for name, value in row.items()}
    if lacking := [name for name in required if name not in row]:
        raise Refused(f"Row {number} lacks the field(s) {abridge(lacking)}. For a blank, give null.")
    return row


def cell(value: Any, column: Column, number: int) -> Cell:
    """A float where a number is plainly meant, and else the text that a file would hold."""
    if value is None or value == "" or value != value:
        return None
    if isinstance(value, dict) or (isinstance(value, list) and column.kind in ("number", "boolean", "date")):
        raise Refused(f"Row {number}: {column.name} must be a {column.kind}, not {as_text(value)[:60]}.")
    if column.kind == "number" and type(value) in (int, float) and abs(value) < 1e308:
        return float(value)
    if column.kind == "boolean" and value in (0, 1):
        return float(value)
    spelt = as_text(value)
    if column.kind == "number" and column.reader != "comma" and _PLAIN_NUMBER.fullmatch(spelt):
        return float(spelt)
    return _valid_unicode(spelt, f"Row {number}: {column.name}")


def is_open_to_doubt(cell: Cell, column: Column) -> bool:
    """How `1,234` or `01/02/2024` is read depends on the other values of its column."""
    if not isinstance(cell, str):
        return False
    return column.kind == "number" or (column.kind == "date" and not _ISO_DATE.fullmatch(cell))


def column_of(cells: Sequence[Cell], column: Column) -> pa.Array:
    if column.kind in ("number", "boolean") and not any(isinstance(cell, str) for cell in cells):
        return pa.array(cells, pa.float64())
    point = "," if column.reader == "comma" else "."  # so that a JSON number keeps its meaning among texts like `1,5`
    texts = [cell if isinstance(cell, str) else as_text(cell).replace(".", point) for cell in cells]
    return pa.array(texts, pa.string())


def text(row: Any, names: list[str], number: int) -> str:
    """A row that is a string, or has one in a field of one of these names."""
    text = next((row[name] for name in names if name in row), None) if isinstance(row, dict) else row
    if not isinstance(text, str):
        raise Refused(f"Row {number} must be a string, or an object with a string in the field {names[0]}.")
    return _valid_unicode(text, f"Row {number}: {names[0]}")


def _valid_unicode(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise Refused(f"{where} is not valid Unicode.") from None
    return text


def array(value: Any, field: Field, where: str) -> Any:
    """One sample of an input, from nested lists."""
    if not is_tensor(field):
        return value
    try:
        batch = np.array([value])
    except ValueError:
        raise Refused(f"{where} must hold lists of equal lengths.") from None
    (sample,) = conformed(batch, field, where)
    if not (abs(sample) <= np.finfo(np.float32).max).all():
        raise Refused(f"{where} must hold finite numbers only.")
    # An embedding would fail on any other, and on a GPU it would take the server with it.
    if field.vocab_size and field.dtype == "int64" and not 0 <= sample.min() <= sample.max() < field.vocab_size:
        raise Refused(f"{where} must hold whole numbers from 0 to {field.vocab_size - 1}.")
    # In one type for all requests, which may share a batch.
    return np.asarray(sample, "uint8" if field.divisor != 1 else "float64" if field.dtype == "float32" else field.dtype)
