"""An Arrow table in memory, as cells."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from trainer.data.readers.table.cells import CELLS_PER_BATCH, Cells, as_batch, is_number_type, number_date_or_text
from trainer.data.readers.table.layout import Layout, name_key


class InMemory(Cells):
    is_in_memory = True

    def __init__(self, table: pa.Table) -> None:
        self.path = Path("the table")  # as messages call it
        self.layout = Layout.named(self.path, table.column_names)
        self.table = table
        self.types = dict(zip(map(name_key, self.layout.names), table.schema.types, strict=True))

    def stores_as(self, name: str, kind: str) -> bool:
        """Whether the column's Arrow type holds values of this kind, so that there is no text to read."""
        found = self.types.get(name_key(name), pa.string())
        if kind == "date":
            return pa.types.is_timestamp(found)
        return kind != "list" and is_number_type(found)

    def locate(self, row: int) -> str:
        return f"Row {row + 1}"

    def _batches(self) -> Iterator[pa.RecordBatch]:
        at_once = max(1_000, CELLS_PER_BATCH // self.table.num_columns)
        for start in range(0, len(self.table), at_once):
            rows = self.table.slice(start, at_once)
            yield as_batch([number_date_or_text(column.combine_chunks()) for column in rows.columns])
