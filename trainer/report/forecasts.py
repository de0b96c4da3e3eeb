"""Held-out forecasts, drawn over the history that they were made from."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.encoders.series import Windows
from trainer.data.loading.windows import WindowSplit
from trainer.data.readers.series.times import spell_times
from trainer.inference.predictor import Predictor
from trainer.report.section import Section

_MOST_SHOWN = 6
_HORIZONS_OF_HISTORY = 4


def forecasts(trained: Predictor, split: WindowSplit, split_name: str) -> Section:
    """The split's last forecast of some series, or of some targets where there is one series."""
    grid, encoder = split.grid, split.encoder
    origins = np.unique(split.rows // encoder.samples_per_origin)
    last_origins = dict(zip(grid.series_at(origins).tolist(), origins.tolist(), strict=True))
    pairs = [(series, target) for series in last_origins for target in range(len(encoder.target.columns))]
    shown = [pairs[index] for index in np.unique(np.linspace(0, len(pairs) - 1, _MOST_SHOWN).astype(int))]
    text = "Each forecast was made from the steps before it, by weights that never saw what followed."
    if len(shown) < len(pairs):
        text += f" These are {len(shown)} of {len(pairs):,} series, taken evenly."
    section = Section(f"Forecasts on the {split_name} split", text)
    for series, target in shown:
        origin, name, count = last_origins[series], encoder.target.columns[target], encoder.samples_per_origin
        inputs = trained.encode(Windows(grid, np.full(count, origin), np.arange(count)))
        predicted = trained.task.predict(trained.outputs(inputs))
        lines = {column: encoder.regroup(values)[0, :, target].numpy() for column, values in predicted.items()}

        history = max(_HORIZONS_OF_HISTORY * encoder.horizon, 2 * encoder.target.season)
        steps = np.arange(max(int(grid.starts[series]), origin - history), origin + encoder.horizon)
        past, place = steps[steps < split.stops[series]], grid.places([name])[0]
        actual = np.where(grid.observed[past, place], grid.filled[past, place], np.nan)
        title = f"{name}, {grid.spelt_ids(series)}" if grid.ids else name
        section.plots.forecast(title, _times(split, series, steps), actual, lines)
    return section


def _times(split: WindowSplit, series: int, steps: NDArray[Any]) -> list[str]:
    grid = split.grid
    if not grid.layout.times:
        return [str(step) for step in steps - grid.starts[series] + 1]
    columns = spell_times(grid.times_at(np.full(len(steps), series), steps), grid.layout.times)
    return ["-".join(map(str, parts)) for parts in zip(*columns.values(), strict=True)]
