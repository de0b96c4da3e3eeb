"""`data=table`: rows in CSV, Parquet, JSON Lines or a spreadsheet, each encoded as one vector."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data import cache, files
from trainer.data.batch import Batch
from trainer.data.gathered import GatheredSplit, present
from trainer.data.order import Rows
from trainer.data.source import Data, Epoch, Inputs, Request, Source, Split
from trainer.data.splitting import Holdout
from trainer.data.table import columns as table_columns
from trainer.data.table import features, target
from trainer.data.table.columns import NUMERIC, Column, Kind
from trainer.data.table.features import Encoder, Feature
from trainer.data.table.layout import Format, name_key
from trainer.data.table.store import Store, cached_store, list_files, open_table, stores_in_passing
from trainer.data.targets import with_statistics
from trainer.errors import Refused, abridge
from trainer.schema import Field, Schema

_USED = (*NUMERIC, "category", "text")
_MOST_STRATIFIED_CLASSES = 10_000


class TableSplit(GatheredSplit):
    def __init__(self, encoder: Encoder, targets: target.Targets, rows: Rows) -> None:
        super().__init__(rows, list(encoder.store.arrays.values()), encoder.width)
        self.encoder, self.targets = encoder, targets

    def gather(self, rows: Rows, epoch: Epoch) -> tuple[list[Tensor], Tensor]:
        assert epoch.schema.target
        targets = present(torch.from_numpy(self.targets(rows)), epoch.schema.target, epoch.dtype)
        return [torch.from_numpy(self.encoder(rows)).to(epoch.dtype)], targets


@dataclass
class Columns(Format):
    """The keys of any source that reads a table."""

    target: list[int | str] | None = None
    ignore: list[int | str] = field(default_factory=list)
    types: dict[str, Kind] = field(default_factory=dict)

    def survey(
        self, paths: Sequence[Path], request: Request, also: Sequence[str] = ()
    ) -> tuple[table_columns.Table, list[Column], list[str]]:
        """The table, every column but the ignored ones, and the names of the targets."""
        table = open_table(paths, self, [*(self.target or ()), *self.ignore, *self.types, *also])
        targets = list(dict.fromkeys(table.find(each, "data.target") for each in self.target or ()))
        ignored = {table.find(each, "data.ignore") for each in self.ignore} - {
            *targets,
            *(table.find(each, "data") for each in also),
        }
        forced = {(name := table.find(each, "data.types")): Column(name, kind) for each, kind in self.types.items()}
        names = [name for name in table.names if name not in ignored]
        if not names:
            raise Refused("data.ignore leaves no column.")
        return (
            table,
            table_columns.infer(table, names, forced, lambda rows: request.progress("Reading rows", rows, None)),
            targets,
        )

    def survey_like(
        self, paths: Sequence[Path], known: Sequence[Column], fitted: Any
    ) -> tuple[table_columns.Table, list[Column]]:
        """Another file, whose columns must be of the kinds that training found, however it spells them."""
        names, by_position = [column.name for column in known], fitted["by_position"]
        if by_position:  # training had no header, so the columns stand as they did, with the targets or without
            table = open_table(paths, replace(self, names=None, header=bool(self.header)), ())
            for shard in table.shards:
                fitting = next(
                    (each for each in by_position if len(each) == len(shard.layout.names)), shard.layout.names
                )
                shard.layout = replace(shard.layout, names=fitting)
        else:
            table = open_table(paths, self, names)
        return table, table_columns.infer(table, names, dict(zip(names, known, strict=True)), lambda rows: None)


def by_position(table: table_columns.Table, targets: Sequence[str]) -> list[list[str]] | None:
    """For a table without a header, the names that another file's columns may have."""
    return (
        None
        if table.shards[0].layout.has_header
        else [table.names, [name for name in table.names if name not in targets]]
    )


