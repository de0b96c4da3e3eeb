"""An Arrow table in memory, as cells."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from trainer.data.readers.table.cells import Cells, Chunk, number_date_or_text
from trainer.data.readers.table.layout import Layout, name_key


class InMemory(Cells):
    is_in_memory = True

    def __init__(self, table: pa.Table) -> None:
        self.path = Path("the table")  # as messages call it
        self.layout = Layout.named(self.path, table.column_names)
        self.columns = [number_date_or_text(column.combine_chunks()) for column in table.columns]
        self.types = {name_key(name): column.type for name, column in zip(self.layout.names, self.columns, strict=True)}

    def stores_as(self, name: str, kind: str) -> bool:
        """Whether the column's Arrow type holds values of this kind, so that there is no text to read."""
        found = self.types.get(name_key(name), pa.string())
        if kind == "date":
            return pa.types.is_timestamp(found)
        return kind != "list" and (pa.types.is_integer(found) or pa.types.is_floating(found))

    def locate(self, row: int) -> str:
        return f"Row {row + 1}"

    def _chunks(self) -> Iterator[Chunk]:
        yield self.columns
