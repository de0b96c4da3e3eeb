"""A chunk of a column as its distinct values, so that each is read once however often it comes."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data.readers.table import spellings
from trainer.data.readers.table.spellings import READERS, Values

_FRACTION = re.compile(r"-?\d+\.\d{3,}(e-?\d+)?")


@dataclass
class Distinct:
    values: pa.Array
    places: NDArray[np.integer]  # of each row among the values
    declared_missing: Sequence[float | str]
    _read: dict[str, tuple[Values, NDArray[np.bool_]]] = field(default_factory=dict)

    @classmethod
    def of(cls, column: pa.Array, missing: Sequence[float | str]) -> "Distinct":
        if _FRACTION.fullmatch(str(column[0])):  # these seldom repeat, and are read faster than they are looked up
            return cls(column, _counting(len(column)), missing)
        encoded = pc.dictionary_encode(column, null_encoding="encode")
        return cls(encoded.dictionary, encoded.indices.to_numpy(), missing)

    @property
    def nbytes(self) -> int:
        read = sum(values.nbytes for values, _ in self._read.values())
        return self.values.get_total_buffer_size() + 4 * len(self.places) + read

    def rows_with(self, among: NDArray[np.bool_]) -> int:
        return int(np.count_nonzero(among[self.places]))

    def text(self) -> pa.Array:
        """With `data.missing` made empty."""
        text = self.values if pa.types.is_string(self.values.type) else self.values.cast(pa.string())
        text = spellings.without_nulls(text)
        if not self.declared_missing:
            return text
        words = [f"{each:g}" if isinstance(each, float) else each for each in self.declared_missing]
        return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array([word.lower() for word in words])), "", text)

    def read(self, reader: str) -> tuple[Values, NDArray[np.bool_]]:
        """Each distinct value as this reader takes it, and which of them it cannot take."""
        if reader not in self._read:
            values, bad = self._as_stored(reader) or self._as_spelt(reader)
            if READERS[reader][0] == "number" and self.declared_missing:
                values[np.isin(values, [each for each in self.declared_missing if isinstance(each, float)])] = np.nan
            self._read[reader] = values, bad
        return self._read[reader]

    def _as_stored(self, reader: str) -> tuple[Values, NDArray[np.bool_]] | None:
        """Where the file's format has types, and this is the reader's own."""
        is_date = pa.types.is_timestamp(self.values.type)
        if pa.types.is_string(self.values.type) or reader not in (("dmy", "mdy") if is_date else ("point", "comma")):
            return None
        values = spellings.seconds(self.values) if is_date else spellings.floats(self.values)
        return np.where(np.isfinite(values), values, np.nan), np.zeros(len(values), bool)

    def _as_spelt(self, reader: str) -> tuple[Values, NDArray[np.bool_]]:
        text, read = self.text(), READERS[reader][1]
        is_filled = pc.binary_length(text).to_numpy() > 0
        if is_filled.all():
            values = np.array(read(text))
        else:  # an empty cell would send the whole chunk down a reader's slow path
            values = np.full(len(text), np.nan)
            values[is_filled] = read(text.filter(is_filled))
        bad = np.isnan(values) & is_filled
        if bad.any():
            bad[bad] = ~spellings.means_missing(text.filter(bad))
        return values, bad


@functools.lru_cache(maxsize=2)
def _counting(length: int) -> NDArray[np.integer]:
    return np.arange(length)
