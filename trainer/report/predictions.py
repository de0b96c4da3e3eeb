"""Write columns of predictions as CSV, Parquet or JSON Lines, a piece at a time."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainer.errors import Refused
from trainer.inference.json_rows import as_json
from trainer.report.text import FORMULA, NUMBER, as_text_cell

SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl")


def write(pieces: Iterable[dict[str, Any]], file: BinaryIO, suffix: str) -> int:
    """Write the pieces in the format that the suffix names, and return the number of rows."""
    tables = map(pa.table, pieces)
    if suffix == ".parquet":
        return _write_parquet(tables, file)
    rows = 0
    for table in tables:
        if suffix == ".jsonl":
            file.write("".join(as_json(row) + "\n" for row in table.to_pylist()).encode())
        else:
            options = pa.csv.WriteOptions(include_header=not rows, delimiter="\t" if suffix == ".tsv" else ",")
            pa.csv.write_csv(_for_spreadsheets(table), file, options)
        rows += len(table)
    return rows


def _write_parquet(tables: Iterator[pa.Table], file: BinaryIO) -> int:
    from pyarrow.parquet import ParquetWriter

    first, rows = next(tables), 0
    with ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            try:
                writer.write_table(table.cast(first.schema))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                raise Refused(f"A column's type changes part way, which Parquet cannot hold: {error}") from None
            rows += len(table)
    return rows


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    """Lists as JSON, and text that would run as a formula marked as text."""

    def cells(column: pa.ChunkedArray) -> Any:
        if pa.types.is_nested(column.type):
            return pa.array([as_json(value) for value in column.to_pylist()])
        if not pa.types.is_string(column.type):
            return column
        risky = pc.and_not(pc.match_substring_regex(column, FORMULA), pc.match_substring_regex(column, NUMBER))
        return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)

    return pa.table(list(map(cells, table.columns)), names=list(map(as_text_cell, table.column_names)))
