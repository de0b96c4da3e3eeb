"""What other columns add to a series at each step of a window and of its horizon."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad

from trainer.models.smoothing import TINY
from trainer.schema import Schema

_MOST_LAGS, _MOST_KNOWN_LAGS = 96, 8
_HIDDEN = 16


class Lags(nn.Module):
    """A weighted sum of some columns' recent values. Each series has its own multiple of each column's effect."""

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: tuple[float, ...], scale: tuple[float, ...], context: int, lags: int, series: int) -> None:
        super().__init__()
        self.context, self.is_one_series = context, series <= 2
        self.register_buffer("mean", torch.tensor(mean)[:, None], persistent=False)
        self.register_buffer("scale", torch.tensor(scale)[:, None], persistent=False)
        self.roots = nn.Parameter(torch.zeros(1, 2 * len(mean), lags))
        self.gates = nn.Embedding.from_pretrained(torch.zeros(series, len(mean)), freeze=False)

    def forward(self, columns: Tensor, series: Tensor, relative_size: Tensor) -> Tensor:
        """From [batch, columns, time]. `relative_size` is that of the target's window, over the target's usual size."""
        past = columns[..., : self.context]
        centred = (columns - past.mean(2, keepdim=True)) / self.scale
        if self.is_one_series:  # an effect that stays the same as the series grows
            other = centred / relative_size[..., None].clamp(min=0.05)
        else:  # an effect of the column's relative change, which suits series of any size
            other = centred * (self.mean.abs() + self.scale) / (past.abs().mean(2, keepdim=True) + TINY)
        gates = 1 + 5 * self.gates(series)[..., None]
        features = torch.cat([centred.clamp(-10, 10) * gates, other.clamp(-10, 10) * gates], 1)
        # Squared, a weight grows quickly once it has begun to, and the many lags that do not matter stay near zero.
        weights = 20 * self.roots * (self.roots.abs() + 0.01)
        return conv1d(pad(features, (weights.shape[2] - 1, 0)), weights)[:, 0]


class Covariates(nn.Module):
    """The effect is in units of the target's usual change from one step to the next."""

    ahead: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        past, known, series = schema.inputs["past"], schema.inputs.get("known"), schema.inputs["series"].vocab_size or 0
        assert schema.target
        context, horizon = past.shape[0] or 0, schema.target.shape[0] or 0
        self.context, self.known_columns = context, len(known.columns) if known else 0
        self.register_buffer("ahead", torch.arange(1.0, horizon + 1), persistent=False)
        if len(past.columns) > 1:
            self.past = Lags(past.mean[1:], past.scale[1:], context, min(context + 1, _MOST_LAGS), series)
        if known and known.columns:
            self.known = Lags(known.mean, known.scale, context, _MOST_KNOWN_LAGS, series)
            self.bends = nn.Sequential(nn.Linear(self.known_columns, _HIDDEN), nn.ReLU(), zero_linear(_HIDDEN, 1))
        if known and (calendar := (known.shape[1] or 0) - self.known_columns):
            self.calendar_roots = nn.Parameter(torch.zeros(calendar))

    def forward(self, others: Tensor, known: Tensor | None, series: Tensor, relative_size: Tensor) -> Tensor:
        """[batch, context + horizon], with a mean of zero over the context."""
        effect = others.new_zeros(others.shape[0], self.context + len(self.ahead))
        if hasattr(self, "past"):
            effect = effect + self.past(self._continued(others.transpose(1, 2)), series, relative_size)
        if known is not None and self.known_columns:
            columns = known[..., : self.known_columns]
            standard = ((columns - self.known.mean[:, 0]) / self.known.scale[:, 0]).asinh()
            effect = effect + self.known(columns.transpose(1, 2), series, relative_size) + self.bends(standard)[..., 0]
        if known is not None and hasattr(self, "calendar_roots"):
            weights = 100 * self.calendar_roots * (self.calendar_roots.abs() + 0.01)
            effect = effect + known[..., self.known_columns :] @ weights
        return effect - effect[:, : self.context].mean(1, keepdim=True)

    def _continued(self, columns: Tensor) -> Tensor:
        """Columns whose future is not known go back to their mean, as fast as they have forgotten their own past."""
        mean = columns.mean(2, keepdim=True)
        centred = (columns - mean) / self.past.scale
        memory = (centred[..., 1:] * centred[..., :-1]).sum(2) / (centred[..., :-1].square().sum(2) + TINY)
        future = mean + (columns[..., -1:] - mean) * memory.clamp(0, 1)[..., None] ** self.ahead
        return torch.cat([columns, future], 2)


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    """A layer that changes nothing at first. Random weights would be noise that takes long to unlearn."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
