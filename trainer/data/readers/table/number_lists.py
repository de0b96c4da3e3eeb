"""Cells that hold a list of numbers, such as an embedding: typed, or spelt as `[1.5, 2]` or `[1.5 2.]`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data.readers.table import spellings
from trainer.data.readers.table.spellings import Values

_ITEM = r"(?:[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|null|none|-?inf(?:inity)?)"
_LIST = rf"(?i)^[\[{{]\s*(?:{_ITEM}(?:[,;\s]+{_ITEM})*)?[,\s]*[\]}}]$"


def is_typed(column: pa.Array) -> bool:
    """Whether the column's Arrow type is a list of numbers."""
    kind = column.type
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and (pa.types.is_integer(kind.value_type) or pa.types.is_floating(kind.value_type))


def may_hold(column: pa.Array) -> bool:
    """A quick look at the first characters, which spares nearly every column the full reading."""
    if not pa.types.is_string(column.type):
        return is_typed(column)
    filled = next((cell for cell in column[:8].to_pylist() if cell[:1] not in ("", "N", "n")), "")
    return filled.startswith(("[", "{"))


def read(column: pa.Array) -> tuple[pa.Array, NDArray[np.bool_]]:
    """Each cell as a list of floats, empty if it is missing; and which cells are neither that nor a list."""
    if is_typed(column):
        return column, np.zeros(len(column), bool)
    text = spellings.without_nulls(column.cast(pa.string()))
    is_list = pc.match_substring_regex(text, _LIST)
    spaced = pc.replace_substring_regex(pc.if_else(is_list, text, ""), r"(?i)null|none", "nan")
    for separator in ",;":
        spaced = pc.replace_substring(spaced, separator, " ")
    spaced = pc.utf8_trim(spaced, "[]{} \t\r\n")
    lists = pc.utf8_split_whitespace(pc.if_else(pc.equal(spaced, ""), None, spaced)).cast(pa.list_(pa.float64()))
    return lists, ~is_list.to_numpy(zero_copy_only=False) & ~spellings.means_missing(text)


def lengths(lists: pa.Array) -> NDArray[np.int64]:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def as_matrix(lists: pa.Array, width: int) -> Values:
    """A row for each list, with NaN past its end."""
    matrix = np.full((len(lists), width), np.nan)
    matrix[np.arange(width) < lengths(lists)[:, None]] = spellings.finite_floats(lists.flatten())
    return matrix
