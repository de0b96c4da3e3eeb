"""`data=series`: windows over one series or many, each with a context to read and a horizon to forecast."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.settings import Auto, Count, Index, Positive
from trainer.data import cache
from trainer.data.batch import Batch
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.series import NAMED_INPUTS, SeriesEncoder, Windows
from trainer.data.encoders.series_fitting import Wishes, fit_encoder
from trainer.data.encoders.series_statistics import error_scales
from trainer.data.loading.windows import MOST_WINDOWS, Span, WindowSplit, sample_of
from trainer.data.readers import files
from trainer.data.readers.series.columns import MOST_WORDS, Named, as_stored, find_layout
from trainer.data.readers.series.frequency import Frequency
from trainer.data.readers.series.grid import Grid, Layout, Steps
from trainer.data.readers.series.gridding import cached_grid
from trainer.data.readers.series.times import are_dates, spell_times
from trainer.data.readers.table.reading import TableKeys
from trainer.data.readers.table.shards import list_files
from trainer.data.readers.table.store import Selection, Store, cached_store
from trainer.data.source import Data, Inputs, Request, Source, Split
from trainer.data.splitting import Holdout
from trainer.errors import Refused, abridge
from trainer.schema import Schema

_NOT_FOR_READING = ("frequency", "season", "context", "horizon", "split_rows", "refit")
_LONG_SERIES = 5_000  # steps. A model that reads the latest values gains little from also training on them.
_VALUES_PER_FORECAST = 4_000_000  # in the inputs of the series that are forecast at once


@dataclass
class Series(TableKeys, Source):
    time: list[int | str] = field(default_factory=list)  # The column(s) of time. By default found, or else row order.
    id: list[int | str] | None = None  # The column(s) that tell the series of a long file apart. By default found.
    known: list[int | str] = field(default_factory=list)  # Columns whose future is given, in rows with no target.
    frequency: Positive | str | None = None  # The step: `15min`, `day`, `month`... or `rows`. By default found.
    season: Count | None = None  # The steps after which a pattern repeats; 1 for none. By default found.
    context: Count | None = None  # Steps that the model reads. By default five seasons or 3.5 horizons, up to 336.
    horizon: Count | None = None  # Steps that it forecasts. By default a twelfth of a series, up to 96.
    split_rows: tuple[Count, Index, Index] | None = None  # Steps to train, validate and test, in place of fractions.
    refit: bool | Auto = "auto"  # Train again on all rows once scored. `auto` does for `model=hybrid` on short series.

    def load(self, request: Request) -> Data:
        paths = {split: list_files(given) for split, given in files.split_paths(request.config).items()}
        options = {key: value for key, value in asdict(self).items() if key not in _NOT_FOR_READING}
        store = cached_store(paths["train"], options, request, lambda: self._select(paths["train"], request))
        named, arguments = Named(**store.roles["named"]), self._model_arguments(request)
        earlier = request.encoder if isinstance(request.encoder, SeriesEncoder) else None
        if earlier and self.frequency == "rows" and _can_read(store, earlier):
            layout = earlier.layout
        else:
            layout = self._layout(store, named, paths["train"], options, takes_words=bool(arguments))
        targets = named.targets or [name for name in layout.numbers if name not in named.known]
        if not targets:
            raise Refused(f"{paths['train'][0]} has no column of numbers to forecast, besides its time.")
        grid = cached_grid(store, layout, paths["train"], options, request.notice)

        wishes = Wishes(targets, named.known, arguments, self.context, self.horizon, self.season)
        earlier = earlier if earlier and earlier.layout == layout and wishes.are_met_by(earlier) else None
        ends = _ends(grid, earlier) if earlier else grid.measured_until(targets)
        firsts = grid.measured_from(grid.places(targets)) if arguments else grid.starts[:, None]
        spans = self._spans(grid, firsts, ends, Holdout.of(request.config, set(paths), val=0.1, test=0.2))
        encoder = earlier or fit_encoder(store, grid, spans, wishes)

        scales = error_scales(grid, grid.places(targets), spans["train"][1], encoder.target.season)
        splits: dict[str, Split] = {
            name: WindowSplit(grid, encoder, span, scales, name, f"The {name} split") for name, span in spans.items()
        }
        for name in sorted(paths.keys() - {"train"}):
            splits[name] = self.labelled(paths[name], encoder.schema, encoder, request)
        request.notice(_describe(grid, encoder))
        details = store.details(_uses(store, encoder, named.known, request))
        data = Data(encoder.schema, splits, files.fingerprints(paths), encoder=encoder, details=details)
        gains_from_refit = bool(arguments) and np.median(ends - grid.starts) < _LONG_SERIES
        refits = gains_from_refit if self.refit == "auto" else self.refit
        if refits and len(spans) > 1 and not request.config.limit:
            data.refit_splits = partial(_refit_splits, grid, encoder)
        return data

    def labelled(self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request) -> Split:
        assert isinstance(encoder, SeriesEncoder)
        grid = self._other_file(paths, encoder, request)
        scales = error_scales(grid, grid.places(encoder.target.columns), grid.stops, encoder.target.season)
        return WindowSplit(grid, encoder, (grid.starts, _ends(grid, encoder)), scales, "test", grid.name)

    def unlabelled(
        self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request
    ) -> Iterator[Inputs]:
        """The last window of each series, beside a row for each step of its forecast."""
        assert isinstance(encoder, SeriesEncoder)
        grid = self._other_file(paths, encoder, request)
        origins, count, horizon = _ends(grid, encoder), encoder.samples_per_origin, encoder.horizon
        _refuse_what_cannot_be_forecast(grid, encoder, origins)
        if encoder.series and (new := np.flatnonzero(grid.places_among(encoder.series) < 0).tolist()):
            names = abridge((f"({grid.spelt_ids(series)})" for series in new), 3)
            request.notice(f"These series were not in training, and are forecast as new ones: {names}.")
        width = count * sum(given.numel or 0 for given in schema.inputs.values())
        at_once = max(1, _VALUES_PER_FORECAST // width)
        for start in range(0, len(grid), at_once):
            series = np.arange(start, min(start + at_once, len(grid)))
            windows = Windows(grid, origins[series].repeat(count), np.tile(np.arange(count), len(series)))
            beside = _ids_and_times(grid, series, origins[series], horizon)
            yield Inputs(Batch(encoder.encode(windows), None, len(windows.origins)), beside)

    def _model_arguments(self, request: Request) -> list[str]:
        """The inputs that the model's `forward` asks for by name; none if it takes one tensor of all columns."""
        arguments = [name for name in NAMED_INPUTS if name in request.model_arguments]
        arguments = arguments if arguments[:2] == list(NAMED_INPUTS[:2]) else []
        if self.known and "known" not in arguments:
            raise Refused("data.known needs model=hybrid, or a model whose forward takes past, observed and known.")
        return arguments

    def _select(self, paths: list[Path], request: Request) -> Selection:
        selection = self.survey(paths, request, also=list(map(str, (*self.time, *(self.id or ()), *self.known))))

        def find(wanted: list[int | str], key: str) -> list[str]:
            return list(dict.fromkeys(selection.table.find(name, key) for name in wanted))

        named = Named(
            targets=selection.required,
            times=find(self.time, "data.time"),
            ids=None if self.id is None else find(self.id, "data.id"),
            known=find(self.known, "data.known"),
            inputs=[column.name for column in selection.columns if column.kind in ("number", "boolean")],
        )
        if both := set(named.targets) & {*named.times, *named.known}:
            raise Refused(f"{both.pop()} is in data.target, so it cannot be in data.time or data.known.")
        columns = [as_stored(column, named, selection.columns) for column in selection.columns]
        return Selection(selection.table, columns, [], selection.roles | {"named": asdict(named)})

    def _layout(self, store: Store, named: Named, paths: list[Path], options: Any, takes_words: bool) -> Layout:
        key = [paths, "layout", options, self.frequency, takes_words]
        found = cache.cached(
            abridge(paths, 2),
            key,
            files.digest(paths),
            lambda _: asdict(find_layout(store, named, self.frequency, takes_words)),
        ).notes
        return Layout(**found | {"frequency": Frequency(**found["frequency"])})

    def _other_file(self, paths: Sequence[Path], encoder: SeriesEncoder, request: Request) -> Grid:
        paths = list_files(paths)
        store = self.store_like(paths, encoder.columns, [], encoder.headerless, request)
        return cached_grid(store, encoder.layout, paths, [asdict(self), encoder.columns], request.notice)

    def _spans(self, grid: Grid, firsts: Steps, ends: Steps, holdout: Holdout) -> dict[str, Span]:
        """Every series gives up the same number of its last steps, so that series which end together split together.

        `firsts` is where each target of each series begins. The blanks before that are no part of any split's share.
        """
        holdout.refuse_folds()
        longest = int((ends - grid.starts).max())
        if self.split_rows:
            train, val, test = self.split_rows
            if train + val + test > longest:
                raise Refused(f"data.split_rows adds up to {train + val + test:,}, but there are {longest:,} steps.")
            unused = longest - train - val - test
            from_end = [longest, unused + val + test, unused + test, unused]
        else:
            lengths = (ends[:, None] - firsts).clip(min=0)
            held = [_steps_to_hold(lengths, share) for share in (holdout.val + holdout.test, holdout.test)]
            from_end = [longest, *held, 0]
        # `from_end` has where each split starts, and where the last one stops.
        bounds = [np.maximum(ends - steps, grid.starts) for steps in from_end]
        spans = {name: (bounds[place], bounds[place + 1]) for place, name in enumerate(("train", "val", "test"))}
        return {name: span for name, span in spans.items() if name == "train" or (span[1] > span[0]).any()}


