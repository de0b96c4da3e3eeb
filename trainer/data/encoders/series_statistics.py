"""What is measured on the training part of each series: its season, its size, and how much it moves."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.encoders import calendar
from trainer.data.ranges import ranges
from trainer.data.readers.series.grid import Grid, Steps

Values = NDArray[np.float64]
_LONGEST_SEASON, _STEPS_SAMPLED, _SERIES_SAMPLED = 168, 2_000, 200
_MOST_LAGS, _BEYOND_CHANCE = 24, 4.0  # the latter in standard errors
_TAIL = 4  # lags that are taken from each clear one on, since an effect may fade too faintly to show


@dataclass(frozen=True)
class Scales:
    """[series, columns] each, and NaN where a series has too few values to tell."""

    level: Values  # the mean size of a value
    spread: Values  # the standard deviation
    change: Values  # the mean size of a change from one step to the next
    seasonal_change: Values  # the same from one season to the next, which MASE divides by

    @classmethod
    def of(cls, grid: Grid, places: Steps, stops: Steps, season: int) -> "Scales":
        """Over each series up to its entry in `stops`, leaving gaps out."""
        lengths = grid.stops - grid.starts
        late = ranges(stops, grid.stops)

        def means(values: NDArray[np.floating]) -> Values:
            is_number = ~np.isnan(values)
            counts = np.add.reduceat(is_number, grid.starts, dtype=np.int64)
            sums = np.add.reduceat(np.where(is_number, values, 0), grid.starts, dtype=np.float64)
            return sums / np.where(counts > 1, counts, np.nan)

        def changes(values: NDArray[np.floating], lag: int) -> Values:
            sizes = np.abs(values - np.roll(values, lag))
            sizes[ranges(grid.starts, np.minimum(grid.starts + lag, grid.stops))] = np.nan  # these span two series
            return means(sizes)

        columns = []
        for place in places:
            values = np.where(grid.observed[:, place], grid.filled[:, place], np.nan)
            values[late] = np.nan
            spread = np.sqrt(means(np.square(values - np.repeat(means(values), lengths))))
            columns.append([means(np.abs(values)), spread, changes(values, 1), changes(values, season)])
            cache.release([grid.filled, grid.observed])
        return cls(*np.array(columns).transpose(1, 2, 0))


def error_scales(grid: Grid, places: Steps, stops: Steps, season: int) -> NDArray[np.float32]:
    """[series, columns, 2]: what errors are divided by for MASE, and for the standardised `mse`.

    A series whose training part gives no scale, being too short or flat, takes the next best one.
    """
    early = Scales.of(grid, places, stops, season)
    repeats_exactly = early.seasonal_change < 1e-3 * early.change
    for_mase = _first_positive(np.where(repeats_exactly, np.nan, early.seasonal_change), early.change, early.level)
    scales = np.stack([for_mase, _first_positive(early.spread, early.level)], axis=2)
    if np.isnan(scales).any():
        whole = Scales.of(grid, places, grid.stops, season)
        scales = _first_positive(scales, whole.change[..., None], whole.level[..., None], np.ones(1))
    return scales.astype(np.float32)


def typical(values: Values, otherwise: float) -> float:
    """The median of those that are above zero."""
    return float(np.median(values[values > 0])) if (values > 0).any() else otherwise


def moments(grid: Grid, stops: Steps) -> tuple[Values, Values]:
    """Each column's mean and standard deviation over all series, up to their entries in `stops`."""
    steps = ranges(grid.starts, stops)
    pieces = cache.in_pieces(grid.filled, steps[:: 1 + len(steps) * grid.filled.shape[1] // 4_000_000])
    sample = np.ma.masked_invalid(np.concatenate(list(pieces)).astype(np.float64))
    spread = sample.std(0).filled(0)
    return sample.mean(0).filled(0), np.where(spread > 0, spread, 1.0)


def find_season(grid: Grid, places: Steps, stops: Steps) -> int:
    """The shortest lag at which the series' changes clearly repeat, or 1. For times that suggest no season."""
    sums, counts = np.zeros(_LONGEST_SEASON + 2), np.zeros(_LONGEST_SEASON + 2)
    for series, place in _sample(grid, places):
        values = grid.filled[grid.starts[series] : stops[series], place][-_STEPS_SAMPLED:].astype(np.float64)
        changes = np.diff(values[~np.isnan(values)])
        if len(changes) > 6 and changes.std() > 0:
            changes = (changes - changes.mean()) / changes.std()
            reach = min(len(sums), len(changes) // 2 + 2)
            sums[:reach] += np.correlate(changes, changes, "full")[len(changes) - 1 :][:reach]
            counts[:reach] += len(changes)
    correlation = sums / counts.clip(min=1)
    is_peak = (correlation[2:-1] > correlation[1:-2]) & (correlation[2:-1] >= correlation[3:])
    is_clear = correlation[2:-1] > np.maximum(0.05, 3.5 / np.sqrt(counts[2:-1].clip(min=1)))
    lags = 2 + np.flatnonzero(is_peak & is_clear)
    return int(lags[correlation[lags] >= 0.8 * correlation[lags].max()][0]) if len(lags) else 1


def telling_lags(
    grid: Grid, targets: Steps, others: Steps, stops: Steps, season: int, lags: range
) -> list[tuple[int, ...]]:
    """For each of the `others`, the first of `lags`, and those at which a target follows it by more than chance.

    With a weight for every lag, columns that say nothing would be learnt by heart.
    """
    sums = {int(place): np.zeros((lags.stop, len(others))) for place in targets[:_SERIES_SAMPLED]}
    counts = dict.fromkeys(sums, 1)
    for series, place in _sample(grid, targets[:_SERIES_SAMPLED]):
        steps = grid.filled[grid.starts[series] : stops[series]][-5 * _STEPS_SAMPLED :]
        if len(steps) > 4:
            changes = _plain_changes(steps[:, [place, *others]], season)
            spectra = np.fft.rfft(changes, len(changes) + lags.stop, axis=0)
            products = np.fft.irfft(spectra[:, :1] * spectra[:, 1:].conj(), len(changes) + lags.stop, axis=0)
            sums[place] += products[: lags.stop]
            counts[place] += len(changes)
    scores = np.max([np.abs(sums[place]) / np.sqrt(counts[place]) for place in sums], axis=0)
    scores[: lags.start] = 0
    is_clear = np.zeros(scores.shape, bool)
    best = np.argsort(-scores, axis=None, kind="stable")[:_MOST_LAGS]
    is_clear.flat[best] = scores.flat[best] > _BEYOND_CHANCE
    chosen = [{lags.start, *(np.flatnonzero(column)[:, None] + np.arange(_TAIL)).flat} for column in is_clear.T]
    return [tuple(lag for lag in lags if lag in its_lags) for its_lags in chosen]


def follows_cycle(grid: Grid, targets: Steps, stops: Steps, season: int, cycle: str) -> bool:
    """Whether the targets' changes go with some feature of this cycle of the calendar by more than chance."""
    sums, squares = np.zeros((2, calendar.width([cycle])))
    for series, place in _sample(grid, targets):
        steps = np.arange(grid.starts[series], stops[series])[-_STEPS_SAMPLED:]
        if len(steps) > 4:
            times = grid.times_at(np.full_like(steps, series), steps)
            features = _plain_changes(calendar.features(times, [cycle]), season)
            sums += _plain_changes(grid.filled[steps, place, None], season)[:, 0] @ features
            squares += np.square(features).sum(0)
    return bool((np.abs(sums) > _BEYOND_CHANCE * np.sqrt(squares)).any())


def _plain_changes(values: NDArray[np.floating], season: int) -> Values:
    """Each column's changes, standardised, without what its season and its last change account for."""
    changes = np.nan_to_num(np.diff(values.astype(np.float64), axis=0))
    period = season if len(changes) >= 3 * season else 1
    for phase in range(period):
        changes[phase::period] -= changes[phase::period].mean(0)
    memory = (changes[1:] * changes[:-1]).sum(0) / np.square(changes).sum(0).clip(min=1e-300)
    changes = changes[1:] - memory * changes[:-1]
    return changes / changes.std(0).clip(min=1e-300)


def independent_series(grid: Grid, places: Steps, stops: Steps, lag: int) -> float:
    """How many unrelated series these are worth. Stores that rise and fall together tell one story many times."""
    count = len(grid) * len(places)
    starts = np.maximum(grid.starts, stops - _STEPS_SAMPLED)
    ends_early_by = grid.spacing.steps_between(grid.last_times, np.full(len(grid), grid.last_times.max()))
    moments_ago, changes = [np.zeros(0, np.int64)], [np.zeros(0)]
    for series, place in _sample(grid, places):
        values = grid.filled[starts[series] : stops[series], place].astype(np.float64)
        change = values[lag:] - values[: max(0, len(values) - lag)]
        steps = starts[series] + lag + np.flatnonzero(~np.isnan(change))
        change = change[~np.isnan(change)]
        if len(change) > 2 and change.std() > 0:
            changes.append((change - change.mean()) / change.std())
            moments_ago.append(grid.stops[series] - steps + ends_early_by[series] * bool(grid.layout.times))
    # The mean product of the standardised changes of two series at one moment is their mean correlation.
    _, moment, sizes = np.unique(np.concatenate(moments_ago), return_inverse=True, return_counts=True)
    pairs = (sizes * (sizes - 1)).sum()
    products = np.square(np.bincount(moment, np.concatenate(changes))).sum() - sizes.sum()
    correlation = products / pairs if pairs else 0
    return float(count / (1 + (count - 1) * correlation**2))


def _sample(grid: Grid, places: Steps) -> list[tuple[int, int]]:
    """Some of the series, each as its number and its column."""
    count = len(grid) * len(places)
    chosen = range(0, count, 1 + count // _SERIES_SAMPLED)
    return [(number % len(grid), int(places[number // len(grid)])) for number in chosen]


def _first_positive(*choices: Values) -> Values:
    """At each place, the first of the choices that is above zero there, or else NaN."""
    chosen = np.array(np.nan)
    for choice in reversed(choices):
        chosen = np.where(choice > 0, choice, chosen)
    return chosen
