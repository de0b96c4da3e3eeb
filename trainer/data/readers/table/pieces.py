"""A table's rows, a piece at a time, in the form in which they are surveyed and converted."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from trainer.data.readers.table import plain_numbers
from trainer.data.readers.table.cells import trimmed
from trainer.data.readers.table.distinct import Distinct
from trainer.data.readers.table.parallel import in_parallel, put_back
from trainer.data.readers.table.plain_numbers import PlainNumbers
from trainer.data.readers.table.spellings import Missing, Values
from trainer.data.streams import Stream

# Each column that is read alone has a fixed cost in each piece, so a table with many of them gets larger pieces.
_BYTES_PER_COLUMN, _FEWEST_BYTES, _MOST_BYTES = 24 << 10, 1 << 20, 64 << 20


@dataclass
class Piece:
    rows: int
    plain: dict[str, PlainNumbers]
    distinct: dict[str, Distinct]  # every other column
    carried: dict[str, pa.Array]  # cells as they were written

    @property
    def nbytes(self) -> int:
        distinct = sum(column.nbytes for column in self.distinct.values())
        carried = sum(column.get_total_buffer_size() for column in self.carried.values())
        return 8 * self.rows * len(self.plain) + distinct + carried

    def holds(self, names: Collection[str], as_plain: Collection[str]) -> bool:
        """Whether it has these columns, and as plain numbers none but those in `as_plain`."""
        return all(name in self.distinct or (name in self.plain and name in as_plain) for name in names)

    def values(self, name: str, reader: str, unit: str | None = None) -> Values:
        """A number for each row."""
        if name in self.plain:
            return self.plain[name].values
        column = self.distinct[name]
        return column.read(reader, unit)[0][column.places]


def read_pieces(
    batches: Stream[pa.RecordBatch],
    names: Sequence[str],
    may_be_plain: Collection[str],
    carried: Sequence[str],
    missing: Missing,
) -> Iterator[Piece]:
    """From batches that have the columns `names` and then those `carried`.

    The first batch decides which of the columns that `may_be_plain` are read as plain numbers. One that stops being
    so comes as distinct values in the pieces where it is not.
    """
    with closing(batches):
        if not (first := list(islice(batches, 1))):
            return
        plain, proven = _plain_columns(dict(zip(names, first[0].columns, strict=False)), may_be_plain, missing)

        def as_piece(batch: pa.RecordBatch) -> Piece:
            cells = batch.columns
            columns = dict(zip(names, cells, strict=False))
            numbers = plain_numbers.read({name: columns[name] for name in plain}, missing, proven)
            distinct = {name: Distinct.of(trimmed(columns[name]), missing) for name in names if name not in numbers}
            as_written = dict(zip(carried, map(trimmed, cells[len(names) :]), strict=True))
            return Piece(len(batch), numbers, distinct, as_written)

        size = min(max(_FEWEST_BYTES, _BYTES_PER_COLUMN * (len(names) - len(plain))), _MOST_BYTES)
        yield from in_parallel(as_piece, _joined(put_back(first, batches), size))


def _plain_columns(
    columns: dict[str, pa.Array], may_be_plain: Collection[str], missing: Missing
) -> tuple[list[str], set[str]]:
    """Those that hold some plain numbers and nothing else, and which of them show their decimal mark."""
    tried = {
        name: cells for name, cells in columns.items() if name in may_be_plain and plain_numbers.begins_plainly(cells)
    }
    found = {name: numbers for name, numbers in plain_numbers.read(tried, missing).items() if numbers.filled}
    return list(found), {name for name, numbers in found.items() if numbers.proves_point}


def _joined(batches: Iterator[pa.RecordBatch], size: int) -> Stream[pa.RecordBatch]:
    """Neighbours whose columns have the same types are joined until they take `size` bytes."""
    waiting: list[pa.RecordBatch] = []
    waiting_bytes = 0

    def all_waiting() -> pa.RecordBatch:
        nonlocal waiting, waiting_bytes
        parts, waiting, waiting_bytes = waiting, [], 0
        return pa.concat_batches(parts) if len(parts) > 1 else parts[0]

    for batch in batches:
        if waiting and batch.schema != waiting[0].schema:
            yield all_waiting()
        waiting.append(batch)
        waiting_bytes += batch.get_total_buffer_size()
        if waiting_bytes >= size:
            yield all_waiting()
    if waiting:
        yield all_waiting()
