"""Classical forecasts of a batch of windows, with nothing to train: seasonal adjustment, then exponential smoothing.

Windows are [batch, time], and about 1 in size. `observed` is 1 where a value was measured, and 0 in gaps and before
the series began. Gradients flow through the values, but not through the choices that are made from them.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import pad

TINY = 1e-12  # a variance below the rounding of fp32
_CYCLE_MEMORY = 0.85  # the weight of a season, beside the one after it
_ERROR_MEMORY = 0.99  # the same for a smoother's error
# For each smoother: how fast its level and its trend follow the errors, and how much of the trend lasts a step.
_RATES = [
    *((level, 0.0, 0.0) for level in (0.05, 0.15, 0.3, 0.5, 0.75, 1.0)),
    *((level, 0.3, 0.8) for level in (0.15, 0.3, 0.5, 0.75, 1.0)),
    (1.0, 0.8, 0.85),  # for series so smooth that their last change says the most
]
_STEPS_READ, _STEPS_JUDGED = 72, 48


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Over the second dimension, which is kept."""
    return (values * weights).sum(1, keepdim=True) / (weights.sum(1, keepdim=True) + TINY)


class Season(NamedTuple):
    """A value is its adjusted value times `factor`, plus `offset`."""

    factor: Tensor  # for each step of the horizon
    offset: Tensor  # likewise
    adjusted: Tensor  # the window without its season, and with the trend in its gaps
    surprise: Tensor  # for each step of the horizon, how far the last season lay from trend and pattern at that phase


