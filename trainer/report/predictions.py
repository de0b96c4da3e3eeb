"""Write columns of predictions as CSV, Parquet or JSON Lines, a piece at a time."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainer.report.text import FORMULA, NUMBER, as_text_cell

SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl")


def write(pieces: Iterable[dict[str, Any]], file: BinaryIO, suffix: str) -> int:
    """Returns the number of rows."""
    rows = 0

    def tables() -> Iterator[pa.Table]:
        nonlocal rows
        for piece in pieces:
            table = pa.table(piece)
            rows += len(table)
            yield table if suffix in (".parquet", ".jsonl") else _for_spreadsheets(table)

    if suffix == ".jsonl":
        for table in tables():
            lines = (json.dumps(row, default=str, ensure_ascii=False) + "\n" for row in table.to_pylist())
            file.write("".join(lines).encode())
        return rows
    first = next(rest := tables())
    if suffix == ".parquet":
        from pyarrow.parquet import ParquetWriter

        writer = ParquetWriter(file, first.schema)
    else:
        options = pa.csv.WriteOptions(delimiter="\t" if suffix == ".tsv" else ",")
        writer = pa.csv.CSVWriter(file, first.schema, write_options=options)
    with writer:
        for table in chain([first], rest):
            writer.write_table(table.cast(first.schema))
    return rows


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    """Lists as JSON, and text that would run as a formula marked as text."""

    def cells(column: pa.ChunkedArray) -> Any:
        if pa.types.is_nested(column.type):
            return pa.array([json.dumps(value, ensure_ascii=False) for value in column.to_pylist()])
        if not pa.types.is_string(column.type):
            return column
        risky = pc.and_not(pc.match_substring_regex(column, FORMULA), pc.match_substring_regex(column, NUMBER))
        return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)

    return pa.table(list(map(cells, table.columns)), names=list(map(as_text_cell, table.column_names)))
