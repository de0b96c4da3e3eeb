"""A table as it lies on disk: one file, or several shards with the same columns in any order."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from trainer.data import files
from trainer.data.streams import prefetch
from trainer.data.table.cells import CELLS_PER_CHUNK, Cells, Chunk
from trainer.data.table.delimited import Delimited
from trainer.data.table.distinct import Distinct
from trainer.data.table.layout import Format, name_key
from trainer.errors import Refused, abridge, suggest

_MOST_KEPT_BYTES = 400 << 20


class Shards:
    def __init__(self, paths: Sequence[Path], options: Format, sought: Sequence[int | str], memory: int = 0) -> None:
        """`sought` are columns that the table should have. With `memory` to spare, a second pass need not read."""
        names = [each for each in sought if isinstance(each, str) and not each.lstrip("-").isdecimal()]
        first = _open(paths[0], options, names, None)
        self.shards = [first, *(_open(path, options, first.layout.names, first) for path in paths[1:])]
        self.options = options
        self._room = min(memory // 2, _MOST_KEPT_BYTES)
        self._kept: list[dict[str, Distinct]] = []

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
        waiting: list[tuple[Chunk, dict[str, pa.DataType]]] = []
        rows = 0
        for shard in self.shards:
            places = _places(shard, names)
            for chunk in shard.chunks():
                types = {name: column.type for name, column in zip(shard.layout.names, chunk, strict=True)}
                # Small shards are joined, since each column of each chunk has its fixed cost.
                if waiting and (types != waiting[-1][1] or rows * len(chunk) > CELLS_PER_CHUNK // 4):
                    yield _joined(each for each, _ in waiting)
                    waiting, rows = [], 0
                waiting.append(([chunk[place] for place in places], types))
                rows += len(chunk[0])
        if waiting:
            yield _joined(each for each, _ in waiting)

    def distinct_chunks(self, names: Sequence[str]) -> Iterator[list[Distinct]]:
        if self._kept and self._kept[0].keys() >= set(names):
            kept, self._kept = self._kept, []
            while kept:
                chunk = kept.pop(0)
                yield [chunk[name] for name in names]
            return
        missing, kept, room = self.options.missing or (), [], self._room
        for columns in prefetch([Distinct.of(column, missing) for column in each] for each in self.chunks(names)):
            yield columns
            room -= sum(column.nbytes for column in columns)
            kept = [*kept, dict(zip(names, columns, strict=True))] if room > 0 else []
        self._kept = kept

    def locate(self, row: int) -> str:
        for shard in self.shards[:-1]:
            if row < (size := sum(len(chunk[0]) for chunk in shard.chunks())):
                return shard.locate(row)
            row -= size
        return self.shards[-1].locate(row)


def list_files(paths: Sequence[Path]) -> list[Path]:
    suffixes = ", ".join(files.TABLE_SUFFIXES)
    return files.within(paths, files.is_table, f"no table. Tables are read from {suffixes}")


def _open(path: Path, options: Format, sought: Collection[str], like: Cells | None) -> Cells:
    """Each format's library is imported only for a file that needs it."""
    suffix = files.suffix_of(path)
    if suffix in (".parquet", ".pq"):
        from trainer.data.table.parquet import Parquet

        return Parquet(path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        from trainer.data.table.json_lines import JsonLines

        return JsonLines(path, options)
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        from trainer.data.table.spreadsheets import Sheet

        return Sheet(path, options, sought)
    return Delimited(path, options, sought, like)


def _places(shard: Cells, names: Sequence[str]) -> list[int]:
    places = {name_key(name): place for place, name in enumerate(shard.layout.names)}
    if lacking := [name for name in names if name_key(name) not in places]:
        raise Refused(f"{shard.path} lacks the columns {abridge(lacking)}. It has {abridge(shard.layout.names)}.")
    return [places[name_key(name)] for name in names]


def _joined(chunks: Iterable[Chunk]) -> Chunk:
    return [parts[0] if len(parts) == 1 else pa.concat_arrays(parts) for parts in zip(*chunks, strict=True)]
