"""Put a table's rows on a `Grid`, in the cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.readers import files
from trainer.data.readers.series.frequency import Frequency
from trainer.data.readers.series.grid import Grid, Layout, Steps
from trainer.data.readers.series.ids import in_time_order, is_rare
from trainer.data.readers.series.misspellings import doubts_about
from trainer.data.readers.series.times import Times, are_dates, read_times, spell_times
from trainer.data.readers.table.spellings import word_keys
from trainer.data.readers.table.store import Store
from trainer.errors import Refused, abridge

_MOST_STEPS_PER_ROW = 100
_VALUES_AT_ONCE = 2**21


def cached_grid(
    store: Store, layout: Layout, paths: Sequence[Path], options: Any, notice: Callable[[str], None]
) -> Grid:
    """`options` are those that the store was read with."""
    name = abridge(paths, 2)
    key = [paths, "grid", options, asdict(layout)]
    entry = cache.cached(name, key, files.digest(paths), lambda writer: _write(store, layout, name, writer))
    for text in entry.notes["notices"]:
        notice(text)
    return Grid(entry, layout, name)


def _write(store: Store, layout: Layout, name: str, writer: cache.Writer) -> dict[str, Any]:
    """Write the grid's arrays, and return its notes."""
    times = read_times(store, layout.times)
    rows, series = in_time_order(store, times, layout.ids)
    if not len(rows):
        raise Refused(f"No row of {name} has a time.")
    times, same_series = times[rows], series[1:] == series[:-1]
    _refuse_repeats(times, same_series, layout, name)
    last_rows = np.flatnonzero(np.append(~same_series, True))
    steps = _steps_on_grid(times, series, last_rows, layout, name)
    if _rows_sharing(steps) > len(steps) / 10:
        # The rows are finer than the grid, so a step is a whole hour, day or month, not the nearest moment.
        times = layout.frequency.floor(times)
        steps = _steps_on_grid(times, series, last_rows, layout, name)
    stops = steps[last_rows] + 1
    writer.append("stops", stops)
    writer.append("last_times", times[last_rows])

    has_gaps = np.zeros(len(layout.columns), bool)
    for filled, observed in _filled_pieces(store, layout, rows, steps, stops):
        writer.append("filled", filled)
        writer.append("observed", observed)
        has_gaps |= ~observed.all(0)

    spacing = layout.frequency
    if spacing.unit == "rows":
        spacing = Frequency.of(times[-200:], np.diff(times)[same_series][-200:], are_dates(layout.times))
    ids = {column: _spelt(store, column, rows[last_rows]) for column in layout.ids}
    notices = list(_notices(layout, name, steps, timeless=len(store) - len(rows)))
    for column, values in ids.items():
        notices += doubts_about(column, values, np.diff(last_rows, prepend=-1).tolist())
    return {"ids": ids, "has_gaps": has_gaps.tolist(), "spacing": asdict(spacing), "notices": notices}


def _notices(layout: Layout, name: str, steps: Steps, timeless: int) -> Iterator[str]:
    for column, role in layout.times.items():
        if role == "serial":
            yield f"The numbers in {column} are read as a spreadsheet's dates, in which 45292 is 2024-01-01."
    if timeless:
        yield f"Left out {timeless:,} rows of {name}, which have no time."
    shared = _rows_sharing(steps)
    if gaps := int(steps[-1]) + 1 - (len(steps) - shared):
        yield f"{gaps:,} steps of {layout.frequency} have no row in {name}, and are gaps."
    if shared:
        yield f"{shared:,} rows of {name} share a step of {layout.frequency} with another, and are averaged."


def _rows_sharing(steps: Steps) -> int:
    return int((steps[1:] == steps[:-1]).sum())


def _refuse_repeats(times: Times, same_series: NDArray[np.bool_], layout: Layout, name: str) -> None:
    repeats = np.flatnonzero((times[1:] == times[:-1]) & same_series)
    if not is_rare(len(repeats), len(times)):
        example = ", ".join(
            f"{column} {time[0]}" for column, time in spell_times(times[repeats[:1]], layout.times).items()
        )
        what = f"one series for each {' and '.join(layout.ids)}" if layout.ids else "one series"
        raise Refused(
            f"{name}: {len(repeats):,} rows repeat the time of another, such as {example}, so this is not {what}. "
            "Name the columns that tell its series apart in data.id, or the right column in data.time."
        )


