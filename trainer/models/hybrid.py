"""A forecaster that starts out as a good seasonal smoother, and learns from the data where that falls short."""

from statistics import NormalDist

import torch
from torch import Tensor, nn

from trainer.models.covariates import Covariates
from trainer.models.smoothing import TINY, ExponentialSmoothers, SeasonalAdjustment, weighted_mean
from trainer.schema import Schema

_SMALLEST_UNIT = 1e-6
_BOUND = 3


class Hybrid(nn.Module):
    """Takes the effect of other columns out of a window, then its season, and smooths what is left.

    An MLP reads the window too. It weighs the smoothers anew, scales the season and adds a correction of its own.
    `learning` scales all of that: at 0 only the effects of other columns are learnt.
    """

    usual_size: Tensor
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
        features = 2 * context + 2 * horizon + 3 + len(past.columns) - 1 + (calendar.numel or 0 if calendar else 0)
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
            context, seen = self.context, observed.to(past.dtype)
            size = weighted_mean(past[..., 0].abs(), seen) + 1e-30
            values = past[..., 0] / size
            values = torch.where(seen.cumsum(1) > 0, values, weighted_mean(values, seen))
            effect: Tensor | float = 0.0
            if self.covariates:
                effects = self.relative_change * self.covariates(past[..., 1:], known, series, size / self.level)
                values, effect = values - effects[:, :context], effects[:, context:]
            factor, offset, adjusted, surprise = self.adjustment(values, seen)
            forecasts, scores, variances = self.smoothers(adjusted, seen)
            factor, offset = factor[:, context:], offset[:, context:]

            with torch.no_grad():
                smoothed = _mixed(forecasts, scores.softmax(1))
                level = smoothed[:, :1]
                unit = weighted_mean((values - weighted_mean(values, seen)).square(), seen).sqrt() + _SMALLEST_UNIT
                season = level * (factor - 1) + offset
                shapes = torch.cat([(values - level) * seen, smoothed - level, season], 1) / unit
                noise = (variances.amin(1, keepdim=True).sqrt() / unit).log().clamp(-5, 2)
                others = ((past[:, -1, 1:] - self.others_mean) / self.others_scale).asinh()
                facts = [unit.log().clamp(min=-7) / 3, noise, seen.mean(1, keepdim=True), others]
                features = [shapes, (adjusted - level) * seen / unit, *facts, *([] if calendar is None else [calendar])]
            hidden = self.body(torch.cat(features, 1))
            correction, season_gain, surprise_gain, rescoring = self._bounded(self.head(hidden)).split(
                self._head_sizes(), 1
            )
            weights = (scores + rescoring).softmax(1)
            forecast = (
                (_mixed(forecasts, weights) + surprise_gain * surprise) * factor
                + offset
                + correction * unit
                + season_gain * season
                + effect
            )
            outputs = forecast[..., None]
            if self.spread_head:
                spread = self._spread(forecasts.detach(), weights.detach(), variances) * factor.detach()
                widening, skew = self._bounded(self.spread_head(hidden)).tensor_split([self.horizon], 1)
                distances = (spread * widening.exp())[..., None] * (self.normal_quantiles + skew[:, None])
                outputs = torch.cat([outputs, outputs.detach() + distances], 2)
            return size[..., None] * outputs

    def _bounded(self, outputs: Tensor) -> Tensor:
        """Merely scaled down, the outputs would grow back in training."""
        return self.learning * _BOUND * (outputs / _BOUND).tanh()

    def _head_sizes(self) -> list[int]:
        return [self.horizon, self.horizon, 1, self.smoothers.count]

    def _spread(self, forecasts: Tensor, weights: Tensor, variances: Tensor) -> Tensor:
        """The standard deviation that the smoothers expect of their errors, with their disagreement."""
        disagreement = _mixed((forecasts - _mixed(forecasts, weights)[:, None]).square(), weights)
        return 1.2 * ((weights * variances) @ self.smoothers.variance_growth + disagreement + TINY).sqrt()


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    """A layer that changes nothing at first. Random weights would be noise that takes long to unlearn."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _mixed(forecasts: Tensor, weights: Tensor) -> Tensor:
    return (forecasts * weights[..., None]).sum(1)
