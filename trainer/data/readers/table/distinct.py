"""Some rows of a column as their distinct values, so that each is read once however often it comes."""

import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data.readers.table import number_lists, spellings, units
from trainer.data.readers.table.cells import as_text, as_texts, is_number_type, text_at
from trainer.data.readers.table.spellings import READERS, Missing, Values

_FRACTION = re.compile(r"-?\d+\.\d{3,}(e-?\d+)?")


@dataclass
class Distinct:
    values: pa.Array
    places: NDArray[np.integer]  # of each row among the values
    declared_missing: Missing
    _read: dict[tuple[str, str | None], tuple[Values, NDArray[np.bool_]]] = field(default_factory=dict)

    @classmethod
    def of(cls, column: pa.Array, missing: Missing) -> "Distinct":
        # These seldom repeat, and are read faster than they are looked up.
        if number_lists.is_typed(column) or _FRACTION.fullmatch(text_at(column, 0)):
            return cls(column, _counting(len(column)), missing)
        encoded = pc.dictionary_encode(column, null_encoding="encode")
        return cls(encoded.dictionary, encoded.indices.to_numpy(), missing)

    @property
    def nbytes(self) -> int:
        read = sum(values.nbytes for values, _ in self._read.values())
        return self.values.get_total_buffer_size() + 4 * len(self.places) + read

    @cached_property
    def sample(self) -> "Distinct":
        """Twenty of the values, evenly spread."""
        spread = np.linspace(0, len(self.values) - 1, 20).astype(int)
        return Distinct(self.values.take(spread), _counting(20), self.declared_missing)

    def rows_with(self, among: NDArray[np.bool_]) -> int:
        return int(np.count_nonzero(among[self.places]))

    def text(self) -> pa.Array:
        """With `data.missing` made empty."""
        return spellings.blanked(as_texts(self.values), list(map(as_text, self.declared_missing)))

    def lists(self) -> tuple[pa.Array, NDArray[np.bool_]]:
        """Each distinct value as a list of numbers, and which of them are not one."""
        return number_lists.read(self.values if number_lists.is_typed(self.values) else self.text())

    def read(self, reader: str, unit: str | None = None) -> tuple[Values, NDArray[np.bool_]]:
        """Each distinct value as this reader takes it, numbers in `unit`; and which of them it cannot take."""
        is_number = READERS[reader][0] == "number"
        if (reader, unit) not in self._read:
            values, bad = self._as_stored(reader) or self._as_spelt(reader, unit if is_number else None)
            if is_number:
                values = spellings.without_declared(values, self.declared_missing)
            self._read[reader, unit] = values, bad
        return self._read[reader, unit]

    def _as_stored(self, reader: str) -> tuple[Values, NDArray[np.bool_]] | None:
        """The values as they are, where the file's format has types and this is the reader's own."""
        kind = self.values.type
        if pa.types.is_timestamp(kind) and reader in ("dmy", "mdy"):
            values = spellings.seconds(self.values)
        elif is_number_type(kind) and READERS[reader][0] == "number":
            values = spellings.finite_floats(self.values)
        else:
            return None
        return values, np.zeros(len(values), bool)

    @cached_property
    def _words(self) -> NDArray[np.bool_] | None:
        """Which values are not missing, if none can be a number or a date."""
        text = self.text()
        return ~spellings.means_missing(text) if spellings.are_all_words(text) else None

    def _as_spelt(self, reader: str, unit: str | None) -> tuple[Values, NDArray[np.bool_]]:
        text, (kind, read) = self.text(), READERS[reader]
        if kind != "boolean" and self._words is not None:
            return np.full(len(text), np.nan), self._words
        numbers, factors = units.split(text, unit) if unit else (text, 1.0)
        is_filled = pc.binary_length(text).to_numpy() > 0
        if is_filled.all():
            values = read(numbers) * factors
        else:  # an empty cell would send the whole chunk down a reader's slow path
            values = np.full(len(text), np.nan)
            values[is_filled] = read(numbers.filter(is_filled))
            values *= factors
        bad = np.isnan(values) & is_filled
        if bad.any():
            bad[bad] = ~spellings.means_missing(text.filter(bad))
        return values, bad


@lru_cache(maxsize=4)
def _counting(length: int) -> NDArray[np.integer]:
    return np.arange(length)
