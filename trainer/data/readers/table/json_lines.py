"""A file with one JSON object on each line, as cells."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from trainer.data.readers import decoding
from trainer.data.readers.table.cells import Lines, as_batch, as_text
from trainer.data.readers.table.layout import Format, Layout
from trainer.errors import Refused

Block = list[tuple[int, str]]  # lines that are not blank, each with its number
_CHARACTERS_PER_BLOCK = 8 << 20


class JsonLines(Lines):
    def __init__(self, path: Path, options: Format) -> None:
        self.path, self.encoding = path, options.encoding or decoding.encoding_of(path)
        self.guessed_encoding = None if options.encoding else self.encoding
        self.keys: dict[str, None] = {}
        for block in self._blocks():
            table = _parsed_by_arrow(block)
            found = table.column_names if table else (key for _, record in self._records(block) for key in record)
            self.keys |= dict.fromkeys(found)
        self.layout = Layout.named(path, list(self.keys))

    def _batches(self) -> Iterator[pa.RecordBatch]:
        """Arrow is ten times faster, but takes only keys that keep to one type."""
        for block in self._blocks():
            if table := _parsed_by_arrow(block):
                texts = dict(zip(table.column_names, map(_as_texts, table.columns), strict=True))
                yield as_batch([texts.get(key, pa.nulls(len(table), pa.string())) for key in self.keys])
            else:
                yield from self._transposed(self._rows(block))

    def _numbered_rows(self) -> Iterator[tuple[int, list[str]]]:
        return (row for block in self._blocks() for row in self._rows(block))

    def _blocks(self) -> Iterator[Block]:
        with decoding.open_text(self.path, self.encoding) as file:
            first = 1
            while lines := file.readlines(_CHARACTERS_PER_BLOCK):
                yield [(number, line) for number, line in enumerate(lines, first) if not line.isspace()]
                first += len(lines)

    def _rows(self, block: Block) -> Iterator[tuple[int, list[str]]]:
        return ((line, [as_text(record.get(key)) for key in self.keys]) for line, record in self._records(block))

    def _records(self, block: Block) -> Iterator[tuple[int, dict[str, Any]]]:
        for line, text in block:
            try:
                record = json.loads(text)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise Refused(f"{self.path}, line {line} is not one JSON object: {text.strip()[:60]!r}.")
            yield line, record


def _parsed_by_arrow(block: Block) -> pa.Table | None:
    """None unless each line is one flat object."""
    content = "".join([line for _, line in block]).encode()
    if b"[" in content or content.count(b"{") != len(block):
        return None
    try:
        table = pa.json.read_json(io.BytesIO(content))
        if dates := [field.with_type(pa.string()) for field in table.schema if pa.types.is_timestamp(field.type)]:
            as_written = pa.json.ParseOptions(explicit_schema=pa.schema(dates))
            table = pa.json.read_json(io.BytesIO(content), parse_options=as_written).select(table.column_names)
    except pa.ArrowException:
        return None
    # A long identifier among fractions has been rounded.
    largest = (pc.max(pc.abs(cells)).as_py() or 0 for cells in table.columns if pa.types.is_floating(cells.type))
    return table if len(table) == len(block) and max(largest, default=0) < 1e10 else None


def _as_texts(column: pa.ChunkedArray) -> pa.Array:
    """Spelt as `as_text` would, since a category is known by its text. Arrow differs on the tiniest floats."""
    texts = column.combine_chunks().cast(pa.string())
    if not pa.types.is_floating(column.type):
        return texts
    values = column.to_numpy()
    is_tiny = abs(values) < 1e-4
    return pc.replace_with_mask(texts, is_tiny, pa.array(map(as_text, values[is_tiny].tolist()), pa.string()))
