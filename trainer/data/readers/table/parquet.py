"""A Parquet file as cells. Numbers and timestamps keep their types."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from trainer.data.readers.table.cells import CELLS_PER_BATCH, Cells, as_batch, number_date_or_text
from trainer.data.readers.table.layout import Layout
from trainer.errors import Refused


class Parquet(Cells):
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with ParquetFile(path) as file:  # not kept open, since there may be thousands of shards
                self.layout = Layout.named(path, file.schema_arrow.names)
        except (pa.ArrowException, OSError) as error:
            raise Refused(f"Cannot read {path}: {error}") from None

    def locate(self, row: int) -> str:
        return f"{self.path}, row {row + 1}"

    def _batches(self) -> Iterator[pa.RecordBatch]:
        try:
            with ParquetFile(self.path) as file:
                for batch in file.iter_batches(max(1_000, CELLS_PER_BATCH // _values_per_row(file))):
                    yield as_batch([number_date_or_text(column) for column in batch.columns])
        except (pa.ArrowException, OSError) as error:
            raise Refused(f"Cannot read {self.path}: {error}") from None


def _values_per_row(file: ParquetFile) -> int:
    """Each item of a list counts, so that a column of embeddings makes no larger batches."""
    if not file.num_row_groups:
        return 1
    group = file.metadata.row_group(0)
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return max(1, values // max(1, group.num_rows))
