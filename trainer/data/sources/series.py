"""`data=series`: windows over a table in time order, each with a context to read and a horizon to forecast."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainer.config.settings import Count, Index
from trainer.data import cache
from trainer.data.batch import Batch, Padded
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.next_times import times_after
from trainer.data.encoders.series import SeriesEncoder
from trainer.data.loading.gathered import GatheredSplit
from trainer.data.loading.order import Rows
from trainer.data.readers import files
from trainer.data.readers.table.columns import Column
from trainer.data.readers.table.reading import TableKeys
from trainer.data.readers.table.shards import list_files
from trainer.data.readers.table.store import Selection, Store, cached_store
from trainer.data.source import Data, Epoch, Inputs, Request, Source, Split
from trainer.data.splitting import Holdout
from trainer.errors import Refused, abridge
from trainer.schema import Field, Schema

_LONGEST_DEFAULT_HORIZON = 96


class SeriesSplit(GatheredSplit):
    """The windows whose horizons lie from `start` to `stop`. Their contexts may reach back before `start`."""

    def __init__(self, series: cache.Entry, encoder: SeriesEncoder, start: int, stop: int, where: str) -> None:
        self.encoder = encoder
        self.context, self.horizon = encoder.input.shape[0] or 0, encoder.target.shape[0] or 0
        first = max(start, self.context)
        if stop - self.horizon < first:
            raise Refused(
                f"{where} has {stop - start:,} rows, too few for data.context={self.context} and "
                f"data.horizon={self.horizon}."
            )
        self.filled, self.known = series.arrays["filled"], series.arrays["known"]
        self.targets = [encoder.input.columns.index(name) for name in encoder.target.columns]
        self.has_gaps = any(series.notes["gaps"][place] for place in self.targets)
        width = (self.context + self.horizon) * self.filled.shape[1]
        super().__init__(np.arange(first, stop - self.horizon + 1, dtype=np.int32), [self.filled, self.known], width)

    def gather(self, rows: Rows, epoch: Epoch) -> tuple[list[Any], Any]:
        past, future = rows[:, None] + np.arange(-self.context, 0), rows[:, None] + np.arange(self.horizon)
        target: Any = torch.from_numpy(self.filled.take(future, axis=0)[..., self.targets]).to(epoch.dtype)
        if self.has_gaps:  # a value that was never measured is not scored
            target = Padded(target.nan_to_num(), torch.from_numpy(self.known.take(future, axis=0)[..., self.targets]))
        return [self.encoder.encode(self.filled.take(past, axis=0)).to(epoch.dtype)], target


@dataclass
class Series(TableKeys, Source):
    time: int | str | None = None  # The column of times. By default the first of dates, or else the order of the rows.
    context: Count | None = None  # Steps that the model reads. By default 336, or fewer for a short series.
    horizon: Count | None = None  # Steps that it forecasts. By default 96, or fewer for a short series.
    split_rows: tuple[Count, Index, Index] | None = None  # Rows to train, validate and test, in place of fractions.

    def load(self, request: Request) -> Data:
        paths = {split: list_files(each) for split, each in files.split_paths(request.config).items()}
        options = asdict(replace(self, context=None, horizon=None, split_rows=None))
        store = cached_store(paths["train"], options, request, lambda: self._select(paths["train"], request))
        roles, names = store.roles, store.roles["inputs"]
        series = _in_time_order(store, roles["times"], names, paths["train"], options, request)
        spans = self._spans(len(store), Holdout.of(request.config, set(paths), val=0.1, test=0.2))
        shortest = min(stop - start for start, stop in spans.values())
        horizon = self.horizon or max(1, min(_LONGEST_DEFAULT_HORIZON, len(store) // 12, shortest))
        context = self.context or max(1, min(max(7 * horizon // 2, 24), (spans["train"][1] - horizon) // 3))

        mean, scale = _moments(series.arrays["filled"][: spans["train"][1]])

        def window(length: int, columns: list[str]) -> Field:
            means, scales = (tuple(each[names.index(name)] for name in columns) for each in (mean, scale))
            field = Field(("time", "features"), (length, len(columns)), "float32", columns=tuple(columns))
            return replace(field, mean=means, scale=scales)

        encoder = SeriesEncoder(
            input=window(context, names),
            target=window(horizon, roles["targets"]),
            times=roles["times"],
            columns=[Column(**column) for column in roles["columns"]],
            headerless=store.headerless,
        )
        schema = encoder.schema
        splits = {
            name: self.labelled(each, schema, encoder, request) for name, each in paths.items() if name != "train"
        }
        splits |= {name: SeriesSplit(series, encoder, *span, f"The {name} split") for name, span in spans.items()}
        uses = {name: use for use in ("input", "target", "time") for name in roles[f"{use}s"]}
        return Data(schema, splits, files.fingerprints(paths), encoder=encoder, details=store.details(uses))

    def labelled(self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request) -> Split:
        assert isinstance(encoder, SeriesEncoder)
        series = self._other_file(paths, encoder, request)
        return SeriesSplit(series, encoder, 0, len(series.arrays["filled"]), abridge(paths))

    def unlabelled(
        self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request
    ) -> Iterator[Inputs]:
        """One window, from the end of the file, with the times that its forecast is for."""
        assert isinstance(encoder, SeriesEncoder)
        series = self._other_file(paths, encoder, request)
        context, horizon = encoder.input.shape[0] or 0, encoder.target.shape[0] or 0
        if len(filled := series.arrays["filled"]) < context:
            raise Refused(f"{abridge(paths)} has {len(filled):,} rows, but the model reads the last {context}.")
        clock = next((column for column in encoder.columns if column.name in encoder.times[:1]), None)
        if clock:
            later = {clock.name: times_after(np.array(series.notes["last_times"]), horizon, clock.kind == "date")}
        else:
            later = {"step": list(range(1, horizon + 1))}
        yield Inputs(Batch(encoder.encode(filled[None, -context:]), None, 1), later)

    def _other_file(self, paths: Sequence[Path], encoder: SeriesEncoder, request: Request) -> cache.Entry:
        paths, known = list_files(paths), encoder.columns
        store = self.store_like(paths, known, encoder.times, encoder.headerless, request)
        return _in_time_order(store, encoder.times, encoder.input.columns, paths, [asdict(self), known], request)

    def _select(self, paths: list[Path], request: Request) -> Selection:
        selection = self.survey(paths, request, also=[] if self.time is None else [str(self.time)])
        table, columns, targets = selection.table, selection.columns, selection.required
        dates = [each.name for each in columns if each.kind == "date" and each.reader != "clock"]
        times = dates[:1] if self.time is None else [table.find(self.time, "data.time")]
        # A date in one column and the time of day in another make one moment.
        times += [each.name for each in columns if each.reader == "clock" and times and times[0] in dates][:1]
        for index, column in enumerate(columns):
            key = "data.time" if column.name in times else "data.target" if column.name in targets else None
            if key and (not column.reader or (column.name in targets and column.kind == "date")):
                raise Refused(f"{key}: {column.name} holds {column.kind} values, not numbers.")
            if key and column.kind != "date":
                columns[index] = replace(column, kind="boolean" if column.kind == "boolean" else "number")
            elif column.kind in ("category", "text"):
                columns[index] = replace(column, kind="words")  # which are not stored
        inputs = [each.name for each in columns if each.kind in ("number", "boolean") and each.name not in times]
        if not inputs or set(targets) & set(times):
            raise Refused(f"{paths[0]} has no column of numbers to forecast, besides its time.")
        used = {*times, *inputs}
        known = [asdict(Column(each.name, each.kind, each.habit)) for each in columns if each.name in used]
        roles = {"times": times, "inputs": inputs, "targets": targets or inputs, "columns": known}
        return Selection(table, columns, times, selection.roles | roles)

    def _spans(self, size: int, holdout: Holdout) -> dict[str, tuple[int, int]]:
        if not self.split_rows:
            return holdout.in_order(size)
        holdout.refuse_folds()
        if sum(self.split_rows) > size:
            raise Refused(f"data.split_rows adds up to {sum(self.split_rows):,}, but there are {size:,} rows.")
        spans = zip(("train", "val", "test"), pairwise([0, *accumulate(self.split_rows)]), strict=True)
        return {name: span for name, span in spans if span[1] > span[0]}


def _in_time_order(
    store: Store,
    time_columns: Sequence[str],
    inputs: Sequence[str],
    paths: Sequence[Path],
    options: Any,
    request: Request,
) -> cache.Entry:
    """The inputs in order, with each gap filled from the value before it, and which of the values were measured."""
    if store.dropped:
        request.notice(f"Left out {store.dropped:,} rows of {paths[0].name}, which have no time.")

    def decode(writer: cache.Writer) -> dict[str, Any]:
        parts = [np.concatenate(list(cache.in_pieces(store.values(name)))) for name in time_columns]
        times = sum(parts[1:], parts[0]) if parts else np.arange(len(store), dtype=np.float64)
        order = None if (times[1:] > times[:-1]).all() else np.argsort(times, kind="stable")
        times = times if order is None else times[order]
        repeats = int((times[1:] == times[:-1]).sum())
        if repeats > len(times) / 100 + 1:  # a few come from clocks that are put back in autumn
            raise Refused(
                f"{paths[0]}: {repeats:,} rows repeat the {time_columns[0]} of another, so this is not one series. "
                "Give each series a column of its own, or name the right column in data.time."
            )
        places, stride = [store.place(name) for name in inputs], max(1, 2**21 // len(store.columns))
        last, gaps = np.full((1, len(places)), np.nan), np.zeros(len(places), bool)
        for start in range(0, len(times), stride):
            rows = np.s_[start : start + stride] if order is None else order[start : start + stride]
            values = np.concatenate([last, store.arrays["numbers"][rows][:, places]])
            known = ~np.isnan(values)
            filled = values if known[1:].all() else _filled_from_above(values, known)
            writer.append("filled", filled[1:].astype(np.float32))
            writer.append("known", known[1:])
            last, gaps = filled[-1:], gaps | ~known[1:].all(0)
            cache.release(store.arrays.values())
        return {"gaps": gaps.tolist(), "last_times": times[-200:].tolist()}

    if not len(store):
        raise Refused(f"No row of {abridge(paths, 2)} has a time.")
    return cache.cached(abridge(paths, 2), [paths, "in time order", options], files.digest(paths), decode)


def _filled_from_above(values: NDArray[np.float64], known: NDArray[np.bool_]) -> NDArray[np.float64]:
    return np.take_along_axis(values, np.maximum.accumulate(known * np.arange(len(values))[:, None]), axis=0)


def _moments(values: NDArray[np.float32]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    sample = np.concatenate([piece[:: 1 + values.size // 4_000_000] for piece in cache.in_pieces(values)])
    masked = np.ma.masked_invalid(sample.astype(np.float64))
    return tuple(masked.mean(0).filled(0).tolist()), tuple(each or 1.0 for each in masked.std(0).filled(1).tolist())