def _refit_splits(grid: Grid, encoder: SeriesEncoder) -> dict[str, Split]:
    ends = _ends(grid, encoder)
    scales = error_scales(grid, grid.places(encoder.target.columns), ends, encoder.target.season)
    everything = WindowSplit(grid, encoder, (grid.starts, ends), scales, "train", grid.name)
    return {"train": everything, "val": everything.part(sample_of(everything.rows, MOST_WINDOWS["val"]))}


def _steps_to_hold(lengths: Steps, share: float) -> int:
    """How many steps from the end of each series make up this share of all."""
    wanted = round(int(lengths.sum()) * share)
    return bisect.bisect_left(range(lengths.max()), wanted, key=lambda steps: np.minimum(lengths, steps).sum())


def _ends(grid: Grid, encoder: SeriesEncoder) -> Steps:
    """Where each series' past ends."""
    return grid.measured_until(encoder.target.columns) if encoder.skips_blank_end else grid.stops


def _can_read(store: Store, encoder: SeriesEncoder) -> bool:
    """Whether an encoder of evenly spaced rows finds all its columns. It then keeps its own idea of which are times."""
    stored = {(column.name, column.kind) for column in store.columns}
    needed = {(column.name, column.kind) for column in encoder.columns}
    return encoder.layout.frequency.unit == "rows" and needed <= stored


