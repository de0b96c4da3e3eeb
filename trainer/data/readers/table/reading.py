"""The keys and the two ways of reading that tables and series share: a training file, and one to match it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.data.readers.table.columns import Column, Kind, infer, is_named_like_id
from trainer.data.readers.table.layout import Format, Headerless
from trainer.data.readers.table.shards import Shards
from trainer.data.readers.table.store import Selection, Store, cached_store
from trainer.data.source import Request
from trainer.errors import Refused


@dataclass
class TableKeys(Format):
    target: list[int | str] | None = None  # The columns to predict, by name or by position from 0; -1 is the last.
    ignore: list[int | str] = field(default_factory=list)  # Columns to leave out.
    types: dict[str, Kind] = field(default_factory=dict)  # Kinds to force, as in `{zip: category}`.

    def survey(
        self,
        paths: Sequence[Path],
        request: Request,
        also: Sequence[str] = (),
        as_features: bool = False,
        known: Sequence[Column] = (),
    ) -> Selection:
        """Every column but the ignored ones, with the targets as `required`. Those in `also` are read in any case.

        `as_features` looks for units, codes, lists and dates in whole numbers. `known` columns keep their kind.
        """
        sought = [*(self.target or ()), *self.ignore, *self.types, *also]
        table = Shards.open(paths, self, sought, request.memory_limit)
        targets = list(dict.fromkeys(table.find(name, "data.target") for name in self.target or ()))
        needed = {*targets, *(table.find(name, "data") for name in also)}
        ignored = {table.find(name, "data.ignore") for name in self.ignore} - needed
        if not (names := [name for name in table.names if name not in ignored]):
            raise Refused("data.ignore leaves no column.")
        forced = {column.name: column for column in known}
        for given, kind in self.types.items():
            name = table.find(given, "data.types")
            forced.setdefault(name, Column(name, kind))
        # An ignored identifier still shows whether rows repeat an entity.
        watched = [name for name in table.names if as_features and name in ignored and is_named_like_id(name)]
        forced |= {name: Column(name, "category") for name in watched}

        def progress(rows: int) -> None:
            request.progress("Reading rows", rows, None)

        features, own_targets = (names, targets) if as_features else ((), ())
        columns = infer(table, [*names, *watched], forced, progress, features, own_targets)
        return Selection(table, columns, targets, {"headerless": _headerless(table, targets), "watched": watched})

    def open_like(
        self, paths: Sequence[Path], known: Sequence[Column], headerless: Headerless | None, request: Request
    ) -> Shards:
        """Another file that should have these columns of the training file."""
        if headerless:
            return self._open_by_position(paths, headerless, request)
        return Shards.open(paths, self, [column.name for column in known], request.memory_limit)

    def store_like(
        self,
        paths: Sequence[Path],
        known: Sequence[Column],
        required: Sequence[str],
        headerless: Headerless | None,
        request: Request,
    ) -> Store:
        def select() -> Selection:
            return survey_like(self.open_like(paths, known, headerless, request), known, required)

        return cached_store(paths, [asdict(self), known], request, select)

    def _open_by_position(self, paths: Sequence[Path], headerless: Headerless, request: Request) -> Shards:
        """The columns stand as they did in training, with the targets or without."""
        names, inputs = headerless.names, headerless.inputs
        # Commas in a lone column of text would otherwise pass for a separator.
        separator = self.separator or (headerless.separator if len(inputs) == 1 else None)
        options = replace(self, names=None, header=bool(self.header), separator=separator)
        table = Shards.open(paths, options, (), request.memory_limit)
        for shard in table.shards:
            if set(inputs) <= set(shard.layout.names) and shard.is_in_memory:
                continue
            fitting = {len(inputs): inputs, len(names): names}.get(len(shard.layout.names), shard.layout.names)
            shard.layout = replace(shard.layout, names=fitting)
        return table


def survey_like(table: Shards, known: Sequence[Column], required: Sequence[str] = ()) -> Selection:
    """Columns that must be of the kinds that training found, however this table spells them."""
    by_name = {column.name: column for column in known}
    return Selection(table, infer(table, list(by_name), by_name), list(required))


def _headerless(table: Shards, targets: Sequence[str]) -> dict[str, Any] | None:
    if table.shards[0].layout.has_header:
        return None
    inputs = [name for name in table.names if name not in targets]
    return asdict(Headerless(table.names, inputs, table.shards[0].separator))
