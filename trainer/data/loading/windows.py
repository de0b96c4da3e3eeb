"""A split of series: every window whose horizon lies in the split. Its context may reach back into earlier splits."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.batch import Batch, Padded, floats_as
from trainer.data.encoders.series import SeriesEncoder, Windows
from trainer.data.loading.gathered import GatheredSplit
from trainer.data.loading.order import Keys, Rows
from trainer.data.ranges import ranges
from trainer.data.readers.series.grid import Grid, Steps
from trainer.data.source import Epoch
from trainer.errors import Refused

Span = tuple[Steps, Steps]  # for each series, where the split starts and stops
# Neighbouring windows are so alike that scoring more would add time and no precision.
MOST_WINDOWS = {"val": 5_000, "test": 50_000}


class WindowSplit(GatheredSplit):
    """Samples are numbered by their origin, which is their horizon's first step, and then by their target column."""

    def __init__(
        self, grid: Grid, encoder: SeriesEncoder, span: Span, scales: NDArray[np.float32], split: str, name: str
    ) -> None:
        self.grid, self.encoder, self.stops, self.scales = grid, encoder, span[1], scales
        self.targets = grid.places(encoder.target.columns)
        first_origins, origin_stops = bounds = self._bounds_of_origins(span, split == "train")
        overruns = (origin_stops > first_origins) & (origin_stops - 1 + encoder.horizon > self.stops[:, None])
        self.has_gaps = any(grid.has_gaps[place] for place in self.targets)
        self.is_masked = self.has_gaps or bool(overruns.any())
        samples = self._samples(bounds, MOST_WINDOWS.get(split))
        if not len(samples):
            raise Refused(
                f"{name} has {(span[1] - span[0]).max():,} steps{' at most' * (len(grid) > 1)}, too few with a value "
                f"for data.context={encoder.context} and data.horizon={encoder.horizon}."
            )
        width = sum(field.numel or 0 for field in (*encoder.schema.inputs.values(), encoder.target))
        super().__init__(samples, [grid.filled, grid.observed], width)

    def gather(self, rows: Rows, epoch: Epoch) -> tuple[list[Any], Any]:
        origins, targets = np.divmod(rows.astype(np.int64), self.encoder.samples_per_origin)
        inputs = floats_as(epoch.dtype, self.encoder.encode(Windows(self.grid, origins, targets)))
        steps, stops = origins[:, None] + np.arange(self.encoder.horizon), self._stops_at(origins)[:, None]
        places = self.targets[targets, None, None] if self.encoder.arguments else self.targets
        cells = np.minimum(steps, stops - 1)[..., None] * self.grid.filled.shape[1] + places
        target: Any = torch.from_numpy(self.grid.filled.take(cells)).to(epoch.dtype)
        if self.is_masked:  # what was never measured, or belongs to a later split, is not scored
            is_scored = torch.from_numpy(self.grid.observed.take(cells) & (steps < stops)[..., None])
            target = Padded(target.where(is_scored, 0), is_scored)
        return list(inputs.values()) if isinstance(inputs, dict) else [inputs], target

    def batches(self, chunk: list[Keys], epoch: Epoch) -> list[Batch]:
        batches = super().batches(chunk, epoch)
        rows = self.rows[np.concatenate([keys.own for keys in chunk])]
        origins, targets = np.divmod(rows, self.encoder.samples_per_origin)
        series = self.grid.series_at(origins)
        scales = self.scales[series, targets, None] if self.encoder.arguments else self.scales[series]
        by_batch = torch.from_numpy(scales).to(epoch.dtype).split([batch.size for batch in batches])
        for batch, own_scales in zip(batches, by_batch, strict=True):
            if batch.size:
                batch.error_scales = own_scales
        return batches

    def _stops_at(self, origins: Steps) -> Steps:
        return self.stops[self.grid.series_at(origins)]

    def _bounds_of_origins(self, span: Span, trains: bool) -> Span:
        """[series, samples for each origin]: the first origin, and the step after the last."""
        encoder = self.encoder
        begins = self.grid.measured_from(self.targets) if encoder.arguments else self.grid.starts[:, None]
        starts, stops = span[0][:, None], np.broadcast_to(span[1][:, None], begins.shape)
        first = np.maximum(starts, begins + self._least_history(stops - begins, trains))
        if trains:  # a model that takes one series at a time also trains on the last, partial horizons
            return first, stops if encoder.arguments else stops - encoder.horizon + 1
        if encoder.target.own_scales:  # whatever came before the split will do as history
            first = np.where(starts > begins, starts, first)
        # Scoring takes whole horizons, or the one that starts a split which is too short for any.
        return first, np.minimum(np.maximum(stops - encoder.horizon, first) + 1, stops)

    def _least_history(self, lengths: Steps, trains: bool) -> Steps | int:
        """How many steps a window needs before its origin."""
        context = self.encoder.context
        if self.encoder.arguments:  # the model is told which steps are real, so a part of a context will do
            return (lengths // 2).clip(1, max(self.encoder.target.season, context // 5))
        return context if trains or len(self.grid) == 1 else (lengths // 2).clip(1, context)

    def _samples(self, bounds: Span, most: int | None) -> Rows:
        encoder, count = self.encoder, self.encoder.samples_per_origin
        origins = ranges(bounds[0].min(1), bounds[1].max(1))
        if encoder.arguments and most:
            origins = sample_of(origins, max(1, most // count))
        number_type = np.int32 if self.grid.stops[-1] * count < 2**31 else np.int64
        samples: Rows = np.add.outer(origins * count, np.arange(count), dtype=number_type, casting="unsafe")
        if not (self.has_gaps and encoder.skips_blank_end):
            return samples.ravel()
        is_useful = np.stack([self._has_values_around(origins, place) for place in self.targets], 1)
        if not encoder.arguments:
            return samples[is_useful.any(1)].ravel()
        series = self.grid.series_at(origins)
        for column, (first, stop) in enumerate(zip(bounds[0].T, bounds[1].T, strict=True)):
            is_useful[:, column] &= (origins >= first[series]) & (origins < stop[series])
        return samples[is_useful]

    def _has_values_around(self, origins: Steps, place: int) -> NDArray[np.bool_]:
        """Whether this column has a value before each origin, and one within its horizon."""
        ends = np.minimum(origins + self.encoder.horizon, self._stops_at(origins))
        measured = np.concatenate([[0], np.cumsum(self.grid.observed[:, place])])
        has_past = ~np.isnan(self.grid.filled[origins - 1, place])
        cache.release([self.grid.filled, self.grid.observed])
        return has_past & (measured[ends] > measured[origins])


def sample_of(rows: NDArray[Any], most: int) -> NDArray[Any]:
    """At most so many of the rows, in their order, and the same ones every time."""
    if len(rows) <= most:
        return rows
    return rows[np.sort(np.random.default_rng(0).choice(len(rows), most, replace=False))]