def _steps_on_grid(times: Times, series: Steps, last_rows: Steps, layout: Layout, name: str) -> Steps:
    """Each row's step. A series is counted back from its last time, which its forecast goes on from."""
    if layout.frequency.unit == "rows":
        return np.arange(len(times))
    before_last = layout.frequency.steps_between(times, times[last_rows][series])
    lengths = before_last[np.concatenate([[0], last_rows[:-1] + 1])] + 1
    if not 0 < lengths.sum(dtype=np.float64) <= _MOST_STEPS_PER_ROW * len(times):
        first, last = next(iter(spell_times(np.array([times.min(), times.max()]), layout.times).values()))
        raise Refused(
            f"{name} runs from {first} to {last}, and in steps of {layout.frequency} nearly all of that would be gaps. "
            "Correct a stray time, set a longer data.frequency, or space the rows evenly with data.frequency=rows."
        )
    return np.cumsum(lengths)[series] - 1 - before_last


def _filled_pieces(
    store: Store, layout: Layout, rows: Steps, steps: Steps, stops: Steps
) -> Iterator[tuple[NDArray[np.float32], NDArray[np.bool_]]]:
    """The grid's `filled` and `observed`, a few megabytes at a time."""
    width = len(layout.columns)
    stride, carried = max(1, _VALUES_AT_ONCE // (width + len(store.columns))), np.full(width, np.nan)
    starts = np.concatenate([[0], stops[:-1]])
    for start in range(0, stops[-1], stride):
        stop = min(start + stride, stops[-1])
        first, last = np.searchsorted(steps, [start, stop])
        values = _on_grid(_values(store, layout, rows[first:last]), steps[first:last] - start, stop - start)
        observed = ~np.isnan(values)
        if not observed.all():
            values = _filled_forward(values, observed, starts[(starts >= start) & (starts < stop)] - start, carried)
        carried = values[-1]
        yield values.astype(np.float32), observed
        cache.release(store.arrays.values())


def _values(store: Store, layout: Layout, rows: Steps) -> NDArray[np.float64]:
    parts = [store.arrays["numbers"].take(rows, axis=0)[:, [store.place(name) for name in layout.numbers]]]
    for name, words in layout.categories.items():
        is_word = np.array(word_keys(store.vocabularies[name]))[:, None] == np.array(word_keys(words))
        parts.append(is_word[store.values(name)[rows]])
    return np.concatenate(parts, axis=1) if layout.categories else parts[0]


def _on_grid(values: NDArray[np.float64], steps: Steps, length: int) -> NDArray[np.float64]:
    """A row for each step: NaN where there is none, and the mean where there are several."""
    firsts = np.flatnonzero(np.diff(steps, prepend=-1))
    if len(firsts) < len(steps):
        counts = np.add.reduceat(~np.isnan(values), firsts, dtype=np.float64)
        values = np.add.reduceat(np.nan_to_num(values), firsts) / np.where(counts, counts, np.nan)
    if len(firsts) == length:
        return values
    grid = np.full((length, values.shape[1]), np.nan)
    grid[steps[firsts]] = values
    return grid


def _filled_forward(
    values: NDArray[np.float64], observed: NDArray[np.bool_], starts: Steps, carried: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Each gap takes the value before it, but none from the series before. `carried` is the row above the first."""
    is_source = observed.copy()
    is_source[starts] = True
    sources = np.maximum.accumulate(is_source * np.arange(1, len(values) + 1)[:, None])
    return np.take_along_axis(np.concatenate([carried[None], values]), sources, axis=0)


def _spelt(store: Store, column: str, rows: Steps) -> list[Any]:
    values = store.values(column)[rows].tolist()
    if column in store.vocabularies:
        return [store.vocabularies[column][code] for code in values]
    return [int(value) if value.is_integer() else value for value in values]
