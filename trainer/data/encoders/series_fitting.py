"""Fit a `SeriesEncoder` to the training part of a grid."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from trainer.data.encoders import calendar
from trainer.data.encoders.series import SeriesEncoder
from trainer.data.encoders.series_statistics import (
    Scales,
    Values,
    find_season,
    follows_cycle,
    independent_series,
    moments,
    telling_lags,
    typical,
)
from trainer.data.readers.series.grid import Grid, Steps
from trainer.data.readers.table.columns import Column
from trainer.data.readers.table.store import Store
from trainer.errors import Refused
from trainer.schema import Field

_LONGEST_DEFAULT_HORIZON, _LONGEST_DEFAULT_CONTEXT = 96, 336
_MOST_STEPS = 20_000  # in a context or a horizon


@dataclass(frozen=True)
class Wishes:
    """What the config and the model ask for. None is left to the data."""

    targets: list[str]
    known: list[str]
    arguments: list[str]
    context: int | None
    horizon: int | None
    season: int | None

    def are_met_by(self, encoder: SeriesEncoder) -> bool:
        """Whether an earlier run's encoder can serve as it is."""
        sizes = ((self.context, encoder.context), (self.horizon, encoder.horizon), (self.season, encoder.target.season))
        known = encoder.known.columns if encoder.known else ()
        return (
            list(encoder.target.columns) == self.targets
            and list(known) == encoder.layout.columns_of(self.known)
            and bool(encoder.arguments) == bool(self.arguments)
            and all(wished in (None, size) for wished, size in sizes)
        )


def fit_encoder(store: Store, grid: Grid, spans: Mapping[str, tuple[Steps, Steps]], wishes: Wishes) -> SeriesEncoder:
    layout, stops = grid.layout, spans["train"][1]
    season = wishes.season or layout.frequency.natural_season() or _found_season(grid, wishes.targets, stops)
    horizon = wishes.horizon or _default_horizon(grid, spans, wishes)
    context = wishes.context or _default_context(grid, stops, horizon, season, bool(wishes.arguments))
    _refuse_huge_windows(context, horizon)
    if wishes.season and wishes.season > context:
        raise Refused(f"data.season={season} is longer than the {context} steps that are read. Raise data.context.")
    used = {*layout.times, *layout.ids, *layout.numbers, *layout.categories}
    past, future = _raw_window(context, layout.columns), _raw_window(horizon, wishes.targets)
    if len(grid) == 1 and not wishes.arguments:
        mean, spread = moments(grid, stops)
        past, future = (_standardised(field, grid.places(field.columns), mean, spread) for field in (past, future))
    encoder = SeriesEncoder(
        input=past,
        target=replace(future, season=season if season <= context else 1),
        layout=layout,
        columns=[Column(column.name, column.kind, column.habit) for column in store.columns if column.name in used],
        headerless=store.headerless,
        skips_blank_end=True,
    )
    return _for_one_target_at_a_time(encoder, grid, stops, wishes) if wishes.arguments else encoder


def _for_one_target_at_a_time(encoder: SeriesEncoder, grid: Grid, stops: Steps, wishes: Wishes) -> SeriesEncoder:
    """The encoder with the inputs that the model asks for by name."""
    layout, targets = grid.layout, grid.places(wishes.targets)
    lengths = (stops[:, None] - grid.measured_from(targets)).clip(min=0)
    context, horizon, season = encoder.context, encoder.horizon, encoder.target.season
    known_columns = layout.columns_of(wishes.known)
    other_columns = [name for name in layout.columns if name not in (*wishes.targets, *known_columns)]
    others = _covariates(grid, stops, targets, other_columns, season, lags=range(1, context + 1))
    known = _covariates(grid, stops, targets, known_columns, season, lags=range(context + 1))

    cycles, step_cycles = calendar.cycles_for(layout.frequency.seconds, int(lengths.max()))
    step_cycles = step_cycles if "known" in wishes.arguments else []
    # With a weight for each day, this cycle would be learnt by heart if there were nothing in it.
    if "day_of_month" in step_cycles and not follows_cycle(grid, targets, stops, season, "day_of_month"):
        step_cycles.remove("day_of_month")
    known_width = len(known_columns) + calendar.width(step_cycles)

    lacking = {"known": not known_width, "calendar": not cycles}
    unrelated = independent_series(grid, targets, stops, lag=season if season > 1 else horizon)
    return replace(
        encoder,
        input=_target_before(others, Scales.of(grid, targets, stops, 1), wishes.targets, context),
        target=replace(encoder.target, shape=(horizon, 1), mean=(0.0,), scale=(1.0,)),
        arguments=[name for name in wishes.arguments if not lacking.get(name)],
        known=replace(known, shape=(context + horizon, known_width)) if known_width else None,
        cycles=cycles,
        step_cycles=step_cycles,
        series=grid.keys(),
        independent_horizons=round(unrelated * float(lengths.mean()) / horizon, 1),
    )


