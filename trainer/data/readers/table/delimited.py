"""CSV and its relatives, as cells."""

import codecs
import csv
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from trainer.data.readers import decoding
from trainer.data.readers.files import TABLE_SUFFIXES
from trainer.data.readers.table.cells import Cells, Lines
from trainer.data.readers.table.layout import SAMPLE_ROWS, Format, find_layout, find_separator, name_key
from trainer.data.readers.table.parallel import in_parallel
from trainer.data.streams import Stream
from trainer.errors import Refused

_SPELT_OUT = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_FENCES = (["```"], ["~~~"])  # which close a table that was copied from Markdown
# Arrow has a fixed cost for each column of each block, so a wide table gets larger blocks.
_BYTES_PER_COLUMN, _FEWEST_BYTES, _MOST_BYTES = 4 << 10, 2 << 20, 16 << 20
_FEWEST_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 50, 500_000  # of a wide table, fewer rows tell as much


class Delimited(Lines):
    separator: str

    def __init__(self, path: Path, options: Format, sought: Collection[str], like: Cells | None) -> None:
        """A shard that begins as the one that it is `like` does is laid out the same."""
        self.path, self.encoding = path, options.encoding or decoding.encoding_of(path)
        self.guessed_encoding = None if options.encoding else self.encoding
        with decoding.open_text(path, self.encoding, newline="") as file:
            lines = _first_lines(file)
        if binary := [number for number, line in enumerate(lines, 1) if "\0" in line]:
            raise Refused(
                f"{path} is not a text file: line {binary[0]} has a NUL character. If it is text, remove those or set "
                f"data.encoding. Tables are read from {', '.join(TABLE_SUFFIXES)}."
            )
        if not (isinstance(like, Delimited) and like.layout.has_header and lines[: len(like.above)] == like.above):
            like = None
        self.separator = like.separator if like else _separator(lines, options.separator, sought)
        self.has_padded_quotes = self.separator == " " or any(f'{self.separator} "' in line for line in lines)
        self.quoting: Any = csv.QUOTE_MINIMAL
        if self.separator == "\t" and not self._quotes_pair_up():
            self.quoting = csv.QUOTE_NONE  # most programs that write tabs treat a quote as any other character
        self.above: list[str]  # the lines before the data
        if like:
            self.layout, self.above = like.layout, like.above
        else:
            rows = list(islice(self._all_rows(), len(lines)))
            self.layout = find_layout(path, [row for _, row in rows], options.header, options.names, sought)
            self.above = lines[: rows[self.layout.skipped][0] - 1] if self.layout.skipped < len(rows) else lines

    def _batches(self) -> Iterator[pa.RecordBatch]:
        """Arrow is ten times faster, but takes only rows of one width. Python's reader goes on where it gives up."""
        done = 0
        if self.separator.isascii() and not self.has_padded_quotes:
            with suppress(pa.ArrowInvalid):
                for table in in_parallel(self._parsed_by_arrow, self._blocks()):
                    done += len(table)
                    yield from table.to_batches()
                return
        yield from self._transposed(islice(((line, row) for line, row in self._numbered_rows() if row), done, None))

    def _blocks(self) -> Stream[memoryview]:
        """The data in UTF-8, cut where rows end."""
        size = min(max(_FEWEST_BYTES, _BYTES_PER_COLUMN * len(self.layout.names)), _MOST_BYTES)
        above = len("".join(self.above).encode())
        with decoding.open_utf8(self.path, self.encoding) as file:
            block = file.read(above + size).removeprefix(codecs.BOM_UTF8)[above:]
            while more := file.read(size):
                if end := _end_of_last_row(block, has_quoting=self.quoting == csv.QUOTE_MINIMAL):
                    yield memoryview(block)[:end]
                block = block[end:] + more
            if block:
                yield memoryview(block)

    def _parsed_by_arrow(self, block: memoryview) -> pa.Table:
        unnamed = [""] * len(self.layout.names)
        quote = '"' if self.quoting == csv.QUOTE_MINIMAL else False
        is_ascii = np.frombuffer(block, np.uint8).max() < 128
        table = pa.csv.read_csv(
            pa.py_buffer(block),
            pa.csv.ReadOptions(column_names=unnamed, block_size=len(block), use_threads=False),
            pa.csv.ParseOptions(delimiter=self.separator, quote_char=quote, newlines_in_values=True),
            pa.csv.ConvertOptions(column_types={"": pa.string()}, null_values=[], check_utf8=not is_ascii),
        )
        # Arrow lets a quote that is never closed swallow the rows after it, so those go to the strict reader.
        last_column = table.column(len(unnamed) - 1).combine_chunks()
        content = np.frombuffer(last_column.buffers()[2] or b"", np.uint8)
        if (content == ord("\n")).any() or (content == ord("\r")).any():
            raise pa.ArrowInvalid
        return table

    def _numbered_rows(self) -> Iterator[tuple[int, list[str]]]:
        rows = islice(self._all_rows(), self.layout.skipped, None)
        return ((line, row) for line, row in rows if row not in _FENCES)

    def _all_rows(self) -> Iterator[tuple[int, list[str]]]:
        """A cell that spans lines must be quoted properly; within one line, a stray quote can lose no row."""
        with decoding.open_text(self.path, self.encoding, newline="") as file:
            taken: list[str] = []  # the lines of the row being read
            dialect: dict[str, Any] = {
                "delimiter": self.separator,
                "quoting": self.quoting,
                "skipinitialspace": self.has_padded_quotes,
            }
            reader, line = csv.reader(_noted(file, taken), **dialect), 1
            try:
                for row in reader:
                    if len(taken) > 1 or taken[0].count('"') % 2:
                        self._check_quotes(taken, row, dialect)
                    yield line, row
                    line += len(taken)
                    taken.clear()
            except csv.Error:
                raise Refused(f"{self.path}, line {line}: a quote opens here and is not closed properly.") from None

    @staticmethod
    def _check_quotes(lines: list[str], row: list[str], dialect: dict[str, Any]) -> None:
        if any("\n" in cell or "\r" in cell for cell in row):
            list(csv.reader(lines, strict=True, **dialect))

    def _quotes_pair_up(self) -> bool:
        with decoding.open_text(self.path, self.encoding, newline="") as file:
            quoted = (line for line in file if '"' in line)
            try:
                return all(True for _ in csv.reader(quoted, delimiter=self.separator, strict=True))
            except csv.Error:
                return False


