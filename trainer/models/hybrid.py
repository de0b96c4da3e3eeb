"""A forecaster that starts out as a good seasonal smoother, and learns from the data where that falls short."""

from statistics import NormalDist

import torch
from torch import Tensor, nn

from trainer.models.covariates import Covariates
from trainer.models.smoothing import TINY, ExponentialSmoothers, Season, SeasonalAdjustment, Smoothed, weighted_mean
from trainer.schema import Schema

_SMALLEST_UNIT = 1e-6
_BOUND = 3
_OUT_OF_SAMPLE = 1.2  # how much larger errors are than those in the window, to which the season was fitted


class Hybrid(nn.Module):
    """Takes the effect of other columns out of a window, then its season, and smooths what is left.

    An MLP reads the window too. It weighs the smoothers anew, scales the season and adds a correction of its own.
    `learning` scales all of that: at 0 only the effects of other columns are learnt.
    """

    others_mean: Tensor
    others_scale: Tensor
    normal_quantiles: Tensor

    def __init__(
        self,
        schema: Schema,
        quantiles: tuple[float, ...] | None = None,
        width: int = 128,
        depth: int = 2,
        dropout: float = 0.0,
        learning: float = 1.0,
    ) -> None:
        super().__init__()
        if "observed" not in schema.inputs or schema.target is None:
            raise ValueError(f"it takes windows from data=series, but the input is {schema.describe_inputs()}")
        quantiles = quantiles or ()
        past, calendar = schema.inputs["past"], schema.inputs.get("calendar")
        context, horizon = past.shape[0] or 0, schema.target.shape[0] or 0
        if context < 2:
            raise ValueError("it reads at least two steps, so raise data.context")
        self.context, self.horizon, self.learning = context, horizon, learning
        self.level, self.relative_change = past.mean[0], past.scale[0] / past.mean[0]
        self.register_buffer("others_mean", torch.tensor(past.mean[1:]), persistent=False)
        self.register_buffer("others_scale", torch.tensor(past.scale[1:]), persistent=False)
        normal = torch.tensor([NormalDist().inv_cdf(level) for level in quantiles])
        self.register_buffer("normal_quantiles", normal, persistent=False)

        self.covariates = Covariates(schema) if len(past.columns) > 1 or "known" in schema.inputs else None
        self.adjustment = SeasonalAdjustment(context, horizon, schema.target.season)
        self.smoothers = ExponentialSmoothers(context, horizon)
        features = 2 * (context + horizon) + 3 + len(past.columns[1:])  # as `_describe` gives them
        if calendar:
            features += calendar.numel or 0
        layers: list[nn.Module] = []
        for _ in range(depth):
            layers += [nn.Linear(width if layers else features, width), nn.ReLU(), nn.Dropout(dropout)]
        self.body = nn.Sequential(*layers)
        self.head = _zero_linear(width if depth else features, sum(self._head_sizes()))
        self.spread_head = _zero_linear(self.head.in_features, horizon + len(quantiles)) if quantiles else None

    def forward(
        self,
        past: Tensor,
        observed: Tensor,
        series: Tensor,
        known: Tensor | None = None,
        calendar: Tensor | None = None,
    ) -> Tensor:
        """[batch, horizon, 1 + quantiles] in the target's units. Smoothing takes differences, so it needs 32 bits."""
        with torch.autocast(past.device.type, enabled=False):
            seen, others = observed.to(past.dtype), past[..., 1:]
            size = weighted_mean(past[..., 0].abs(), seen) + 1e-30
            values = past[..., 0] / size
            values = torch.where(seen.cumsum(1) > 0, values, weighted_mean(values, seen))  # before the series began
            effect: Tensor | float = 0.0
            if self.covariates:
                effects = self.relative_change * self.covariates(others, known, series, size / self.level)
                values, effect = values - effects[:, : self.context], effects[:, self.context :]
            season = self.adjustment(values, seen)
            smoothed = self.smoothers(season.adjusted, seen)

            features, unit, swing = self._describe(values, seen, others, season, smoothed)
            hidden = self.body(features if calendar is None else torch.cat([features, calendar], 1))
            learnt = self._bounded(self.head(hidden))
            correction, swing_gain, surprise_gain, rescoring = learnt.split(self._head_sizes(), 1)
            weights = (smoothed.scores + rescoring).softmax(1)
            adjusted = _mixed(smoothed.forecasts, weights) + surprise_gain * season.surprise
            forecast = adjusted * season.factor + season.offset + correction * unit + swing_gain * swing + effect

            outputs = forecast[..., None]
            if self.spread_head:
                widening, skew = self._bounded(self.spread_head(hidden)).tensor_split([self.horizon], 1)
                spread = (self._spread(smoothed, weights) * season.factor).detach() * widening.exp()
                quantiles = outputs.detach() + spread[..., None] * (self.normal_quantiles + skew[:, None])
                outputs = torch.cat([outputs, quantiles], 2)
            return size[..., None] * outputs

    @torch.no_grad()
    def _describe(
        self, values: Tensor, seen: Tensor, others: Tensor, season: Season, smoothed: Smoothed
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The MLP's features, the standard deviation that is their unit, and what the season adds ahead."""
        forecast = _mixed(smoothed.forecasts, smoothed.scores.softmax(1))
        level = forecast[:, :1]
        unit = weighted_mean((values - weighted_mean(values, seen)).square(), seen).sqrt() + _SMALLEST_UNIT
        swing = level * (season.factor - 1) + season.offset
        curves = [(values - level) * seen, forecast - level, swing, (season.adjusted - level) * seen]
        noise = smoothed.variances.amin(1, keepdim=True).sqrt() / unit
        facts = [unit.log().clamp(min=-7) / 3, noise.log().clamp(-5, 2), seen.mean(1, keepdim=True)]
        latest_others = ((others[:, -1] - self.others_mean) / self.others_scale).asinh()
        return torch.cat([torch.cat(curves, 1) / unit, *facts, latest_others], 1), unit, swing

    def _bounded(self, outputs: Tensor) -> Tensor:
        """The outputs, squashed into a range that `learning` sets. Merely scaled down, they would grow back."""
        return self.learning * _BOUND * (outputs / _BOUND).tanh()

    def _head_sizes(self) -> list[int]:
        return [self.horizon, self.horizon, 1, self.smoothers.count]

    def _spread(self, smoothed: Smoothed, weights: Tensor) -> Tensor:
        """The standard deviation that the smoothers expect of their errors, with their disagreement."""
        expected = (weights * smoothed.variances) @ self.smoothers.variance_growth
        disagreement = _mixed((smoothed.forecasts - _mixed(smoothed.forecasts, weights)[:, None]).square(), weights)
        return _OUT_OF_SAMPLE * (expected + disagreement + TINY).sqrt()


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    """A layer that changes nothing at first. Random weights would be noise that takes long to unlearn."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _mixed(forecasts: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum over the smoothers."""
    return (forecasts * weights[..., None]).sum(1)
