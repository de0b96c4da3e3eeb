"""A table's columns as arrays: numbers and dates as floats, categories as codes, free text as lists of codes.

Nothing here is fitted, so one cache entry serves every seed and fold.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.cache import Arrays
from trainer.data.readers import files
from trainer.data.readers.table.columns import NUMERIC, STORED, Column, of_kinds
from trainer.data.readers.table.conversion import convert, new_vocabularies
from trainer.data.readers.table.layout import Headerless
from trainer.data.readers.table.pieces import Piece
from trainer.data.readers.table.shards import Shards
from trainer.data.source import Request
from trainer.errors import abridge

_RULES = 3  # raised when a file is read in a new way, so that no cached reading of it is used


@dataclass
class Selection:
    """What to store of a table."""

    table: Shards
    columns: list[Column]
    required: list[str]  # a row that lacks one of these is left out
    roles: Any = None  # whatever the source notes of the columns' parts, kept with the store


@dataclass
class Store:
    columns: list[Column]  # every column that was looked at
    arrays: Arrays
    vocabularies: dict[str, list[str]]  # for each category or text column, the spelling of each code
    dropped: int = 0  # rows without a target
    notices: Sequence[str] = ()
    roles: Any = None
    carried: dict[str, pa.Array] = field(default_factory=dict)  # of a piece in passing: the table's `carried` cells

    def __post_init__(self) -> None:
        self._places = _places(of_kinds(self.columns, NUMERIC)) | _places(of_kinds(self.columns, ("category",)))

    def __len__(self) -> int:
        return len(self.arrays["numbers"])

    @property
    def headerless(self) -> Headerless | None:
        return Headerless(**self.roles["headerless"]) if self.roles["headerless"] else None

    def place(self, name: str) -> int:
        """Which column of `numbers` or `codes` holds it. The items of a list follow from there."""
        return self._places[name]

    def details(self, uses: Mapping[str, str]) -> list[dict[str, str]]:
        return [
            {
                "column": column.name,
                "kind": column.kind,
                "use": uses.get(column.name, "left out"),
                "missing": f"{column.missing:,}",
                "range": column.extent,
            }
            for column in self.columns
            if column.name not in self.roles.get("watched", ())
        ]

    def values(self, name: str) -> NDArray[Any]:
        return self.arrays["codes" if name in self.vocabularies else "numbers"][:, self.place(name)]

    def tokens(self, name: str, rows: NDArray[np.integer]) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Every token of these rows: which of them it belongs to, and its code."""
        starts, stops = self.arrays[f"spans {name}"][rows].T
        owners = np.repeat(np.arange(len(rows)), stops - starts)
        places = np.arange(len(owners)) + (stops - np.cumsum(stops - starts))[owners]
        return owners, self.arrays[f"tokens {name}"][places]


def cached_store(paths: Sequence[Path], options: Any, request: Request, select: Callable[[], Selection]) -> Store:
    def decode(writer: cache.Writer) -> dict[str, Any]:
        selection = select()
        columns = selection.columns
        vocabularies = new_vocabularies(columns)
        dropped = 0
        for piece in _pieces(selection):
            arrays = convert(piece, selection.columns, selection.required, vocabularies)
            for name, array in arrays.items():
                if name.startswith("spans "):  # which count from the piece's first token
                    array = array + writer.length(f"tokens {name.removeprefix('spans ')}")
                writer.append(name, array)
            dropped += piece.rows - len(arrays["numbers"])
            request.progress("Converting rows", writer.length("numbers"), None)
        spelt = {name: vocabulary.spellings for name, vocabulary in vocabularies.items()}
        return {
            "columns": list(map(vars, columns)),
            "vocabularies": spelt,
            "dropped": dropped,
            "notices": selection.table.notices(),
            "roles": selection.roles,
        }

    entry = cache.cached(abridge(paths, 2), [paths, options, _RULES], files.digest(paths), decode)
    columns = [Column(**column) for column in entry.notes["columns"]]
    store = Store(**entry.notes | {"columns": columns, "arrays": entry.arrays})
    for text in store.notices:
        request.notice(text)
    return store


def stores_in_passing(selection: Selection) -> Iterator[Store]:
    """The table a piece at a time, for one pass that leaves nothing in the cache."""
    for piece in _pieces(selection):
        vocabularies = new_vocabularies(selection.columns)
        arrays = convert(piece, selection.columns, selection.required, vocabularies)
        spelt = {name: vocabulary.spellings for name, vocabulary in vocabularies.items()}
        yield Store(selection.columns, arrays, spelt, carried=piece.carried)


def _places(columns: Sequence[Column]) -> dict[str, int]:
    starts = accumulate((column.width for column in columns), initial=0)
    return {column.name: start for column, start in zip(columns, starts, strict=False)}


def _pieces(selection: Selection) -> Iterator[Piece]:
    columns = of_kinds(selection.columns, STORED)
    numbers = of_kinds(columns, ("number", "boolean"))
    may_be_plain = {column.name for column in numbers if column.reader == "point" and not column.unit}
    return selection.table.pieces([column.name for column in columns], may_be_plain)
