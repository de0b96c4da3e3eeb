"""A table's columns as arrays: numbers and dates as floats, categories as codes, free text as lists of codes.

Nothing here is fitted, so one cache entry serves every seed and fold.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.cache import Arrays
from trainer.data.readers import files
from trainer.data.readers.table import number_lists, spellings
from trainer.data.readers.table.columns import NUMERIC, Column
from trainer.data.readers.table.distinct import Distinct
from trainer.data.readers.table.layout import Headerless
from trainer.data.readers.table.pieces import Piece
from trainer.data.readers.table.shards import Shards
from trainer.data.readers.table.spellings import Values
from trainer.data.readers.table.survey import MAX_DISTINCT
from trainer.data.source import Request
from trainer.errors import abridge

UNLISTED = -1  # the code of a value past MAX_DISTINCT
_MOST_TOKENS_PER_CELL = 2_000
_RULES = 3  # raised when a file is read in a new way, so that no cached reading of it is used


class Vocabulary:
    """Values in order of first appearance, each under the key that it is matched by."""

    def __init__(self) -> None:
        self.codes: dict[str, int] = {}
        self.spellings: list[str] = []

    def encode(self, keys: pa.Array, spelt: pa.Array) -> NDArray[np.int32]:
        codes, listed = self.codes, keys.to_pylist()
        found = np.fromiter(map(codes.get, listed, repeat(UNLISTED)), np.int32, len(listed))
        new = np.flatnonzero(found == UNLISTED)
        for place, spelling in zip(new.tolist(), spelt.take(new).to_pylist(), strict=True):
            if listed[place] not in codes and len(codes) < MAX_DISTINCT:
                codes[listed[place]] = len(codes)
                self.spellings.append(spelling)
            found[place] = codes.get(listed[place], UNLISTED)
        return found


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
        self._places = _places(_of_kinds(self.columns, NUMERIC)) | _places(_of_kinds(self.columns, ("category",)))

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
        vocabularies = _new_vocabularies(columns)
        dropped = 0
        for piece in _pieces(selection):
            arrays = _convert(piece, selection, vocabularies)
            for name, array in arrays.items():
                is_span = name.startswith("spans ")
                writer.append(name, array + writer.length(f"tokens {name[6:]}") if is_span else array)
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
        vocabularies = _new_vocabularies(selection.columns)
        arrays = _convert(piece, selection, vocabularies)
        spelt = {name: vocabulary.spellings for name, vocabulary in vocabularies.items()}
        yield Store(selection.columns, arrays, spelt, carried=piece.carried)


def _new_vocabularies(columns: Sequence[Column]) -> dict[str, Vocabulary]:
    return {column.name: Vocabulary() for column in _of_kinds(columns, ("category", "text"))}


def _of_kinds(columns: Sequence[Column], kinds: Sequence[str]) -> list[Column]:
    return [column for column in columns if column.kind in kinds]


def _places(columns: Sequence[Column]) -> dict[str, int]:
    starts = accumulate((column.width for column in columns), initial=0)
    return {column.name: start for column, start in zip(columns, starts, strict=False)}


def _pieces(selection: Selection) -> Iterator[Piece]:
    names = [column.name for column in _of_kinds(selection.columns, (*NUMERIC, "category", "text"))]
    numeric = _of_kinds(selection.columns, NUMERIC)
    may_be_plain = {column.name for column in numeric if column.reader == "point" and not column.unit}
    return selection.table.pieces(names, may_be_plain - {column.name for column in _of_kinds(numeric, ["list"])})


def _convert(piece: Piece, selection: Selection, vocabularies: Mapping[str, Vocabulary]) -> Arrays:
    """The arrays of those rows that have every required value."""
    required = set(selection.required)
    numeric, categories, texts = (_of_kinds(selection.columns, kinds) for kinds in (NUMERIC, ["category"], ["text"]))
    numbers: list[Values] = []
    codes: list[NDArray[np.int32]] = []
    kept = np.ones(piece.rows, bool)
    for column in numeric:
        if column.kind == "list":
            chunk = piece.distinct[column.name]
            items = list(number_lists.as_matrix(chunk.lists()[0], column.width)[chunk.places].T)
        else:
            items = [piece.values(column.name, str(column.reader), column.unit)]
        numbers += items
        if column.name in required:
            kept &= ~np.isnan(items[0])
    for column in categories:
        chunk = piece.distinct[column.name]
        text = _category_text(chunk)
        codes.append(vocabularies[column.name].encode(spellings.word_key(text), text)[chunk.places])
        if column.name in required:
            kept &= pc.binary_length(text).to_numpy()[chunk.places] > 0
    arrays: Arrays = {"numbers": _by_rows(numbers, np.float64, kept), "codes": _by_rows(codes, np.int32, kept)}
    for column in texts:
        spans, tokens = _tokenised(piece.distinct[column.name], vocabularies[column.name])
        # In this order, since the spans are moved past the tokens that are stored before these.
        arrays |= {f"spans {column.name}": spans[kept], f"tokens {column.name}": tokens}
    return arrays


def _by_rows(columns: Sequence[NDArray[Any]], dtype: type, kept: NDArray[np.bool_]) -> NDArray[Any]:
    """The kept rows of these columns as one array. Transposing a few at a time keeps within the CPU's cache."""
    rows: NDArray[Any] = np.empty((len(kept), len(columns)), dtype)
    for start in range(0, len(columns), 64):
        rows[:, start : start + 64] = np.array(columns[start : start + 64]).T
    return rows if kept.all() else rows[kept]


def _category_text(chunk: Distinct) -> pa.Array:
    """Codes such as 7 are one category whether a program wrote them as `7` or as `7.0`."""
    return pc.replace_substring_regex(chunk.text(), r"^(-?\d+)[.,]0+$", r"\1")


def _tokenised(chunk: Distinct, vocabulary: Vocabulary) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """Where each row's tokens start and stop, and the codes of the tokens."""
    lists = pc.list_slice(spellings.tokens(chunk.text()), 0, _MOST_TOKENS_PER_CELL)
    lengths, words = lists.value_lengths().to_numpy(), pc.dictionary_encode(lists.flatten())
    ends = np.cumsum(lengths, dtype=np.int64)
    codes = vocabulary.encode(words.dictionary, words.dictionary)[words.indices.to_numpy()]
    return np.stack([ends - lengths, ends], 1)[chunk.places], codes
