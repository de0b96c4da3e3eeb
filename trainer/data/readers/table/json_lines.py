"""A file with one JSON object on each line, as cells."""

import json
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from trainer.data.readers import decoding
from trainer.data.readers.table.cells import Lines, as_batch, as_cell, as_text, is_fraction
from trainer.data.readers.table.layout import Format, Layout, name_key
from trainer.data.readers.table.parallel import in_parallel
from trainer.data.streams import Stream
from trainer.errors import Refused

_CHARACTERS_PER_BLOCK = 4 << 20


class Block(NamedTuple):
    first_line: int
    text: str


class JsonLines(Lines):
    def __init__(self, path: Path, options: Format) -> None:
        self.path, self.encoding = path, options.encoding or decoding.encoding_of(path)
        self.guessed_encoding = None if options.encoding else self.encoding
        self.decimal = options.decimal
        has_fractions: dict[str, bool] = {}
        for block, table in in_parallel(lambda block: (block, _parsed_by_arrow(block.text)), self._blocks()):
            for key, is_typed_fraction in self._keys_in(block, table):
                has_fractions[key] = has_fractions.get(key) or is_typed_fraction
        if not has_fractions:
            raise Refused(f"{path} is empty.")
        self.keys = list(has_fractions)
        self.layout = Layout.named(path, self.keys)
        self.typed_fractions = set(map(name_key, compress(self.layout.names, has_fractions.values())))

    def _keys_in(self, block: Block, table: pa.Table | None) -> Iterator[tuple[str, bool]]:
        """Each key, at least once, with whether it has a fraction there."""
        if table:
            return ((field.name, pa.types.is_floating(field.type)) for field in table.schema)
        return ((key, is_fraction(value)) for _, record in self._records(block) for key, value in record.items())

    def _batches(self) -> Iterator[pa.RecordBatch]:
        """Arrow is ten times faster, but takes only keys that keep to one type."""
        for block, batch in in_parallel(lambda block: (block, self._batch_by_arrow(block)), self._blocks()):
            yield from [batch] if batch else self._transposed(self._rows(block))

    def _batch_by_arrow(self, block: Block) -> pa.RecordBatch | None:
        if not (table := _parsed_by_arrow(block.text)):
            return None
        texts = {key: _as_cells(table[key], self.decimal) for key in table.column_names}
        return as_batch([texts.get(key, pa.nulls(len(table), pa.string())) for key in self.keys])

    def _numbered_rows(self) -> Iterator[tuple[int, list[str]]]:
        return (row for block in self._blocks() for row in self._rows(block))

    def _blocks(self) -> Stream[Block]:
        with decoding.open_text(self.path, self.encoding) as file:
            first_line = 1
            while text := file.read(_CHARACTERS_PER_BLOCK) + file.readline():
                yield Block(first_line, text)
                first_line += text.count("\n")

    def _rows(self, block: Block) -> Iterator[tuple[int, list[str]]]:
        for line, record in self._records(block):
            yield line, [as_cell(record.get(key), self.decimal) for key in self.keys]

    def _records(self, block: Block) -> Iterator[tuple[int, dict[str, Any]]]:
        for line, text in enumerate(block.text.split("\n"), block.first_line):
            if not text.strip():
                continue
            try:
                record, cause = json.loads(text), ""
            except json.JSONDecodeError as error:
                record, cause = None, f" {error.msg} at character {error.colno}."
            except (ValueError, RecursionError):
                record, cause = None, ""
            if not isinstance(record, dict):
                is_list = text.lstrip().startswith("[")
                advice = " Write an object on each line, with no list around them." if is_list else cause
                raise Refused(f"{self.path}, line {line} is not one JSON object: {text.strip()[:60]!r}.{advice}")
            yield line, record


def _parsed_by_arrow(text: str) -> pa.Table | None:
    """None unless each line is one flat object."""
    lines = sum(1 for line in text.split("\n") if line.strip())
    if "[" in text or text.count("{") != lines:
        return None
    content = pa.py_buffer(text.encode())
    whole = pa.json.ReadOptions(use_threads=False, block_size=len(content))
    try:
        table = pa.json.read_json(pa.BufferReader(content), whole)
        if dates := [field.with_type(pa.string()) for field in table.schema if pa.types.is_timestamp(field.type)]:
            as_written = pa.json.ParseOptions(explicit_schema=pa.schema(dates))
            table = pa.json.read_json(pa.BufferReader(content), whole, as_written).select(table.column_names)
    except pa.ArrowException:
        return None
    # A long identifier among fractions has been rounded.
    largest = (pc.max(pc.abs(cells)).as_py() or 0 for cells in table.columns if pa.types.is_floating(cells.type))
    return table if len(table) == lines and max(largest, default=0) < 1e10 else None


def _as_cells(column: pa.ChunkedArray, decimal: str | None) -> pa.Array:
    """Spelt as `as_cell` would, since a category is known by its text. Arrow differs on the tiniest floats."""
    texts = column.combine_chunks().cast(pa.string())
    if not pa.types.is_floating(column.type):
        return texts
    values = column.to_numpy()
    is_tiny = abs(values) < 1e-4
    texts = pc.replace_with_mask(texts, is_tiny, pa.array(map(as_text, values[is_tiny].tolist()), pa.string()))
    return pc.replace_substring(texts, ".", ",") if decimal == "comma" else texts
