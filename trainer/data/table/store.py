"""A table's columns as arrays: numbers and dates as floats, categories as codes, free text as lists of codes.

Nothing here is fitted, so one cache entry serves every seed and fold.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data import cache, files
from trainer.data.cache import Arrays
from trainer.data.source import Request
from trainer.data.table import spellings
from trainer.data.table.cells import open_cells
from trainer.data.table.columns import NUMERIC, Column, Table
from trainer.data.table.layout import Format
from trainer.data.table.survey import MAX_DISTINCT, Distinct
from trainer.errors import Refused, abridge

UNLISTED = -1  # the code of a value past MAX_DISTINCT
_MOST_TOKENS_PER_CELL = 2_000


class Vocabulary:
    """Values in order of first appearance, each under the key that it is matched by."""

    def __init__(self) -> None:
        self.codes: dict[str, int] = {}
        self.spellings: list[str] = []

    def encode(self, keys: list[str], spelt: list[str]) -> NDArray[np.int32]:
        codes = self.codes
        for key, spelling in zip(keys, spelt, strict=True):
            if key not in codes and len(codes) < MAX_DISTINCT:
                codes[key] = len(codes)
                self.spellings.append(spelling)
        return np.fromiter((codes.get(key, UNLISTED) for key in keys), np.int32, len(keys))


@dataclass
class Selection:
    """What to store of a table."""

    table: Table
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

    def __post_init__(self) -> None:
        groups = (_of_kinds(self.columns, NUMERIC), _of_kinds(self.columns, ("category",)))
        self._places = {column.name: place for group in groups for place, column in enumerate(group)}

    def __len__(self) -> int:
        return len(self.arrays["numbers"])

    def place(self, name: str) -> int:
        """Which column of `numbers` or `codes` holds it."""
        return self._places[name]

    def details(self, uses: Mapping[str, str]) -> list[dict[str, str]]:
        return [
            {
                "column": each.name,
                "kind": each.kind,
                "use": uses.get(each.name, "left out"),
                "missing": f"{each.missing:,}",
                "range": each.extent,
            }
            for each in self.columns
        ]

    def values(self, name: str) -> NDArray[Any]:
        return self.arrays["codes" if name in self.vocabularies else "numbers"][:, self.place(name)]

    def tokens(self, name: str, rows: NDArray[np.integer]) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Every token of these rows: which of them it belongs to, and its code."""
        starts, stops = self.arrays[f"spans {name}"][rows].T
        owners = np.repeat(np.arange(len(rows)), stops - starts)
        return owners, self.arrays[f"tokens {name}"][
            np.arange(len(owners)) + (stops - np.cumsum(stops - starts))[owners]
        ]


def list_files(paths: Sequence[Path]) -> list[Path]:
    found = []
    for path in paths:
        inside = (
            [each for each in files.visible(path) if files.suffix_of(each) in files.TABLE_SUFFIXES]
            if path.is_dir()
            else [path]
        )
        if not inside:
            raise Refused(f"{path} holds no table. Tables are read from {', '.join(files.TABLE_SUFFIXES)}.")
        found += inside
    return found


def open_table(paths: Sequence[Path], options: Format, sought: Sequence[int | str]) -> Table:
    names = [each for each in sought if isinstance(each, str) and not each.lstrip("-").isdecimal()]
    first = open_cells(paths[0], options, names)
    return Table([first, *(open_cells(path, options, first.layout.names) for path in paths[1:])], options)