class SeasonalAdjustment(nn.Module):
    """The classical decomposition, with the season shrunk towards none as far as noise could explain it."""

    phases: Tensor
    recency: Tensor

    def __init__(self, context: int, horizon: int, period: int) -> None:
        super().__init__()
        self.period, self.padding, self.cycles = period, -context % period, -(-context // period)
        recency = _CYCLE_MEMORY ** torch.arange(self.cycles - 1.0, -1, -1)
        self.register_buffer("phases", (torch.arange(context + horizon) + self.padding) % period, persistent=False)
        self.register_buffer("recency", recency[:, None], persistent=False)

    def forward(self, values: Tensor, observed: Tensor) -> Season:
        length = values.shape[1]
        if self.period == 1 or self.cycles < 2:
            nothing = values.new_zeros(values.shape[0], len(self.phases) - length)
            return Season(nothing + 1, nothing, values, nothing)
        trend = self._trend(values, observed)
        base = trend.detach().clamp(min=0.05)
        added, added_errors = self._pattern(values - trend, observed)
        shares, share_errors = self._pattern((values - trend) / base, observed)
        # The season adds or multiplies, by which fits the better. In doubt it multiplies, as most do.
        misfits = [errors.square().sum(1, keepdim=True) + TINY for errors in (added_errors, share_errors * base)]
        evidence = observed.sum(1, keepdim=True) / 4 * (misfits[0] / misfits[1]).log()
        multiplies = torch.sigmoid(evidence + 1.5) * (values.amin(1, keepdim=True) > 0)
        factor = (1 + multiplies * shares).clamp(min=0.05).index_select(1, self.phases)
        offset = ((1 - multiplies) * added).index_select(1, self.phases)
        adjusted = trend.lerp((values - offset[:, :length]) / factor[:, :length], observed)
        surprise = (adjusted - trend)[:, -self.period :].index_select(1, self.phases[length:])
        return Season(factor[:, length:], offset[:, length:], adjusted, surprise)

    def _trend(self, values: Tensor, observed: Tensor) -> Tensor:
        """The mean of the season around each step. Near either end it goes on at its overall slope."""
        length, half, last = values.shape[1], self.period // 2, values[:, -1:]
        sums = pad((values - last).cumsum(1), (1, 0))
        means = (sums[:, self.period :] - sums[:, : -self.period]) / self.period
        if self.period % 2 == 0:
            means = (means[:, 1:] + means[:, :-1]) / 2
        first = (observed.cumsum(1) == 0).sum(1, keepdim=True)
        steps = torch.maximum(torch.arange(length, device=values.device), first)
        centres = torch.maximum(steps, first + half).clamp(max=length - 1 - half)
        means = means.gather(1, centres - half)
        slope = (means[:, -1:] - means[:, :1]) / (centres[:, -1:] - centres[:, :1]).clamp(min=self.period)
        return last + means + slope * (steps - centres)

    def _pattern(self, deviations: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        """The usual deviation at each phase of the season, and what that leaves unexplained at each step."""
        cycles, seen = (
            pad(steps, (self.padding, 0)).unflatten(1, (-1, self.period)) for steps in (deviations, observed)
        )
        pattern = weighted_mean(cycles, seen * self.recency)
        errors = ((cycles - pattern) * seen).flatten(1)[:, self.padding :].detach()
        pattern = pattern[:, 0] - pattern[:, 0].mean(1, keepdim=True)
        count = observed.sum(1, keepdim=True)
        repeats = count - seen.amax(1).sum(1, keepdim=True)  # the values whose phase was seen before
        by_chance = errors.square().sum(1, keepdim=True) / repeats.clamp(min=1) * self.period / count
        share_real = (1 - 0.8 * by_chance / (pattern.detach().square().mean(1, keepdim=True) + TINY)).clamp(min=0)
        return pattern * share_real * repeats / (repeats + 0.5), errors


class Smoothed(NamedTuple):
    forecasts: Tensor  # [batch, smoothers, horizon]
    scores: Tensor  # [batch, smoothers]: the logarithm of the weight that each one's errors in the window earn it
    variances: Tensor  # [batch, smoothers], of those errors


class ExponentialSmoothers(nn.Module):
    """Damped-trend smoothers at several rates, each with and without the window's long-run drift.

    Each is linear in the changes from step to step, so one matrix product stands in for all their recursions.
    """

    errors: Tensor
    forecasts: Tensor
    variance_growth: Tensor  # [smoothers, horizon]: the variance of an error so far ahead, over that of one step
    trend_terms: Tensor  # how many of a damped trend and the drift each has
    ahead: Tensor
    recency: Tensor

    def __init__(self, context: int, horizon: int) -> None:
        super().__init__()
        self.read, self.judged = min(context - 1, _STEPS_READ), min(context - 1, _STEPS_JUDGED)
        matrices = [_smoother(self.read, horizon, *rates) for rates in _RATES]
        errors, forecasts, growth = (np.stack(part, -2) for part in zip(*matrices, strict=True))
        has_trend = np.sign([trend_rate for _, trend_rate, _ in _RATES])
        self.count = 2 * len(matrices)
        buffers = {
            "errors": errors[..., -self.judged :].reshape(self.read, -1),
            "forecasts": forecasts.reshape(self.read, -1),
            "variance_growth": np.concatenate([growth, growth]),
            "trend_terms": np.concatenate([has_trend, has_trend + 1]),
            "ahead": np.arange(1, horizon + 1),
            "recency": _ERROR_MEMORY ** np.arange(self.judged)[::-1],
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, values: Tensor, observed: Tensor) -> Smoothed:
        has_begun = (observed.cumsum(1) > 0)[:, -self.read - 1 : -1]
        drift = _drift(values.detach(), observed)[:, -self.read - 1 :]
        drifts = torch.stack([torch.zeros_like(drift), drift], 1)
        recent = values[:, None, -self.read - 1 :]
        changes = (recent[..., 1:] - recent[..., :-1] - drifts[..., :-1]) * has_begun[:, None]
        forecasts = (changes @ self.forecasts).unflatten(2, (-1, len(self.ahead))) + drifts[..., -1:, None] * self.ahead

        errors = (changes.detach() @ self.errors).reshape(-1, self.count, self.judged)
        weights = (observed[:, -self.read :] * has_begun)[:, -self.judged :] * self.recency
        count = weights.sum(1, keepdim=True)
        variances = (errors.square_() * weights[:, None]).sum(2) / (count + TINY) + TINY
        # The likelihood, tempered: a mixture of the good smoothers forecasts better than the best one alone.
        scores = -0.35 * count * (variances / variances.amin(1, keepdim=True)).log()
        scores = scores - self.trend_terms * 40 / (count + 1) ** 1.5  # a few values show a trend by chance
        return Smoothed(values[:, -1:, None] + forecasts.flatten(1, 2), scores, variances)


def _drift(values: Tensor, observed: Tensor) -> Tensor:
    """The change to expect after each step: steady growth if all values are above zero, or else a steady slope."""
    is_positive = values.amin(1, keepdim=True) > 0
    line = torch.where(is_positive, values.clamp(min=1e-6).log(), values)
    steps = torch.arange(values.shape[1], device=values.device, dtype=values.dtype)
    centred = (steps - weighted_mean(steps, observed)) * observed
    slope = (centred * (line - line[:, -1:])).sum(1, keepdim=True) / (centred.square().sum(1, keepdim=True) + 1e-3)
    padded = torch.cat([values[:, :1].expand(-1, 3), values], 1)
    level = (padded[:, 3:] + padded[:, 2:-1] + padded[:, 1:-2] + padded[:, :-3]) / 4
    return torch.where(is_positive, slope.clamp(-0.5, 0.5) * level, slope)


def _smoother(
    length: int, horizon: int, level_rate: float, trend_rate: float, damping: float
) -> tuple[NDArray[np.float64], ...]:
    """What a unit change at each step does to the errors and to the forecasts, and how the errors' variance grows."""
    level, trend, errors = np.zeros(length), np.zeros(length), []  # the level is counted from the latest value
    for change in np.eye(length):
        error = change - level - damping * trend
        level = (level_rate - 1) * error
        trend = damping * trend + level_rate * trend_rate * error
        errors.append(error)
    damped = np.cumsum(damping ** np.arange(1, horizon + 1))
    lasting = np.concatenate([[1], level_rate * (1 + trend_rate * damped[:-1])])
    return np.stack(errors, 1), level[:, None] + trend[:, None] * damped, np.cumsum(lasting**2)
