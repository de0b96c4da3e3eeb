"""What other columns add to a series at each step of a window and of its horizon."""

import torch
from torch import Tensor, nn

from trainer.models.smoothing import TINY
from trainer.schema import Field, Schema

_KNOTS = (-1.2, -0.6, 0.0, 0.6, 1.2)  # where the effect of a known column may bend, in standard deviations


class Sparse(nn.Module):
    """A weighted sum over the last dimension, in which the weights that do not matter stay near zero.

    Each weight is about the square of its parameter, so it is slow to start and then grows quickly.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.roots = nn.Parameter(torch.zeros(size))

    def forward(self, features: Tensor) -> Tensor:
        return features @ (40 * self.roots * (self.roots.abs() + 0.02))


class Lags(nn.Module):
    """A weighted sum of columns at their `Field.lags`. Each series has its own multiple of each column's effect."""

    mean: Tensor
    scale: Tensor
    cells: Tensor
    columns: Tensor

    def __init__(self, field: Field, first_column: int, context: int, horizon: int, series: int) -> None:
        super().__init__()
        mean, scale, lags = field.mean[first_column:], field.scale[first_column:], field.lags[first_column:]
        self.context, self.is_one_series = context, series <= 2  # the first stands for any that is new
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.register_buffer("scale", torch.tensor(scale), persistent=False)
        # For each step and pair of column and lag, a place among the flattened columns. One more holds a zero.
        pairs = torch.tensor([(column, lag) for column, its_lags in enumerate(lags) for lag in its_lags])
        steps = torch.arange(context + horizon)[:, None] - pairs[:, 1]
        cells = torch.where(steps >= 0, steps * len(mean) + pairs[:, 0], (context + horizon) * len(mean))
        self.register_buffer("cells", cells, persistent=False)
        self.register_buffer("columns", pairs[:, 0].contiguous(), persistent=False)
        self.weights = nn.ModuleList([Sparse(len(pairs)), Sparse(len(pairs))])
        self.gates = nn.Parameter(torch.zeros(series, len(mean)))

    def forward(self, columns: Tensor, series: Tensor, relative_size: Tensor) -> Tensor:
        """From [batch, time, columns]. `relative_size` is that of the target's window, over the target's usual size."""
        past = columns[:, : self.context]
        centred = (columns - past.mean(1, keepdim=True)) / self.scale
        if self.is_one_series:  # an effect that stays the same as the series grows
            rescaled = centred / relative_size[..., None].clamp(min=0.05)
        else:  # an effect of the column's relative change, which suits series of any size
            rescaled = centred * (self.mean.abs() + self.scale) / (past.abs().mean(1, keepdim=True) + TINY)
        gates = 1 + 5 * self.gates[series][:, None, self.columns]
        first, second = (self._lagged(features) * gates for features in (centred, rescaled))
        return self.weights[0](first) + self.weights[1](second)

    def _lagged(self, columns: Tensor) -> Tensor:
        """[batch, time, pairs]."""
        flat = nn.functional.pad(columns.clamp(-10, 10).flatten(1), (0, 1))
        return flat.index_select(1, self.cells.flatten()).unflatten(1, self.cells.shape)


class Covariates(nn.Module):
    """The effect is in units of the target's usual change from one step to the next."""

    ahead: Tensor
    knots: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        past, known = schema.inputs["past"], schema.inputs.get("known")
        assert schema.target
        self.context, horizon = past.shape[0] or 0, schema.target.shape[0] or 0
        sizes = (self.context, horizon, schema.inputs["series"].vocab_size or 0)
        self.known_columns = len(known.columns) if known else 0
        calendar_columns = (known.shape[1] or 0) - self.known_columns if known else 0
        self.register_buffer("ahead", torch.arange(1.0, horizon + 1)[:, None], persistent=False)
        self.register_buffer("knots", torch.tensor(_KNOTS), persistent=False)
        self.past = Lags(past, 1, *sizes) if len(past.columns) > 1 else None
        self.known = Lags(known, 0, *sizes) if known and known.columns else None
        self.bends = Sparse(self.known_columns * len(_KNOTS)) if self.known else None
        self.calendar = Sparse(calendar_columns) if calendar_columns else None

    def forward(self, others: Tensor, known: Tensor | None, series: Tensor, relative_size: Tensor) -> Tensor:
        """[batch, context + horizon], with a mean of zero over the context."""
        effect = others.new_zeros(others.shape[0], self.context + len(self.ahead))
        if self.past:
            effect = effect + self.past(self._continued(others, self.past.scale), series, relative_size)
        if known is not None and self.known and self.bends:
            columns = known[..., : self.known_columns]
            standard = ((columns - self.known.mean) / self.known.scale).clamp(-4, 4)
            bent = (standard[..., None] - self.knots).abs().flatten(2)
            effect = effect + self.known(columns, series, relative_size) + self.bends(bent / 2)
        if known is not None and self.calendar:
            effect = effect + 2 * self.calendar(known[..., self.known_columns :])
        return effect - effect[:, : self.context].mean(1, keepdim=True)

    def _continued(self, columns: Tensor, scale: Tensor) -> Tensor:
        """Columns whose future is not known go back to their mean, as fast as they have forgotten their own past."""
        mean = columns.mean(1, keepdim=True)
        centred = (columns - mean) / scale
        memory = (centred[:, 1:] * centred[:, :-1]).sum(1) / (centred[:, :-1].square().sum(1) + TINY)
        future = mean + (columns[:, -1:] - mean) * memory.clamp(0, 1)[:, None] ** self.ahead
        return torch.cat([columns, future], 1)
