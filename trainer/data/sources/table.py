"""`data=table`: rows in CSV, Parquet, JSON Lines or a spreadsheet, each encoded as one vector."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer.data import cache
from trainer.data.batch import Batch
from trainer.data.encoders import table_features, table_target
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.table import TableEncoder
from trainer.data.encoders.targets import with_statistics
from trainer.data.loading.gathered import GatheredSplit, present
from trainer.data.loading.order import Rows
from trainer.data.readers import files
from trainer.data.readers.table.columns import NUMERIC, Column
from trainer.data.readers.table.layout import name_key
from trainer.data.readers.table.reading import TableKeys
from trainer.data.readers.table.row_digests import row_digests
from trainer.data.readers.table.shards import Shards, list_files
from trainer.data.readers.table.store import Selection, Store, cached_store, stores_in_passing
from trainer.data.seen_rows import SeenRows
from trainer.data.source import Data, Epoch, Inputs, Request, Source, Split
from trainer.data.splitting import Holdout
from trainer.errors import Refused, abridge
from trainer.schema import Field, Schema

_USED = (*NUMERIC, "category", "text")


class TableSplit(GatheredSplit):
    def __init__(self, store: Store, encoder: TableEncoder, targets: table_target.Targets, rows: Rows) -> None:
        super().__init__(rows, list(store.arrays.values()), encoder.vectorizer.width)
        self.vectors, self.targets = encoder.vectorizer.over(store), targets
        self.digests = partial(row_digests, store, [feature.name for feature in encoder.features], targets)

    def gather(self, rows: Rows, epoch: Epoch) -> tuple[list[Tensor], Tensor]:
        assert epoch.schema.target
        targets = present(torch.from_numpy(self.targets(rows)), epoch.schema.target, epoch.dtype)
        return [torch.from_numpy(self.vectors(rows)).to(epoch.dtype)], targets


@dataclass
class Table(TableKeys, Source):
    split: str = "auto"  # `random`, `time:COLUMN` or `group:COLUMN`. `auto` is in time for rows in order of date.
    labels: dict[str, str] = field(default_factory=dict)  # Renames labels, as in `{theirs: ours}`.

    has_columns = True

    def load(self, request: Request) -> Data:
        paths = {split: list_files(each) for split, each in files.split_paths(request.config).items()}
        train = paths["train"]
        store = cached_store(train, [asdict(self), request.target_kind], request, lambda: self._select(train, request))
        _tell_of_dropped_rows(store, train, request)
        described = table_target.describe(store, store.roles["targets"], request.target_kind, self.labels)
        targets = table_target.encoder(store, described, self.labels, "data.path")
        surveyed = cache.sparingly(targets, store.arrays.values())
        holdout = Holdout.of(request.config, set(paths), val=0.1, test=0.1)
        rows, is_random = self._rows(store, holdout, surveyed if described.dtype == "int64" else None, request)
        seen = SeenRows(request.earlier_rows, request.notice)
        rows = seen.follow(
            rows,
            partial(row_digests, store, _input_names(store, request.encoder), targets),
            sum(array.nbytes for array in store.arrays.values()),
            lasting=holdout.lasting if is_random else (),
            groups=store.values(store.roles["key"]) if self.split.startswith("group:") else None,
        )

        described = with_statistics(described, surveyed, rows["train"])
        _tell_of_rare_classes(described, len(rows["train"]), request)
        encoder = self._fit(store, rows["train"], described, request.encoder)
        schema = encoder.schema
        splits: dict[str, Split] = {name: TableSplit(store, encoder, targets, chosen) for name, chosen in rows.items()}
        for name in paths:
            if name != "train":
                splits[name] = split = self.labelled(paths[name], schema, encoder, request)
                split.keep(seen.unseen(name, split.size, split.digests))
        uses = {store.roles["key"]: "split"} | dict.fromkeys(store.roles["inputs"], "input")
        details = store.details(uses | dict.fromkeys(store.roles["targets"], "target"))
        return Data(schema, splits, files.fingerprints(paths), encoder=encoder, details=details, seen=seen)

    def labelled(self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request) -> TableSplit:
        assert isinstance(encoder, TableEncoder)
        paths, known = list_files(paths), [*encoder.input_columns, *encoder.target_columns]
        store = self.store_like(paths, known, encoder.target.columns, encoder.headerless, request)
        _tell_of_dropped_rows(store, paths, request)
        targets = table_target.encoder(store, encoder.target, self.labels, abridge(paths, 2))
        return TableSplit(store, encoder, targets, np.arange(len(store)))

    def unlabelled(
        self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request
    ) -> Iterator[Inputs]:
        assert isinstance(encoder, TableEncoder)
        selection = self.survey_like(list_files(paths), encoder.input_columns, encoder.headerless, request)
        table, names_here = selection.table, set(map(name_key, selection.table.names))
        identifiers = [name for name in encoder.identifiers if name_key(name) in names_here]
        carried = list(dict.fromkeys(table.find(name, "keep") for name in (*identifiers, *request.keep)))
        carried_chunks = table.chunks(carried) if carried else repeat([])
        for store, cells in zip(stores_in_passing(selection), carried_chunks, strict=False):
            vectors_of = encoder.vectorizer.over(store)
            stride = max(1, 2**22 // encoder.vectorizer.width)
            for start in range(0, len(store), stride):
                vectors = torch.from_numpy(vectors_of(np.arange(start, min(start + stride, len(store)))))
                beside = {name: column[start : start + stride] for name, column in zip(carried, cells, strict=True)}
                yield Inputs(Batch(vectors, None, len(vectors)), beside)

    def _select(self, paths: list[Path], request: Request) -> Selection:
        """Give each column its part, and the kind that it is stored as for that part."""
        how, _, key = self.split.partition(":")
        if how not in (("time", "group") if key else ("auto", "random")):
            raise Refused(f"data.split: expected random, time:COLUMN or group:COLUMN, got {self.split!r}.")
        if not self.target:
            names = abridge(Shards.open(paths, self, ()).names, 30)
            raise Refused(f"data.target needs a value: the column to predict. {paths[0].name} has {names}.")
        selection = self.survey(paths, request, also=[key] if key else [])
        table, targets = selection.table, selection.required
        key = table.find(key, "data.split") if key else ""
        unused = {*targets, *(table.find(each, "data.ignore") for each in self.ignore), *[key] * (how == "group")}
        others = [each for each in selection.columns if each.name not in targets]
        if not (inputs := [each.name for each in others if each.kind in _USED and each.name not in unused]):
            found = abridge(f"{each.name} ({each.kind})" for each in others) or "no other"
            raise Refused(f"There is no column to learn from: the table has {found}. data.types can change a kind.")
        identifiers = [each.name for each in others if each.kind == "identifier"]
        forced_classes = {table.find(name, "data.types") for name, kind in self.types.items() if kind == "category"}

        def as_stored(column: Column) -> Column:
            if column.name in targets and column.name not in forced_classes:
                return table_target.as_target(column, request.target_kind, len(targets) == 1)
            return _as_split_key(column, how) if column.name == key else column

        columns = list(map(as_stored, selection.columns))
        roles = {"targets": targets, "inputs": inputs, "identifiers": identifiers, "key": key}
        return replace(selection, columns=columns, roles=selection.roles | roles)

    def _fit(self, store: Store, rows: Rows, target: Field, earlier: Encoder | None) -> TableEncoder:
        """An encoder for these training rows. An `earlier` run's features are kept as they are."""
        by_name = {column.name: column for column in store.columns}
        inputs = [by_name[name] for name in store.roles["inputs"]]
        features = earlier.features if isinstance(earlier, TableEncoder) else table_features.fit(store, inputs, rows)
        return TableEncoder(
            target=target,
            features=features,
            target_columns=[Column(name, by_name[name].kind, by_name[name].habit) for name in target.columns],
            identifiers=store.roles["identifiers"],
            headerless=store.headerless,
            missing=self.missing or [],
        )

    def _rows(
        self, store: Store, holdout: Holdout, labels: table_target.Targets | None, request: Request
    ) -> tuple[dict[str, Rows], bool]:
        """The rows of each split, and whether each row was dealt at random."""
        key = store.roles["key"]
        if self.split.startswith("group:"):
            return holdout.by_group(store.values(key)), False
        if self.split == "auto" and not holdout.fold and (holdout.val or holdout.test):
            dates = (each.name for each in store.columns if each.kind == "date" and each.reader != "clock")
            if key := next((name for name in dates if _is_ordered(store.values(name))), ""):
                request.notice(
                    f"The rows are ordered by {key}, so the latest are held out. data.split=random shuffles instead."
                )
        return (holdout.by_time(store.values(key)), False) if key else (holdout.random(len(store), labels), True)


