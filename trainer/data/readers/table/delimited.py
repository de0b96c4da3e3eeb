"""CSV and its relatives, as cells."""

import csv
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainer.data.readers import decoding
from trainer.data.readers.files import TABLE_SUFFIXES
from trainer.data.readers.table.cells import MOST_BYTES_PER_CHUNK, Cells, Chunk, Lines
from trainer.data.readers.table.layout import SAMPLE_ROWS, Format, find_layout, find_separator, name_key
from trainer.errors import Refused

_SPELT_OUT = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_FENCES = (["```"], ["~~~"])  # which close a table that was copied from Markdown
_FEWEST_ROWS = 5_000  # in a chunk
_FEWEST_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 50, 500_000  # of a wide table, fewer rows tell as much


class Delimited(Lines):
    separator: str

    def __init__(self, path: Path, options: Format, sought: Collection[str], like: Cells | None) -> None:
        """A shard that begins as the one that it is `like` does is laid out the same."""
        self.path, self.encoding = path, options.encoding or decoding.encoding_of(path)
        self.guessed_encoding = None if options.encoding else self.encoding
        with decoding.open_text(path, self.encoding, newline="") as file:
            lines = _first_lines(file)
        if any("\0" in line for line in lines):
            raise Refused(f"{path} is not a text file. Tables are read from {', '.join(TABLE_SUFFIXES)}.")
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

    def _chunks(self) -> Iterator[Chunk]:
        """Arrow is ten times faster, but takes only rows of one width. Python's reader goes on where it gives up."""
        done, block_size = 0, min(max(2 << 20, len(self.layout.names) << 12), 16 << 20)
        if self.separator.isascii() and not self.has_padded_quotes:
            with suppress(pa.ArrowInvalid):
                for batch in _tall(self._arrow_batches(block_size), block_size):
                    done += len(batch)
                    yield batch.columns
                return
        yield from self._transposed(islice(((line, row) for line, row in self._numbered_rows() if row), done, None))

    def _arrow_batches(self, block_size: int) -> Iterator[pa.RecordBatch]:
        names = [str(index) for index in range(len(self.layout.names))]
        reading = pa.csv.ReadOptions(
            column_names=names,
            skip_rows=len(self.above),
            encoding="utf8" if decoding.is_utf8(self.encoding) else self.encoding,
            block_size=block_size,
        )
        quote = '"' if self.quoting == csv.QUOTE_MINIMAL else False
        parsing = pa.csv.ParseOptions(delimiter=self.separator, quote_char=quote, newlines_in_values=True)
        as_text = pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        with (
            decoding.reading(self.path, self.encoding),
            pa.csv.open_csv(pa.input_stream(self.path), reading, parsing, as_text) as batches,
        ):
            for batch in batches:
                # Arrow lets a quote that is never closed swallow the rows after it, so those go to the strict reader.
                if pc.match_substring(batch.column(len(names) - 1), "\n").true_count:
                    raise pa.ArrowInvalid
                yield batch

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
            try:
                return all(True for _ in csv.reader(file, delimiter=self.separator, strict=True))
            except csv.Error:
                return False


def _tall(batches: Iterator[pa.RecordBatch], block_size: int) -> Iterator[pa.RecordBatch]:
    """Joined where a wide table has few rows in each, since each column of each has its fixed cost."""
    for first in batches:
        by_rows, by_bytes = _FEWEST_ROWS // max(1, len(first)), MOST_BYTES_PER_CHUNK // block_size
        more = list(islice(batches, min(by_rows, by_bytes)))
        yield pa.concat_batches([first, *more]) if more else first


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
