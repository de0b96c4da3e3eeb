"""The next stretch of a series, from the stretch before it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.settings import TaskConfig
from trainer.data.batch import Batch, Padded
from trainer.errors import Refused
from trainer.schema import Field, Schema
from trainer.tasks import metrics
from trainer.tasks.regression import DISTANCES, Regression
from trainer.tasks.task import wide
from trainer.tasks.terms import LossValue

# Metrics of errors that are divided by their series' scale, with the place of that scale in `Batch.error_scales`.
_SCALED = {"mase": 0, "mse": 1}


class Forecasting(Regression):
    """`mase` and `mse` divide each error by a scale of its series, so that no series outweighs the rest.

    Where series have their own scales, values come raw and the loss is scaled as MASE is.
    """

    known_metrics = metrics.FOR_VALUES | {"mase": replace(metrics.FOR_VALUES["mae"], higher_is_better=False)}

    def describe(self) -> str:
        return "forecasting"

    def default_metrics(self) -> tuple[str, ...]:
        has_scales = bool(self._target.columns)  # as only data=series gives them
        return ("mase",) * has_scales + ("mse", "rmse", "mae") + self._quantile_metrics

    def bind(self, schema: Schema, config: TaskConfig, model: nn.Module) -> None:
        assert schema.target
        if schema.call == "keyword" and schema.target.own_scales and self.default_loss == Regression.default_loss:
            config = replace(config, loss=config.loss or "L1Loss")  # which makes the loss MASE itself
        super().bind(schema, config, model)
        season = schema.target.season
        self.trivial_name = "the last value" if season == 1 else f"the value {season} steps before"

    def forward(self, model: Callable[..., Any], batch: Batch) -> Any:
        if not self._target.own_scales:
            return super().forward(model, batch)
        if isinstance(batch.input, Tensor):  # a model that takes all columns at once gets each near 1
            sizes = batch.input.abs().mean(1, keepdim=True)
            output = super().forward(model, replace(batch, input=batch.input / (sizes + 1e-30)))
            output = self._by_value(wide(output)) * self._target_columns(sizes)[..., None]
        else:
            output = self._by_value(wide(super().forward(model, batch)))
        if not self.training:  # what has not been below zero, such as sales, is not forecast to be
            is_never_negative = self._target_columns(batch.input).amin(1, keepdim=True) >= 0
            output = torch.where(is_never_negative[..., None], output.relu(), output)
        return output if self.quantiles else output[..., 0]

    def loss(self, output: Any, batch: Batch) -> LossValue:
        if self._target.own_scales and self.loss_is(*DISTANCES):
            output, batch = self._divided(output, batch, "mase")
        return super().loss(output, batch)

    def measure(self, output: Any, batch: Batch) -> dict[str, Any]:
        rows = super().measure(output, batch)
        for name in rows.keys() & _SCALED.keys():
            if self._target.own_scales:
                compared = self.compared(*self._divided(output, batch, name))
            elif name == "mse":
                compared = self._aligned(output, batch, standard=True)
            else:
                compared = self._compared_in_scales(output, batch)
            rows[name] = self.metrics[name].measure(*compared)
        return rows

    def trivial_output(self, batch: Batch) -> Tensor | None:
        """The last season, repeated."""
        if not (self._target.columns and self._is_scaled):
            return None
        past, season = self._target_columns(batch.input), self._target.season
        steps = past.shape[1] - season + torch.arange(self._target.shape[0] or 0, device=past.device) % season
        return past[:, steps]

    def check(self, output: Any, batch: Batch) -> None:
        if self._target.own_scales and not self._is_scaled:
            assert self.criterion
            raise Refused(
                f"task.loss: {self.criterion.name} does not take forecasts in the series' own units. "
                "Use L1Loss, MSELoss, HuberLoss or a loss of your own."
            )
        super().check(output, batch)

    @property
    def _target(self) -> Field:
        assert self.schema.target
        return self.schema.target

    def _target_columns(self, inputs: Any) -> Tensor:
        """The targets' own past, from a batch's input."""
        if not isinstance(inputs, Tensor):
            return inputs["past"][..., :1]
        # One at a time, since a list of indices would have to be copied to the GPU, and waited for.
        return torch.stack([inputs[..., self.schema.input.columns.index(name)] for name in self._target.columns], -1)

    def _scales(self, batch: Batch, metric: str) -> Tensor:
        if batch.error_scales is None:
            raise Refused(f"task.metrics: {metric} needs the scale of each series, which only data=series gives.")
        return batch.error_scales[:, None, :, _SCALED[metric]]

    def _divided(self, output: Tensor, batch: Batch, metric: str) -> tuple[Tensor, Batch]:
        """The output and the batch, in the scales that this metric divides by."""
        scales, target = self._scales(batch, metric), batch.target
        target = Padded(target.values / scales, target.mask) if isinstance(target, Padded) else target / scales
        return output / (scales if output.ndim == 3 else scales[..., None]), replace(batch, target=target)

    def _compared_in_scales(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """What MASE compares, for a model that works in standard deviations."""
        forecast, target = self.compared(output, batch)
        scales = self._scales(batch, "mase")
        if isinstance(batch.target, Padded):
            scales = scales.expand_as(batch.target.values)[batch.target.mask]
        return forecast / scales, target / scales