def _input_names(store: Store, earlier: Encoder | None) -> list[str]:
    """The columns that the model reads: an earlier run's, which this table must have, or else all that are usable."""
    if not isinstance(earlier, TableEncoder):
        return store.roles["inputs"]
    kinds = {column.name: column.kind for column in store.columns if column.name in store.roles["inputs"]}
    if lacking := [feature.name for feature in earlier.features if kinds.get(feature.name) != feature.kind]:
        raise Refused(
            f"The earlier run had columns that this table lacks, or holds in another kind: {abridge(lacking)}."
        )
    return [feature.name for feature in earlier.features]


def _as_split_key(column: Column, how: str) -> Column:
    if how == "group":
        return replace(column, kind="category")
    if not column.reader or column.kind == "category":
        raise Refused(
            f"data.split: {column.name} holds {column.kind} values, but a split in time needs dates or numbers."
        )
    return column if column.kind in NUMERIC else replace(column, kind="number")


def _tell_of_rare_classes(described: Field, rows: int, request: Request) -> None:
    shares = zip(described.classes or (), described.mean, strict=False)
    if not described.multi_label and (rare := [label for label, share in shares if round(share * rows) < 3]):
        request.notice(f"These classes have under three training rows. Are they misspelt? {abridge(map(repr, rare))}")


def _is_ordered(values: np.ndarray) -> bool:
    """Rising or falling throughout, and changing often enough for the held-out end to be a span of time."""
    rises = falls = 0
    last = np.empty(0)
    for piece in cache.in_pieces(values):
        known = np.concatenate([last, piece[~np.isnan(piece)]])
        steps, last = np.diff(known), known[-1:]
        rises, falls = rises + int((steps > 0).sum()), falls + int((steps < 0).sum())
        if rises and falls:
            return False
    return rises + falls >= 10


def _tell_of_dropped_rows(store: Store, paths: Sequence[Path], request: Request) -> None:
    if not len(store):
        raise Refused(f"No row of {abridge(paths, 2)} has a target.")
    if store.dropped:
        share = f"{store.dropped:,} of {store.dropped + len(store):,} rows"
        request.notice(f"Left out {share} in {paths[0].name}, which have no target.")