@dataclass
class Table(Columns, Source):
    split: str = "auto"
    labels: dict[str, str] = field(default_factory=dict)

    def load(self, request: Request) -> Data:
        paths = {split: list_files(each) for split, each in files.split_paths(request.config).items()}
        how, _, key = self.split.partition(":")
        if how not in (("time", "group") if key else ("auto", "random")):
            raise Refused(f"data.split: expected random, time:COLUMN or group:COLUMN, got {self.split!r}.")
        store = cached_store(
            paths["train"],
            [asdict(self), request.target_kind],
            request,
            lambda: self._plan(paths["train"], key, request),
        )
        roles = store.roles
        described = target.describe(store, roles["targets"], request.target_kind, self.labels)
        targets = target.encoder(store, described, self.labels, "data.path")
        _tell_of_dropped_rows(store, paths["train"], request)
        surveyed = cache.sparingly(targets, store.arrays.values())

        rows = self._rows(
            store, described, surveyed, Holdout.of(request.config, set(paths), val=0.1, test=0.1), request
        )
        used = [column for column in store.columns if column.name in roles["inputs"]]
        fitted = request.fitted or {"features": list(map(asdict, features.fit(store, used, rows["train"])))}
        fitted = fitted | {
            "targets": [
                {"name": each.name, "kind": each.kind, "reader": each.reader}
                for each in store.columns
                if each.name in roles["targets"]
            ],
            **{name: roles[name] for name in ("identifiers", "by_position")},
        }
        if lacking := [
            each["name"]
            for each in fitted["features"]
            if (each["name"], each["kind"]) not in {(c.name, c.kind) for c in used}
        ]:
            raise Refused(
                "The earlier run was trained on columns that this table lacks, or holds in another kind: "
                f"{abridge(lacking)}."
            )
        encoder = Encoder([Feature(**each) for each in fitted["features"]], store)
        if not encoder.width:
            raise Refused("No value of any column comes often enough in the training rows to learn from.")
        vector = Field(
            ("features",),
            (encoder.width,),
            "float32",
            columns=tuple(each.name for each in encoder.numeric),
            bins=tuple(tuple(each.bins) for each in encoder.numeric),
        )
        schema = Schema({"input": vector}, with_statistics(described, surveyed, rows["train"]))
        shares = zip(schema.target.classes or (), schema.target.mean, strict=False) if schema.target else ()
        if rare := [
            label for label, share in shares if round(share * len(rows["train"])) < 3 and not described.multi_label
        ]:
            request.notice(
                f"These classes have under three training rows. Are they misspelt? {abridge(map(repr, rare))}"
            )
        splits: dict[str, Split] = {name: TableSplit(encoder, targets, chosen) for name, chosen in rows.items()}
        splits |= {
            name: self.labelled(each, schema, fitted, request) for name, each in paths.items() if name != "train"
        }
        uses = (
            {roles["key"]: "split"}
            | dict.fromkeys(roles["inputs"], "input")
            | dict.fromkeys(roles["targets"], "target")
        )
        return Data(schema, splits, files.fingerprints(paths), fitted=fitted, details=store.details(uses))

    def labelled(self, paths: Sequence[Path], schema: Schema, fitted: Any, request: Request) -> Split:
        assert schema.target
        paths, chosen = list_files(paths), [Feature(**each) for each in fitted["features"]]
        known = [
            Column(each["name"], each["kind"], each["reader"]) for each in (*fitted["features"], *fitted["targets"])
        ]
        required = list(schema.target.columns)
        store = cached_store(
            paths,
            [asdict(self), known],
            request,
            lambda: (*self.survey_like(paths, known, fitted), required, None),
        )
        _tell_of_dropped_rows(store, paths, request)
        return TableSplit(
            Encoder(chosen, store),
            target.encoder(store, schema.target, self.labels, abridge(paths, 2)),
            np.arange(len(store)),
        )

    def unlabelled(self, paths: Sequence[Path], schema: Schema, fitted: Any, request: Request) -> Iterator[Inputs]:
        chosen = [Feature(**each) for each in fitted["features"]]
        table, columns = self.survey_like(
            list_files(paths), [Column(each.name, each.kind, each.reader) for each in chosen], fitted
        )
        present_names = set(map(name_key, table.names))
        identifiers = [name for name in fitted["identifiers"] if name_key(name) in present_names]
        carried = list(dict.fromkeys(table.find(name, "keep") for name in (*identifiers, *request.keep)))
        for store, cells in zip(stores_in_passing(table, columns), table.chunks(carried), strict=True):
            encoder = Encoder(chosen, store)
            stride = max(1, 2**22 // encoder.width)
            for start in range(0, len(store), stride):
                vectors = torch.from_numpy(encoder(np.arange(start, min(start + stride, len(store)))))
                beside = {name: column[start : start + stride] for name, column in zip(carried, cells, strict=True)}
                yield Inputs(Batch(vectors, None, len(vectors)), beside)

    def _plan(
        self, paths: list[Path], key: str, request: Request
    ) -> tuple[table_columns.Table, list[Column], list[str], Any]:
        if not self.target:
            raise Refused(
                f"data.target needs a value: the column to predict. {paths[0].name} has "
                f"{abridge(open_table(paths, self, ()).names, 30)}."
            )
        table, columns, targets = self.survey(paths, request, also=[key] if key else [])
        key = table.find(key, "data.split") if key else ""
        is_group = self.split.startswith("group:")
        unused = {*targets, *(table.find(each, "data.ignore") for each in self.ignore), *([key] if is_group else [])}
        inputs = [each.name for each in columns if each.kind in _USED and each.name not in unused]
        if not inputs:
            found = abridge(f"{each.name} ({each.kind})" for each in columns if each.name not in targets) or "no other"
            raise Refused(f"There is no column to learn from: the table has {found}. data.types can change a kind.")
        identifiers = [each.name for each in columns if each.kind == "identifier" and each.name not in targets]
        for index, column in enumerate(columns):
            if column.name in targets:
                forced = any(
                    table.find(name, "data.types") == column.name and kind == "category"
                    for name, kind in self.types.items()
                )
                columns[index] = column if forced else target.as_target(column, request.target_kind, len(targets) == 1)
            elif column.name == key and not is_group and not column.reader:
                raise Refused(
                    f"data.split: {key} holds {column.kind} values, but a split in time needs dates or numbers."
                )
            elif column.name == key and column.kind not in NUMERIC and (column.kind != "category" or not is_group):
                columns[index] = replace(column, kind="category" if is_group else "number")
                inputs = [name for name in inputs if name != key]
        return (
            table,
            columns,
            targets,
            {
                "targets": targets,
                "inputs": inputs,
                "identifiers": identifiers,
                "by_position": by_position(table, targets),
                "key": key,
            },
        )

    def _rows(
        self, store: Store, described: Field, targets: target.Targets, holdout: Holdout, request: Request
    ) -> dict[str, Rows]:
        key = store.roles["key"]
        if self.split.startswith("group:"):
            return holdout.by_group(store.values(key), request.seed)
        if self.split == "auto" and not holdout.fold and (holdout.val or holdout.test):
            dates = (each.name for each in store.columns if each.kind == "date" and each.reader != "clock")
            if key := next((name for name in dates if _is_ordered(store.values(name))), ""):
                request.notice(
                    f"The rows are ordered by {key}, so the latest are held out. data.split=random shuffles instead."
                )
        if key:
            return holdout.by_time(store.values(key))
        stratified = (
            described.classes and not described.multi_label and len(described.classes) <= _MOST_STRATIFIED_CLASSES
        )
        return holdout.random(len(store), request.seed, targets if stratified else None)


def _is_ordered(values: np.ndarray) -> bool:
    """Rising or falling throughout, and changing often enough for the held-out end to be a span of time."""
    rises = falls = 0
    last = np.empty(0)
    for piece in cache.in_pieces(values):
        known = np.concatenate([last, piece[~np.isnan(piece)]])
        rises, falls, last = (
            rises + int((np.diff(known) > 0).sum()),
            falls + int((np.diff(known) < 0).sum()),
            known[-1:],
        )
        if rises and falls:
            return False
    return rises + falls >= 10


def _tell_of_dropped_rows(store: Store, paths: Sequence[Path], request: Request) -> None:
    if not len(store):
        raise Refused(f"No row of {abridge(paths, 2)} has a target.")
    if store.dropped:
        request.notice(
            f"Left out {store.dropped:,} of {store.dropped + len(store):,} rows in {paths[0].name}, which have no "
            "target."
        )
