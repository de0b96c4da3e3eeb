"""A table as it lies on disk: one file, or several shards with the same columns in any order."""

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from trainer.data.readers import decoding, files
from trainer.data.readers.table.cells import Cells, Chunk
from trainer.data.readers.table.delimited import Delimited
from trainer.data.readers.table.distinct import Distinct
from trainer.data.readers.table.layout import Format, name_key
from trainer.data.streams import prefetch
from trainer.errors import Refused, abridge, suggest

_MOST_KEPT_BYTES, _SMALL_CHUNK_BYTES = 400 << 20, 1 << 20
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*{\s*"[^"]*"\s*:')


class Shards:
    def __init__(self, shards: list[Cells], options: Format, memory: int = 0) -> None:
        """With `memory` to spare, a second pass need not read."""
        self.shards = shards
        self.options = options
        self._room = min(memory // 2, _MOST_KEPT_BYTES)
        self._kept: deque[dict[str, Distinct]] = deque()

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

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """Whichever columns are asked for, the rows are cut at the same places."""
        waiting: list[Chunk] = []
        waiting_types: dict[str, pa.DataType] = {}
        size = 0
        for shard in self.shards:
            places = _places(shard, names)
            for chunk in shard.chunks():
                types = {name: column.type for name, column in zip(shard.layout.names, chunk, strict=True)}
                # Small shards are joined, since each column of each chunk has its fixed cost.
                if waiting and (types != waiting_types or size > _SMALL_CHUNK_BYTES):
                    yield _joined(waiting)
                    waiting, size = [], 0
                waiting.append([chunk[place] for place in places])
                waiting_types, size = types, size + sum(column.get_total_buffer_size() for column in chunk)
        if waiting:
            yield _joined(waiting)

    def distinct_chunks(self, names: Sequence[str]) -> Iterator[list[Distinct]]:
        """From memory if the pass before could keep them, letting each go as it is used; else from the files."""
        kept, self._kept = self._kept, deque()
        if not (kept and kept[0].keys() >= set(names)):
            yield from self._read_and_keep(names)
            return
        while kept:
            chunk = kept.popleft()
            yield [chunk[name] for name in names]

    def _read_and_keep(self, names: Sequence[str]) -> Iterator[list[Distinct]]:
        kept: deque[dict[str, Distinct]] = deque()
        missing = self.options.missing or ()
        room, self._room = self._room, 0  # no pass follows the second
        chunks = ([Distinct.of(column, missing) for column in chunk] for chunk in self.chunks(names))
        for columns in chunks if self.shards[0].is_one_chunk else prefetch(chunks):
            yield columns
            kept.append(dict(zip(names, columns, strict=True)))
            if (room := room - sum(column.nbytes for column in columns)) < 0:
                kept.clear()
        self._kept = kept

    def notices(self) -> list[str]:
        """What was decided about the files that the user should know."""
        titled = [shard for shard in self.shards if shard.layout.titles]
        notices = [f"Skipped {shard.layout.titles} title line(s) in {shard.path.name}." for shard in titled[:3]]
        guesses = (decoding.notice(shard.path, shard.guessed_encoding) for shard in self.shards)
        return notices + [notice for notice in guesses if notice][:3]

    def locate(self, row: int) -> str:
        for shard in self.shards[:-1]:
            if row < (size := sum(len(chunk[0]) for chunk in shard.chunks())):
                return shard.locate(row)
            row -= size
        return self.shards[-1].locate(row)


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


def _places(shard: Cells, names: Sequence[str]) -> list[int]:
    places = {name_key(name): place for place, name in enumerate(shard.layout.names)}
    if lacking := [name for name in names if name_key(name) not in places]:
        raise Refused(f"{shard.path} lacks the columns {abridge(lacking)}. It has {abridge(shard.layout.names)}.")
    return [places[name_key(name)] for name in names]


def _joined(chunks: Iterable[Chunk]) -> Chunk:
    return [parts[0] if len(parts) == 1 else pa.concat_arrays(parts) for parts in zip(*chunks, strict=True)]
