"""`data=table`: rows in CSV, Parquet, JSON Lines or a spreadsheet, each encoded as one vector."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer.data import cache
from trainer.data.batch import Batch
from trainer.data.encoders import table_checks, table_features, table_target
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.table import TableEncoder
from trainer.data.encoders.table_target import Targets
from trainer.data.encoders.table_vectors import Vectors
from trainer.data.encoders.target_means import TargetMeans
from trainer.data.encoders.targets import with_statistics
from trainer.data.loading.gathered import GatheredSplit, present
from trainer.data.loading.order import Rows
from trainer.data.loading.rows import checked_weights
from trainer.data.readers import files
from trainer.data.readers.table.cells import as_texts
from trainer.data.readers.table.columns import NUMERIC, STORED, Column
from trainer.data.readers.table.layout import name_key
from trainer.data.readers.table.reading import TableKeys, survey_like
from trainer.data.readers.table.row_digests import row_digests
from trainer.data.readers.table.shards import Shards, list_files
from trainer.data.readers.table.store import Selection, Store, cached_store, stores_in_passing
from trainer.data.seen_rows import Digests, SeenRows
from trainer.data.source import Data, Epoch, Inputs, Request, Source, Split
from trainer.data.splitting import Holdout
from trainer.errors import Refused, abridge
from trainer.schema import Field, Schema

_VALUES_AT_ONCE = 1 << 22  # in the vectors that are predicted together


class TableSplit(GatheredSplit):
    def __init__(self, vectors: Vectors, targets: Targets, rows: Rows, input_names: list[str]) -> None:
        super().__init__(rows, list(vectors.store.arrays.values()), vectors.vectorizer.width)
        self.vectors, self.targets, self.input_names = vectors, targets, input_names

    def digests(self) -> Digests:
        return row_digests(self.vectors.store, self.input_names, self.targets)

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
        paths = {split: list_files(given) for split, given in files.split_paths(request.config).items()}
        earlier = request.encoder if isinstance(request.encoder, TableEncoder) else None
        store = self._training_store(paths["train"], earlier, request)
        _tell_of_dropped_rows(store, paths["train"], request)
        inputs = _input_names(store, earlier)
        target = table_target.describe(store, request, self.labels)
        targets = table_target.reader(store, target, self.labels, "data.path")
        all_targets = cache.sparingly(targets, store.arrays.values())

        holdout = Holdout.of(request.config, set(paths), val=0.1, test=0.1)
        seen = SeenRows(request.earlier_rows, request.notice)
        rows = self._split_rows(store, inputs, target, all_targets, holdout, seen, request)
        target = with_statistics(target, all_targets, rows["train"])
        target = table_target.with_shape(target, store, rows["train"], earlier.target if earlier else None)
        remarks = [*table_checks.odd_classes(store, target, len(rows["train"]), self.labels)]
        for remark in (*remarks, *table_checks.overflowing(store)):
            request.notice(remark)

        means = TargetMeans(store, rows["train"], target, all_targets)
        encoder = self._fit(store, rows["train"], target, means, earlier)
        training, held_out = Vectors(encoder.vectorizer, store, means), Vectors(encoder.vectorizer, store)
        splits = {
            name: TableSplit(training if name == "train" else held_out, targets, chosen, inputs)
            for name, chosen in rows.items()
        }
        if weights := store.roles["weights"]:
            splits["train"].weights = checked_weights(store.values(weights), f"the column {weights}")
        for name in [name for name in paths if name != "train"]:
            splits[name] = split = self.labelled(paths[name], encoder.schema, encoder, request)
            split.keep(seen.unseen(name, split.size, split.digests))

        uses = {store.roles["key"]: "split", store.roles["weights"]: "weight"} | dict.fromkeys(inputs, "input")
        details = store.details(uses | dict.fromkeys(target.columns, "target"))
        by_name: dict[str, Split] = dict(splits)
        return Data(encoder.schema, by_name, files.fingerprints(paths), encoder=encoder, details=details, seen=seen)

    def labelled(self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request) -> TableSplit:
        assert isinstance(encoder, TableEncoder)
        paths, known = list_files(paths), [*encoder.input_columns, *encoder.target_columns]
        store = self.store_like(paths, known, encoder.target.columns, encoder.headerless, request)
        _tell_of_dropped_rows(store, paths, request)
        targets = table_target.reader(store, encoder.target, self.labels, abridge(paths, 2))
        vectors, novelty = Vectors(encoder.vectorizer, store), table_checks.Novelty(encoder.vectorizer)
        novelty.add(vectors)
        remarks = [*table_checks.odd_classes(store, encoder.target, 0, self.labels), *novelty.notices()]
        for remark in remarks:
            request.notice(f"{paths[0].name}: {remark}")
        return TableSplit(vectors, targets, np.arange(len(store)), [column.name for column in encoder.input_columns])

    def unlabelled(
        self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request
    ) -> Iterator[Inputs]:
        assert isinstance(encoder, TableEncoder)
        table = self.open_like(list_files(paths), encoder.input_columns, encoder.headerless, request)
        for remark in table.notices():
            request.notice(remark)
        names_here = set(map(name_key, table.names))
        identifiers = [name for name in encoder.identifiers if name_key(name) in names_here]
        table.carried = list(dict.fromkeys(table.find(name, "keep") for name in (*identifiers, *request.keep)))
        novelty = table_checks.Novelty(encoder.vectorizer)
        with suppress(GeneratorExit):  # a caller that wants only the first rows still hears of those
            for store in stores_in_passing(survey_like(table, encoder.input_columns)):
                vectors = Vectors(encoder.vectorizer, store)
                novelty.add(vectors)
                yield from _as_inputs(vectors)
        for remark in novelty.notices():
            request.notice(remark)

    def _training_store(self, paths: list[Path], earlier: TableEncoder | None, request: Request) -> Store:
        """The training files, with the columns of an `earlier` encoder in the kinds that it had them in."""

        def read(known: Sequence[Column]) -> Store:
            options = [asdict(self), request.target_kind, _weights_column(request), known]
            return cached_store(paths, options, request, lambda: self._select(paths, known, request))

        if not earlier:
            return read(())
        keys = {name_key(self.split.partition(":")[2]), name_key(_weights_column(request))}  # stored for their roles
        identifiers = [Column(name, "identifier") for name in earlier.identifiers if name_key(name) not in keys]
        known = [*earlier.input_columns, *identifiers, *earlier.target_columns]
        # Left to themselves, the same files mostly come out the same, and are in the cache in that form.
        with suppress(Refused):
            store = read(())
            found = {column.name: (column.kind, column.unit) for column in store.columns}
            widths = {column.name: column.width for column in store.columns}
            is_same = all(found.get(column.name) in (None, (column.kind, column.unit)) for column in known)
            if is_same and all(widths.get(column.name, column.width) >= column.width for column in known):
                return store
        return read(known)

    def _select(self, paths: list[Path], known: Sequence[Column], request: Request) -> Selection:
        """Give each column its role, and the kind that it is stored as for that role."""
        how, _, key = self.split.partition(":")
        if how not in (("time", "group") if key else ("auto", "random")):
            raise Refused(f"data.split: expected random, time:COLUMN or group:COLUMN, got {self.split!r}.")
        if not self.target:
            names = abridge(Shards.open(paths, self, ()).names, 30)
            raise Refused(f"data.target needs a value: the column to predict. {paths[0].name} has {names}.")
        weights = _weights_column(request)
        if weights:
            Shards.open(paths[:1], self, [*self.target, weights]).find(weights, "data.weights")
        selection = self.survey(paths, request, list(filter(None, (key, weights))), as_features=True, known=known)
        table, targets = selection.table, selection.required
        key = key and table.find(key, "data.split")
        weights = weights and table.find(weights, "data.weights")

        unused = {*targets, weights, *(table.find(name, "data.ignore") for name in self.ignore)}
        if how == "group":
            unused.add(key)
        others = [column for column in selection.columns if column.name not in targets]
        inputs = [column.name for column in others if column.kind in STORED and column.name not in unused]
        if not inputs:
            found = abridge(f"{column.name} ({column.kind})" for column in others) or "no other"
            raise Refused(f"There is no column to learn from: the table has {found}. data.types can change a kind.")
        identifiers = [column.name for column in others if column.kind == "identifier"]
        forced_classes = {table.find(name, "data.types") for name, kind in self.types.items() if kind == "category"}

        def as_stored(column: Column) -> Column:
            if column.name in targets and column.name not in forced_classes:
                return table_target.as_target(column, request.target_kind, len(targets) == 1)
            if column.name == weights:
                return _as_weights(column)
            return _as_split_key(column, how) if column.name == key else column

        roles = {"targets": targets, "inputs": inputs, "identifiers": identifiers, "key": key, "weights": weights}
        return replace(selection, columns=list(map(as_stored, selection.columns)), roles=selection.roles | roles)

    def _split_rows(
        self,
        store: Store,
        inputs: list[str],
        target: Field,
        targets: Targets,
        holdout: Holdout,
        seen: SeenRows,
        request: Request,
    ) -> dict[str, Rows]:
        """The rows of each split: by group, in time, or at random."""
        digests = partial(row_digests, store, inputs, targets)
        nbytes = sum(array.nbytes for array in store.arrays.values())
        key = store.roles["key"]
        if self.split.startswith("group:"):
            return seen.follow(holdout.by_group(store.values(key)), digests, nbytes, groups=store.values(key))
        if self.split == "auto" and not holdout.fold and holdout.lasting:
            dates = (column.name for column in store.columns if column.kind == "date" and column.reader != "clock")
            if key := next((name for name in dates if _is_ordered(store.values(name))), ""):
                request.notice(
                    f"The rows are ordered by {key}, so the latest are held out. data.split=random shuffles instead."
                )
        if key:
            return seen.follow(holdout.by_time(store.values(key)), digests, nbytes)
        rows = holdout.random(len(store), targets if target.dtype == "int64" else None)
        if self.split == "auto" and len(rows) > 1:
            for remark in table_checks.repeated_entities(store, targets):
                request.notice(remark)
        return seen.follow(rows, digests, nbytes, holdout.lasting)

    def _fit(
        self, store: Store, rows: Rows, target: Field, means: TargetMeans, earlier: TableEncoder | None
    ) -> TableEncoder:
        """An encoder for these training rows. An `earlier` run's features are kept as they are."""
        columns = {column.name: column for column in store.columns}
        inputs = [columns[name] for name in store.roles["inputs"]]
        targets = [columns[name] for name in target.columns]
        return TableEncoder(
            target=target,
            features=earlier.features if earlier else table_features.fit(store, inputs, rows, means),
            target_columns=[Column(column.name, column.kind, column.habit, unit=column.unit) for column in targets],
            identifiers=store.roles["identifiers"],
            headerless=store.headerless,
            missing=self.missing or [],
        )


