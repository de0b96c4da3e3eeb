"""A shortcut for columns of plain numbers, such as `-1.5e3`, which reads many columns in one call.

It takes a column's cells only if a survey would find nothing else in them: no unit, no code such as `007`, and no
`1.234` that might mean a thousand. Any other column is read alone, as `Distinct` values.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainer.data.readers.table import spellings
from trainer.data.readers.table.cells import is_number_type, trimmed
from trainer.data.readers.table.spellings import Missing, Values

_CELLS_AT_ONCE = 50_000  # which stay in the CPU's cache


class PlainNumbers(NamedTuple):
    """Some rows of one column."""

    values: Values  # NaN where a cell is missing
    filled: int
    low: float
    high: float
    is_whole: bool
    proves_point: bool  # a value shows that the column's decimal mark is the point


def begins_plainly(column: pa.Array) -> bool:
    """Whether the first cell is a plain number or missing, so that reading the rest is worth a try."""
    if not pa.types.is_string(column.type):
        return is_number_type(column.type)
    first = (column[0].as_py() or "").strip()
    return spellings.is_plain_number(first) or spellings.is_missing(first)


def read(columns: Mapping[str, pa.Array], missing: Missing, proven: Collection[str] = ()) -> dict[str, PlainNumbers]:
    """Those of the columns that hold plain numbers. Other rows have shown the point to be the mark of the `proven`."""
    groups = defaultdict(list)
    for name, column in columns.items():
        groups[type(column), name in proven].append(name)
    found: dict[str, PlainNumbers] = {}
    for (_, are_proven), names in groups.items():
        at_once = max(1, _CELLS_AT_ONCE // len(columns[names[0]]))
        for start in range(0, len(names), at_once):
            found |= _read_together(
                {name: columns[name] for name in names[start : start + at_once]}, missing, are_proven
            )
    return found


def _read_together(columns: Mapping[str, pa.Array], missing: Missing, are_proven: bool) -> dict[str, PlainNumbers]:
    cells = trimmed(pa.concat_arrays(list(columns.values())))
    try:
        values = _as_numbers(cells, missing).reshape(len(columns), -1)
    except pa.ArrowInvalid:
        found: dict[str, PlainNumbers] = {}
        if len(columns) > 1:
            for name, column in columns.items():
                found |= _read_together({name: column}, missing, are_proven)
        return found

    filled = values.shape[1] - np.isnan(values).sum(axis=1)
    low = np.fmin.reduce(values, axis=1, initial=np.inf)
    high = np.fmax.reduce(values, axis=1, initial=-np.inf)
    is_whole = ~(values > np.floor(values)).any(axis=1)
    are_plain = np.ones(len(columns), bool)
    proves_point = np.full(len(columns), are_proven)
    if pa.types.is_string(cells.type):
        if is_whole.any():
            are_plain &= ~(is_whole & _have_leading_zeros(cells, len(columns)))
        if not are_proven:
            for index in np.flatnonzero(_have_points(cells, len(columns))).tolist():
                own_cells = cells.slice(index * values.shape[1], values.shape[1])
                proves_point[index] = spellings.any_match(own_cells, spellings.SURELY_A_POINT)
                are_plain[index] &= proves_point[index]
    facts = zip(values, *(fact.tolist() for fact in (filled, low, high, is_whole, proves_point)), strict=True)
    return dict(compress(zip(columns, map(PlainNumbers._make, facts), strict=True), are_plain))


def _as_numbers(cells: pa.Array, missing: Missing) -> Values:
    """Raises ArrowInvalid if a cell is neither a plain number nor missing."""
    if pa.types.is_string(cells.type):
        words = [value for value in missing if isinstance(value, str)]
        values = _parsed(spellings.blanked(cells, words))
    else:
        values = spellings.finite_floats(cells)
    return spellings.without_declared(values, missing)


def _parsed(text: pa.Array) -> Values:
    content, offsets = _bytes_of(text)
    is_filled = offsets[1:] > offsets[:-1]
    ends_in_digit = is_filled & _are_digits(content.take(offsets[1:] - 1, mode="clip"))
    if ends_in_digit.all():
        values = spellings.floats(text)
    else:
        words = text.filter(is_filled & ~ends_in_digit).unique()
        if not all(map(spellings.is_missing, words.to_pylist())):
            raise pa.ArrowInvalid
        values = np.full(len(text), np.nan)
        values[ends_in_digit] = spellings.floats(text.filter(ends_in_digit))
    if np.isinf(values).any():  # such as 1e999
        raise pa.ArrowInvalid
    return values


def _have_leading_zeros(text: pa.Array, columns: int) -> NDArray[np.bool_]:
    content, offsets = _bytes_of(text)
    starts = offsets[:-1].astype(np.intp)
    first, second = (content.take(places, mode="clip") for places in (starts, starts + 1))
    is_padded = (np.diff(offsets) > 1) & (first == ord("0")) & _are_digits(second)
    return is_padded.reshape(columns, -1).any(axis=1)


def _have_points(text: pa.Array, columns: int) -> NDArray[np.bool_]:
    content, offsets = _bytes_of(text)
    column_bounds = offsets[:: len(text) // columns]
    return np.diff(np.flatnonzero(content == ord(".")).searchsorted(column_bounds)) > 0


def _bytes_of(text: pa.Array) -> Sequence[NDArray[np.integer]]:
    """The bytes of all cells, and where in them each cell starts, followed by where the last one ends."""
    _, offsets, content = text.buffers()
    bounds = np.frombuffer(offsets, np.int32)[text.offset : text.offset + len(text) + 1]
    return np.frombuffer(content or b" ", np.uint8), bounds


def _are_digits(content: NDArray[np.integer]) -> NDArray[np.bool_]:
    return (content >= ord("0")) & (content <= ord("9"))