def _end_of_last_row(block: bytes, has_quoting: bool) -> int:
    """Just past the last line break that is not within quotes; 0 if there is no line break.

    A stray quote misleads the count. If a cell is then cut in two, Arrow refuses the block.
    """
    line_break = b"\n" if b"\n" in block else b"\r"
    end = block.rfind(line_break) + 1
    if not (has_quoting and b'"' in block):
        return end
    content = np.frombuffer(block, np.uint8, end)
    is_quote = content == ord('"')
    if np.count_nonzero(is_quote) % 2 == 0:
        return end
    breaks = np.flatnonzero(content == ord(line_break))
    outside = breaks[np.flatnonzero(is_quote).searchsorted(breaks) % 2 == 0]
    return int(outside[-1]) + 1 if len(outside) else end


def _noted(file: TextIO, taken: list[str]) -> Iterator[str]:
    for line in file:
        taken.append(line)
        yield line


def _first_lines(file: TextIO) -> list[str]:
    lines = list(islice(file, _FEWEST_SAMPLE_ROWS))
    is_wide = sum(map(len, lines)) > _SAMPLE_CHARACTERS
    return lines if is_wide else [*lines, *islice(file, SAMPLE_ROWS - len(lines))]


def _separator(lines: list[str], given: str | None, sought: Collection[str]) -> str:
    if given:
        if len(separator := _SPELT_OUT.get(given, given)) != 1 or separator in '"\r\n':
            raise Refused(f"data.separator: expected one character, or tab or space, got {given!r}.")
        return separator
    # Under a header that is just the one column sought, a comma is part of the text.
    heading = [name_key(line.strip('" \r\n')) for line in lines[:1]]
    return "\x1f" if heading == [*map(name_key, sought)] else find_separator(lines)