def _as_inputs(vectors: Vectors) -> Iterator[Inputs]:
    """Every row of the store, some at a time, beside the cells that it carries."""
    store, stride = vectors.store, max(1, _VALUES_AT_ONCE // vectors.vectorizer.width)
    carried = {name: as_texts(cells) if cells.type.num_fields else cells for name, cells in store.carried.items()}
    for start in range(0, len(store), stride):
        inputs = torch.from_numpy(vectors(np.arange(start, min(start + stride, len(store)))))
        beside = {name: cells[start : start + stride] for name, cells in carried.items()}
        yield Inputs(Batch(inputs, None, len(inputs)), beside)


def _weights_column(request: Request) -> str:
    return "" if request.config.weights in (None, "balanced") else str(request.config.weights)


def _input_names(store: Store, earlier: TableEncoder | None) -> list[str]:
    """The columns that the model reads: an earlier run's, which this table must have, or else all that are usable."""
    if not earlier:
        return store.roles["inputs"]
    names = [column.name for column in earlier.input_columns]
    usable = set(store.roles["inputs"])
    if lacking := [name for name in names if name not in usable]:
        raise Refused(f"The earlier run read columns that this table lacks, or uses otherwise: {abridge(lacking)}.")
    return names


def _as_split_key(column: Column, how: str) -> Column:
    if how == "group":
        return replace(column, kind="category", width=1)
    if not column.reader:
        raise Refused(
            f"data.split: {column.name} holds {column.kind} values, but a split in time needs dates or numbers."
        )
    return column if column.kind in NUMERIC else replace(column, kind="number")


def _as_weights(column: Column) -> Column:
    if not column.holds_numbers:
        raise Refused(f"data.weights: {column.name} holds {column.kind} values, not numbers.")
    return replace(column, kind="number")


def _is_ordered(values: np.ndarray) -> bool:
    """Whether the values rise or fall throughout, and change often enough for the held-out end to be a span of time."""
    rises = falls = 0
    last = np.empty(0)
    for piece in cache.in_pieces(values):
        known = np.concatenate([last, piece[~np.isnan(piece)]])
        steps, last = np.diff(known), known[-1:]
        rises += int((steps > 0).sum())
        falls += int((steps < 0).sum())
        if rises and falls:
            return False
    return rises + falls >= 10


def _tell_of_dropped_rows(store: Store, paths: Sequence[Path], request: Request) -> None:
    if not len(store):
        raise Refused(f"No row of {abridge(paths, 2)} has a target.")
    if store.dropped:
        share = f"{store.dropped:,} of {store.dropped + len(store):,} rows"
        request.notice(f"Left out {share} in {paths[0].name}, which have no target.")
