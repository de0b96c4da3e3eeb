"""Turn a piece of a table into the arrays of a `Store`."""

from collections.abc import Collection, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data.cache import Arrays
from trainer.data.readers.table import number_lists, spellings
from trainer.data.readers.table.columns import NUMERIC, Column, of_kinds
from trainer.data.readers.table.distinct import Distinct
from trainer.data.readers.table.pieces import Piece
from trainer.data.readers.table.spellings import Values
from trainer.data.readers.table.survey import MAX_DISTINCT

UNLISTED = -1  # the code of a value past MAX_DISTINCT
_MOST_TOKENS_PER_CELL = 2_000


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


def new_vocabularies(columns: Sequence[Column]) -> dict[str, Vocabulary]:
    return {column.name: Vocabulary() for column in of_kinds(columns, ("category", "text"))}


def convert(
    piece: Piece, columns: Sequence[Column], required: Collection[str], vocabularies: Mapping[str, Vocabulary]
) -> Arrays:
    """The arrays of those rows that have a value in each `required` column. The vocabularies grow as needed."""
    required = set(required)
    numeric, categories, texts = (of_kinds(columns, kinds) for kinds in (NUMERIC, ["category"], ["text"]))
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
