"""A table as it lies on disk: one file, or several shards with the same columns in any order."""

import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.readers import decoding, files
from trainer.data.readers.table.cells import Cells, as_texts, text_at, trimmed
from trainer.data.readers.table.delimited import Delimited
from trainer.data.readers.table.layout import Format, name_key
from trainer.data.readers.table.pieces import Piece, read_pieces
from trainer.data.streams import Stream
from trainer.errors import Refused, abridge, suggest

_MOST_KEPT_BYTES = 400 << 20
_TOTAL = r"(?i)^(grand )?totals?:?$"
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*{\s*"[^"]*"\s*:')


class Shards:
    def __init__(self, shards: list[Cells], options: Format, memory: int = 0) -> None:
        """With `memory` to spare, a second pass need not read."""
        self.shards = shards
        self.options = options
        self.carried: Sequence[str] = ()  # columns that each piece also has as they were written
        self._room = min(memory // 2, _MOST_KEPT_BYTES)
        self._kept: deque[Piece] = deque()

    @classmethod
    def open(cls, paths: Sequence[Path], options: Format, sought: Sequence[int | str], memory: int = 0) -> "Shards":
        """`sought` are columns that the table should have, which help to find its header."""
        names = [name for name in sought if isinstance(name, str) and not name.lstrip("-").isdecimal()]
        first = paths[0] if isinstance(paths[0], Cells) else _open(paths[0], options, names, None)
        return cls([first, *(_open(path, options, first.layout.names, first) for path in paths[1:])], options, memory)

    @property
    def names(self) -> list[str]:
        return self.shards[0].layout.names

    def find(self, wanted: int | str, key: str) -> str:
        """A column by name or, if none has that name, by position from 0; -1 is the last."""
        if str(wanted) in self.names:
            return str(wanted)
        if found := [name for name in self.names if name_key(name) == name_key(wanted)]:
            return found[0]
        if re.fullmatch(r"-?\d+", str(wanted)) and -len(self.names) <= int(wanted) < len(self.names):
            return self.names[int(wanted)]
        first, hint = self.shards[0], suggest(str(wanted), self.names)
        if not first.layout.has_header:
            hint += " It seems to have no header: give a position, data.names or data.header=true."
        raise Refused(f"{key}: {first.path} has no column {wanted!r}. {hint}")

    def chunks(self, names: Sequence[str]) -> Iterator[list[pa.Array]]:
        """The cells of these columns, some rows at a time."""
        for batch in self._batches(names):
            yield list(map(trimmed, batch.columns))

    def pieces(self, names: Sequence[str], may_be_plain: Collection[str] = ()) -> Iterator[Piece]:
        """These columns, of which some `may_be_plain` numbers.

        The first pass keeps its pieces if there is room. A later one takes them, letting each go as it is used.
        """
        if self._kept and all(piece.holds(names, may_be_plain) for piece in self._kept):
            while self._kept:
                yield self._kept.popleft()
            return
        kept: deque[Piece] = deque()
        room, self._room = self._room, 0
        batches = self._batches([*names, *self.carried], refuses_totals=True)
        for piece in read_pieces(batches, names, may_be_plain, self.carried, self.options.missing or ()):
            yield piece
            kept.append(piece)
            room -= piece.nbytes  # only now, since it has grown by what was read from it
            if room < 0:
                kept.clear()
        self._kept = kept or self._kept

    def has_typed_fractions(self, name: str) -> bool:
        """Whether a format with types holds a fraction in this column, which leaves no doubt about its mark."""
        return any(name_key(name) in shard.typed_fractions for shard in self.shards)

    def notices(self) -> list[str]:
        """What was decided about the files that the user should know."""
        titled = [shard for shard in self.shards if shard.layout.titles]
        notices = [f"Skipped {shard.layout.titles} title line(s) in {shard.path.name}." for shard in titled[:3]]
        guesses = (decoding.notice(shard.path, shard.guessed_encoding) for shard in self.shards)
        return notices + [notice for notice in guesses if notice][:3]

    def locate(self, row: int) -> str:
        for shard in self.shards[:-1]:
            if row < (size := sum(map(len, shard.batches()))):
                return shard.locate(row)
            row -= size
        return self.shards[-1].locate(row)

    def _batches(self, names: Sequence[str], refuses_totals: bool = False) -> Stream[pa.RecordBatch]:
        for shard in self.shards:
            places = _places(shard, names)
            last_label = ""
            for batch in shard.batches():
                last_label = text_at(batch.column(0), len(batch) - 1).strip()
                yield batch.select(places)
            if refuses_totals and not shard.is_in_memory and re.match(_TOTAL, last_label):
                _refuse_a_row_of_totals(shard, last_label)


def list_files(paths: Sequence[Path]) -> list[Path]:
    """The files of a table. One that is in memory may stand in their place, here and in `Shards.open`."""
    if isinstance(paths[0], Cells):
        return list(paths)
    suffixes = ", ".join(files.TABLE_SUFFIXES)
    return files.within(paths, files.is_table, f"no table. Tables are read from {suffixes}")


def _open(path: Path, options: Format, sought: Collection[str], like: Cells | None) -> Cells:
    """By the file's name, or by how it begins. Each format's library is imported only for a file that needs it."""
    suffix = files.suffix_of(path)
    with decoding.reading(path, "utf-8"), decoding.open_bytes(path) as file:
        start = file.read(200)
    if suffix in (".parquet", ".pq") or start.startswith(b"PAR1\x15"):
        from trainer.data.readers.table.parquet import Parquet

        return Parquet(path)
    if suffix in (".jsonl", ".ndjson", ".json") or _JSON_OBJECT.match(start.replace(b"\0", b"")):
        from trainer.data.readers.table.json_lines import JsonLines

        return JsonLines(path, options)
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        from trainer.data.readers.table.spreadsheets import Sheet

        return Sheet(path, options, sought)
    return Delimited(path, options, sought, like)


def _refuse_a_row_of_totals(shard: Cells, last_label: str) -> None:
    """Unless other rows begin like the last, which makes the word a category."""
    rows = totals = 0
    for batch in shard.batches():
        rows += len(batch)
        totals += pc.match_substring_regex(trimmed(as_texts(batch.column(0))), _TOTAL).true_count
    if rows > 1 and totals == 1:
        raise Refused(f"{shard.locate(rows - 1)} begins with {last_label!r}, so it sums up the others. Remove it.")


def _places(shard: Cells, names: Sequence[str]) -> list[int]:
    places = {name_key(name): place for place, name in enumerate(shard.layout.names)}
    if lacking := [name for name in names if name_key(name) not in places]:
        raise Refused(f"{shard.path} lacks the columns {abridge(lacking)}. It has {abridge(shard.layout.names)}.")
    return [places[name_key(name)] for name in names]
