"""An Arrow table in memory, as cells."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from trainer.data.readers.table.cells import CELLS_PER_CHUNK, Cells, Chunk, number_date_or_text
from trainer.data.readers.table.layout import Layout, name_key


class InMemory(Cells):
    is_in_memory = True

    def __init__(self, table: pa.Table) -> None:
        self.path = Path("the table")  # as messages call it
        self.layout = Layout.named(self.path, table.column_names)
        self.table, self.rows_per_chunk = table, max(1_000, CELLS_PER_CHUNK // table.num_columns)
        self.is_one_chunk = len(table) <= self.rows_per_chunk
        self.types = dict(zip(map(name_key, self.layout.names), table.schema.types, strict=True))

    def stores_as(self, name: str, kind: str) -> bool:
        """Whether the column's Arrow type holds values of this kind, so that there is no text to read."""
        found = self.types.get(name_key(name), pa.string())
        if kind == "date":
            return pa.types.is_timestamp(found)
        return kind != "list" and (pa.types.is_integer(found) or pa.types.is_floating(found))

    def locate(self, row: int) -> str:
        return f"Row {row + 1}"

    def _chunks(self) -> Iterator[Chunk]:
        for start in range(0, len(self.table), self.rows_per_chunk):
            rows = self.table.slice(start, self.rows_per_chunk)
            yield [number_date_or_text(column.combine_chunks()) for column in rows.columns]