def _covariates(grid: Grid, stops: Steps, targets: Steps, columns: list[str], season: int, lags: range) -> Field:
    """Raw columns, each with its mean, how much it varies within a series, and those of `lags` that tell of targets."""
    field = _raw_window(len(lags), columns)
    if not columns:
        return field
    places = grid.places(columns)
    mean, spread = (moment[places].tolist() for moment in moments(grid, stops))
    within_series = Scales.of(grid, places, stops, 1).spread.T
    scale = tuple(typical(spreads, overall) for spreads, overall in zip(within_series, spread, strict=True))
    telling = telling_lags(grid, targets, places, stops, season, lags)
    return replace(field, mean=tuple(mean), scale=scale, lags=tuple(telling))


def _target_before(others: Field, scales: Scales, targets: list[str], context: int) -> Field:
    """The context's columns. The target's mean is its typical size, and its scale the typical change at that size."""
    level = typical(scales.level, 1.0)
    change = level * typical(scales.change / np.where(scales.level > 0, scales.level, np.nan), 1.0)
    field = _raw_window(context, [targets[0] if len(targets) == 1 else "target", *others.columns])
    return replace(field, mean=(level, *others.mean), scale=(change, *others.scale), lags=((), *others.lags))


def _raw_window(length: int, columns: list[str]) -> Field:
    field = Field(("time", "features"), (length, len(columns)), "float32", columns=tuple(columns), own_scales=True)
    return replace(field, mean=(0.0,) * len(columns), scale=(1.0,) * len(columns))


def _standardised(field: Field, places: Steps, mean: Values, spread: Values) -> Field:
    return replace(field, mean=tuple(mean[places].tolist()), scale=tuple(spread[places].tolist()), own_scales=False)


def _found_season(grid: Grid, targets: list[str], stops: Steps) -> int:
    is_yearly = grid.layout.frequency.unit == "months" and grid.layout.frequency.count >= 12
    return 1 if is_yearly else find_season(grid, grid.places(targets), stops)


def _default_horizon(grid: Grid, spans: Mapping[str, tuple[Steps, Steps]], wishes: Wishes) -> int:
    """As far as the file gives the known columns, or else a twelfth of a series."""
    ends = grid.measured_until(wishes.targets)
    if wishes.known and (given := int((grid.measured_until(grid.layout.columns_of(wishes.known)) - ends).min())) > 0:
        return given
    shortest = min(int((stops - starts).max()) for starts, stops in spans.values())
    return max(1, min(_LONGEST_DEFAULT_HORIZON, int(np.median(ends - grid.starts)) // 12, shortest))


def _default_context(grid: Grid, stops: Steps, horizon: int, season: int, may_be_short: bool) -> int:
    """A model that is told which steps are real can read further back than a series goes."""
    wanted = max(7 * horizon // 2, 24)
    if may_be_short:
        wanted = min(max(wanted, 5 * season), _LONGEST_DEFAULT_CONTEXT)
        return max(wanted, 2 * season, horizon)
    longest = int((stops - grid.starts).max())
    return max(1, min(wanted, (longest - horizon) // 3))


def _refuse_huge_windows(context: int, horizon: int) -> None:
    for key, steps in (("horizon", horizon), ("context", context)):
        if steps > _MOST_STEPS:
            raise Refused(f"data.{key}={steps} is too long: the most is {_MOST_STEPS:,} steps.")