def cached_store(paths: Sequence[Path], options: Any, request: Request, select: Callable[[], Selection]) -> Store:
    def decode(writer: cache.Writer) -> dict[str, Any]:
        selection = select()
        table, columns = selection.table, selection.columns
        vocabularies = {each.name: Vocabulary() for each in _of_kinds(columns, ("category", "text"))}
        dropped = 0
        for arrays, left_out in _convert(selection, vocabularies):
            for name, array in arrays.items():
                is_span = name.startswith("spans ")
                writer.append(name, array + writer.length(f"tokens {name[6:]}") if is_span else array)
            dropped += left_out
            request.progress("Converting rows", writer.length("numbers"), None)
        notices = [
            f"Skipped {each.layout.titles} title line(s) in {each.path.name}."
            for each in table.shards[:3]
            if each.layout.titles
        ]
        spelt = {name: each.spellings for name, each in vocabularies.items()}
        return {
            "columns": list(map(asdict, columns)),
            "vocabularies": spelt,
            "dropped": dropped,
            "notices": notices,
            "roles": selection.roles,
        }

    entry = cache.cached(abridge(paths, 2), [paths, options], files.digest(paths), decode)
    store = Store(
        **entry.notes | {"columns": [Column(**each) for each in entry.notes["columns"]], "arrays": entry.arrays}
    )
    for text in store.notices:
        request.notice(text)
    return store


def stores_in_passing(selection: Selection) -> Iterator[Store]:
    """The table a chunk at a time, for one pass that leaves nothing in the cache."""
    columns = selection.columns
    vocabularies = {each.name: Vocabulary() for each in _of_kinds(columns, ("category", "text"))}
    for arrays, _ in _convert(selection, vocabularies):
        yield Store(columns, arrays, {name: each.spellings for name, each in vocabularies.items()})
        vocabularies.update({name: Vocabulary() for name in vocabularies})


def _of_kinds(columns: Sequence[Column], kinds: Sequence[str]) -> list[Column]:
    return [column for column in columns if column.kind in kinds]


def _convert(selection: Selection, vocabularies: Mapping[str, Vocabulary]) -> Iterator[tuple[Arrays, int]]:
    """Each chunk's arrays, and how many rows it lost for lack of a required value."""
    table, columns, required = selection.table, selection.columns, set(selection.required)
    stored = _of_kinds(columns, (*NUMERIC, "category", "text"))
    for distinct in table.distinct_chunks([column.name for column in stored]):
        chunks, kept = (
            dict(zip((column.name for column in stored), distinct, strict=True)),
            np.ones(len(distinct[0].places), bool),
        )
        numbers, codes, arrays = [], [], {}
        for column in stored:
            chunk = chunks[column.name]
            if column.kind in NUMERIC:
                numbers.append(chunk.read(str(column.reader))[0][chunk.places])
                kept &= column.name not in required or ~np.isnan(numbers[-1])
            elif column.kind == "category":
                text = _category_text(chunk)
                codes.append(
                    vocabularies[column.name].encode(spellings.word_key(text).to_pylist(), text.to_pylist())[
                        chunk.places
                    ]
                )
                kept &= (
                    column.name not in required or pc.not_equal(text, "").to_numpy(zero_copy_only=False)[chunk.places]
                )
        for name, parts, dtype in (("numbers", numbers, np.float64), ("codes", codes, np.int32)):
            arrays[name] = np.array(parts, dtype).reshape(len(parts), len(kept)).T[kept]
        for column in _of_kinds(columns, ("text",)):
            chunk = chunks[column.name]
            lists = pc.list_slice(spellings.tokens(chunk.text()), 0, _MOST_TOKENS_PER_CELL)
            words, ends = (
                pc.dictionary_encode(lists.flatten()),
                np.cumsum(lengths := lists.value_lengths().to_numpy(), dtype=np.int64),
            )
            spelt = words.dictionary.to_pylist()
            arrays[f"spans {column.name}"] = np.stack([ends - lengths, ends], 1)[chunk.places[kept]]
            arrays[f"tokens {column.name}"] = vocabularies[column.name].encode(spelt, spelt)[words.indices.to_numpy()]
        yield arrays, int((~kept).sum())


def _category_text(chunk: Distinct) -> pa.Array:
    """Codes such as 7 are one category whether a program wrote them as `7` or as `7.0`."""
    return pc.replace_substring_regex(chunk.text(), r"^(-?\d+)[.,]0+$", r"\1")
