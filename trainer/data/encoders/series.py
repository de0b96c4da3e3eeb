"""Windows over a grid of series, as the inputs of a model."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.encoders import calendar
from trainer.data.encoders.encoder import Encoder
from trainer.data.readers.series.grid import Grid, Layout, Steps
from trainer.data.readers.table.columns import Column
from trainer.data.readers.table.layout import Headerless
from trainer.schema import Field, Schema

# The arguments by which a model's `forward` asks for one series at a time. It must have the first two.
NAMED_INPUTS = ("past", "observed", "known", "calendar", "series")


class Windows(NamedTuple):
    """Some samples of a grid."""

    grid: Grid
    origins: Steps  # the first step of each one's horizon, which may lie just past the end of its series
    targets: Steps  # which of the target columns each is for, where a sample has only one


@dataclass(frozen=True, kw_only=True)
class SeriesEncoder(Encoder):
    """Gives a model every column in one standardised tensor or, if it has `arguments`, one target at a time.

    A target is then a series of its own, so that a wide file and a long one come to the same samples.
    """

    kind = "series"

    input: Field  # the context. One target at a time, its first column stands for that target, and values are raw.
    layout: Layout
    columns: list[Column]  # how the columns that are read were spelt
    headerless: Headerless | None = None
    arguments: list[str] = field(default_factory=list)  # those of NAMED_INPUTS that the model gets
    known: Field | None = None  # the columns of `data.known`, then `step_cycles`, over the context and the horizon
    cycles: list[str] = field(default_factory=list)  # of the calendar, at the horizon's first step
    step_cycles: list[str] = field(default_factory=list)
    series: list[str] = field(default_factory=list)  # the keys of the training file's series
    independent_horizons: float = 0  # how many horizons of unrelated series the training part is worth
    skips_blank_end: bool = False  # a forecast starts after the last value of a target, not after the last row

    @property
    def context(self) -> int:
        return self.input.shape[0] or 0

    @property
    def horizon(self) -> int:
        return self.target.shape[0] or 0

    @property
    def samples_per_origin(self) -> int:
        return len(self.target.columns) if self.arguments else 1

    @property
    def schema(self) -> Schema:
        if not self.arguments:
            return Schema({"input": self.input}, self.target)
        fields = {
            "past": self.input,
            "observed": Field(("time",), (self.context,), "bool"),
            "known": self.known,
            "calendar": Field(("features",), (calendar.width(self.cycles),), "float32"),
            "series": Field((), (), "int64", vocab_size=1 + len(self.series) * self.samples_per_origin),
        }
        return Schema({name: given for name in self.arguments if (given := fields[name])}, self.target, "keyword")

    def encode(self, raw: Windows) -> Tensor | dict[str, Tensor]:
        """A context that reaches back before its series repeats the series' first step."""
        grid, origins, targets = raw
        series = grid.series_at(origins - 1)
        first, last = grid.starts[series, None], grid.stops[series, None] - 1
        steps = origins[:, None] + np.arange(-self.context, 0)
        past = np.maximum(steps, first)
        if not self.arguments:
            values = torch.from_numpy(_columns(grid, past, self.input.columns))
            return values.sub_(torch.tensor(self.input.mean)).div_(torch.tensor(self.input.scale)).nan_to_num_()

        cells = past * grid.filled.shape[1] + grid.places(self.target.columns)[targets, None]
        observed = grid.observed.take(cells) & (steps >= first)
        observed[:, -1] |= ~observed.any(1)  # after a long gap, the last value is all there is to go by
        inputs = {"past": _filled_backward(grid.filled.take(cells))[..., None], "observed": observed}
        if others := self.input.columns[1:]:
            inputs["past"] = np.concatenate([inputs["past"], _or_mean(grid, past, others, self.input.mean[1:])], 2)
        if self.known:
            steps = origins[:, None] + np.arange(-self.context, self.horizon)
            parts = [_or_mean(grid, steps.clip(first, last), self.known.columns, self.known.mean)]
            if self.step_cycles:
                parts.append(calendar.features(grid.times_at(series[:, None], steps), self.step_cycles))
            inputs["known"] = np.concatenate(parts, 2)
        if "calendar" in self.arguments:
            inputs["calendar"] = calendar.features(grid.times_at(series, origins), self.cycles)
        if "series" in self.arguments:
            places = grid.places_among(self.series)[series]
            inputs["series"] = np.where(places < 0, 0, 1 + places * self.samples_per_origin + targets)
        return {name: torch.from_numpy(inputs[name]) for name in self.arguments}

    def regroup(self, predictions: Tensor) -> Tensor:
        """Forecasts from one origin in each series, as [series, horizon, targets]."""
        return predictions.reshape(-1, self.samples_per_origin, *predictions.shape[1:]).transpose(1, 2).flatten(2)


def _columns(grid: Grid, steps: Steps, names: tuple[str, ...]) -> NDArray[np.float32]:
    values = grid.filled.take(steps, axis=0)
    return values if list(names) == grid.layout.columns else values[..., grid.places(names)]


def _filled_backward(windows: NDArray[np.float32]) -> NDArray[np.float32]:
    """The blanks before a target's first value take that value, as the steps before a series do."""
    is_blank = np.isnan(windows)
    if not is_blank.any():
        return windows
    first_values = np.take_along_axis(windows, is_blank.argmin(1)[:, None], 1)
    return np.where(is_blank, np.nan_to_num(first_values), windows)


def _or_mean(grid: Grid, steps: Steps, names: tuple[str, ...], means: tuple[float, ...]) -> NDArray[np.float32]:
    """The columns' values, with their mean where nothing was measured yet."""
    values = _columns(grid, steps, names)
    return np.where(np.isnan(values), np.array(means, np.float32), values)