def _ids_and_times(grid: Grid, series: Steps, origins: Steps, horizon: int) -> dict[str, list[Any]]:
    """The columns that go beside the forecasts of these series, with a row for each step."""
    ids = {name: [values[number] for number in series.repeat(horizon)] for name, values in grid.ids.items()}
    if not grid.layout.times:
        return ids | {"step": list(range(1, horizon + 1)) * len(series)}
    times = grid.times_at(series[:, None], origins[:, None] + np.arange(horizon))
    return ids | spell_times(times.ravel(), grid.layout.times)


def _refuse_what_cannot_be_forecast(grid: Grid, encoder: SeriesEncoder, origins: Steps) -> None:
    lengths = origins - grid.starts
    if not lengths.all():
        raise Refused(
            f"{grid.label(int(lengths.argmin()))} has no value of {abridge(encoder.target.columns)} to go on from."
        )
    if not encoder.target.own_scales and lengths.min() < encoder.context:
        raise Refused(f"{grid.name} has {lengths.min():,} steps, but the model reads the last {encoder.context}.")
    if encoder.known and encoder.known.columns:
        given = (grid.measured_until(encoder.known.columns) - origins).clip(min=0)
        if given.min() < encoder.horizon:
            raise Refused(
                f"data.known: {grid.label(int(given.argmin()))} gives {given.min()} of the {encoder.horizon} steps "
                f"ahead. Add a row for each, with the known columns filled and {abridge(encoder.target.columns)} blank."
            )


def _describe(grid: Grid, encoder: SeriesEncoder) -> str:
    layout, season = grid.layout, encoder.target.season
    if layout.ids:
        count = f"{len(grid):,} series by {' and '.join(layout.ids)}"
    else:
        count = (
            f"{encoder.samples_per_origin:,} series side by side" if encoder.samples_per_origin > 1 else "One series"
        )
    spacing = f"in steps of {layout.frequency}" if layout.times else "in the order of the rows"
    if layout.times and not are_dates(layout.times):
        spacing += f" of the plain numbers in {next(iter(layout.times))}"
    seasonality = f"a season of {season} steps" if season > 1 else "no season"
    return f"{count}, {spacing}, with {seasonality}."


def _uses(store: Store, encoder: SeriesEncoder, known: list[str], request: Request) -> dict[str, str]:
    """What each column is used for, to show. Tells of those that have too many words to be used."""
    layout = encoder.layout
    by_use = {
        "input": [*layout.numbers, *layout.categories],
        "known": known,
        "target": encoder.target.columns,
        "id": layout.ids,
        "time": layout.times,
    }
    uses = {name: use for use, names in by_use.items() for name in names}
    wordy = [name for name, words in store.vocabularies.items() if name not in uses and len(words) > MOST_WORDS]
    if wordy and encoder.arguments:
        request.notice(f"Left out {abridge(wordy)}: a column of words is an input only up to {MOST_WORDS} values.")
    return uses
