"""Quantiles beside a point prediction: their loss, their metrics, and their calibration on validation data."""

import math
from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor, nn

from trainer.config.coerce import Within
from trainer.tasks.metrics import Metric, mean_of

Levels = tuple[Annotated[float, Within(above=0, below=1)], ...]

_BINS, _MOST_STRETCH = 240, 8.0
_SAMPLES_FOR_HALF_TRUST = 15


class Quantiles(nn.Module):
    """Outputs have a last dimension with the point prediction first, and then a value for each level.

    A model learns its quantiles from the errors on its own training data, which are smaller than those on new data.
    So they are stretched by one factor, with which the outermost would have covered their share of the validation data.
    """

    stretch: Tensor
    shares: Tensor

    def __init__(self, levels: Levels) -> None:
        super().__init__()
        self.levels = levels
        self.register_buffer("shares", torch.tensor(levels), persistent=False)
        self.register_buffer("stretch", torch.ones(()))
        self.has_lower, self.has_upper = levels[0] < 0.5, levels[-1] > 0.5

    def losses(self, quantiles: Tensor, target: Tensor) -> Tensor:
        """The pinball loss of each value, as a mean over the levels."""
        errors = target[..., None] - quantiles
        return torch.maximum(self.shares * errors, (self.shares - 1) * errors).mean(-1)

    def metrics(self) -> dict[str, Metric]:
        """`coverage` is the share of the targets that lie within the outermost quantiles."""
        return {
            "pinball": replace(mean_of(self.losses), higher_is_better=False, takes_quantiles=True),
            "coverage": replace(mean_of(self._covers), takes_quantiles=True),
        }

    def calibrated(self, outputs: Tensor) -> Tensor:
        """The outputs with their quantiles in order, and stretched."""
        point, quantiles = outputs[..., :1], outputs[..., 1:].sort(-1).values
        centre = self._centre(point, quantiles)
        return torch.cat([point, centre + self.stretch * (quantiles - centre)], -1)

    def count_stretches(self, point: Tensor, quantiles: Tensor, target: Tensor, samples: int) -> Tensor:
        """One row: the number of samples, then a histogram of the stretch that would just cover each target."""
        centre = self._centre(point[..., None], quantiles)[..., 0]
        needed = torch.zeros_like(target)
        for is_bounded, outermost, sign in ((self.has_lower, 0, -1), (self.has_upper, -1, 1)):
            if is_bounded:
                reach = (sign * (quantiles[..., outermost] - centre)).clamp(min=1e-30)
                needed = torch.maximum(needed, sign * (target - centre) / reach)
        bins = ((needed.log() / math.log(_MOST_STRETCH) + 1) * _BINS / 2).nan_to_num().clamp(0, _BINS - 1).long()
        return torch.cat([torch.tensor([samples]), bins.flatten().bincount(minlength=_BINS).cpu()])[None]

    def calibrate(self, rows: Tensor) -> None:
        """Go to the stretch that the rows of `count_stretches` call for, or part of the way if the samples are few."""
        samples, counts = int(rows[:, 0].sum()), rows[:, 1:].sum(0)
        wanted = (self.levels[-1] if self.has_upper else 1) - (self.levels[0] if self.has_lower else 0)
        if wanted < 1 and counts.sum():
            enough = int((counts.cumsum(0) < wanted * counts.sum()).sum()) + 0.5
            trust = samples / (samples + _SAMPLES_FOR_HALF_TRUST)
            self.stretch.mul_(_MOST_STRETCH ** (trust * (2 * enough / _BINS - 1)))

    def _centre(self, point: Tensor, quantiles: Tensor) -> Tensor:
        """The mean of a skewed target may lie outside its interval, so an interval is stretched about its middle."""
        return (quantiles[..., :1] + quantiles[..., -1:]) / 2 if self.has_lower and self.has_upper else point

    def _covers(self, quantiles: Tensor, target: Tensor) -> Tensor:
        is_above, is_below = target >= quantiles[..., 0], target <= quantiles[..., -1]
        if not self.has_lower:
            return is_below
        return is_above & is_below if self.has_upper else is_above
