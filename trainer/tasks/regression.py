"""One or several numbers for each sample."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.settings import TaskConfig
from trainer.data.batch import Batch, Padded
from trainer.errors import Refused
from trainer.schema import Schema
from trainer.tasks import metrics
from trainer.tasks.quantiles import Levels, Quantiles
from trainer.tasks.task import Task, wide
from trainer.tasks.terms import LossValue, describe_value

DISTANCES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_LARGEST_LOG = 15.0


class Regression(Task):
    """If the target has a scale, the model works in standard deviations, and metrics in the target's units.

    For a long-tailed target the model gives the logarithm of its ratio to the mean, and the loss is Poisson deviance.
    Small values then count too, and the prediction is still the mean, which a squared error in logarithms would miss.
    """

    target_kind = "values"
    default_loss = "MSELoss"
    known_metrics = metrics.FOR_VALUES
    trivial_name = "the mean"
    quantiles: Levels = ()
    _works_in_logs = False

    def __init__(self, quantiles: Levels = ()) -> None:
        if quantiles:
            self.quantiles = tuple(sorted(set(quantiles)))

    def describe(self) -> str:
        return "regression"

    def default_metrics(self) -> tuple[str, ...]:
        return ("rmse", "mae", "r2", *self._quantile_metrics)

    def model_sizes(self, schema: Schema) -> dict[str, Any]:
        sizes = super().model_sizes(schema)
        if self.quantiles:
            sizes |= {"out_features": sizes["out_features"] * (1 + len(self.quantiles)), "quantiles": self.quantiles}
        return sizes

    def bind(self, schema: Schema, config: TaskConfig, model: nn.Module) -> None:
        if self.quantiles:
            self.intervals = Quantiles(self.quantiles)
            self.known_metrics = {**self.known_metrics, **self.intervals.metrics()}
        super().bind(schema, config, model)
        assert self.criterion and schema.target
        is_default = type(self) is Regression and not config.loss and not self.quantiles
        self._works_in_logs = is_default and schema.target.long_tailed
        if self.quantiles and (self._activation() or schema.target.is_variable):
            raise Refused("task.quantiles takes a target of a fixed size, and a loss on its values such as MSELoss.")

    def forward(self, model: Callable[..., Any], batch: Batch) -> Any:
        output = super().forward(model, batch)
        if not self.quantiles or self.training:
            return output
        return self.intervals.calibrated(self._by_value(wide(output)))

    def loss(self, output: Any, batch: Batch) -> LossValue:
        assert self.criterion
        if self._works_in_logs:
            return self._deviance(output, batch)
        is_distance = self.criterion.is_a(*DISTANCES)
        if (
            isinstance(batch.target, Padded)
            and is_distance
            and self.criterion.is_torch
            and not self.criterion.is_summed
        ):
            return self._masked_distance(output, batch)
        values, target = self._aligned(output, batch, standard=is_distance)
        weight = None if isinstance(batch.target, Padded) else batch.weight  # without padding, rows are not samples
        point_loss = self.criterion(values, target, len(target), weight)
        if not self.quantiles:
            return point_loss
        losses = 2 * self.intervals.losses(*self._aligned_quantiles(output, batch, standard=True))
        if weight is None:
            return {"point": point_loss, "quantiles": (losses.sum(), losses.numel())}
        by_sample = losses.reshape(len(weight), -1).mean(1)
        return {"point": point_loss, "quantiles": ((by_sample * weight).sum(), weight.sum())}

    def measure(self, output: Any, batch: Batch) -> dict[str, Any]:
        if not self.quantiles:
            return super().measure(output, batch)
        point, target = self.compared(output, batch)
        of_points = {name: metric for name, metric in self.metrics.items() if not metric.takes_quantiles}
        rows = {name: metric.measure(point, target) for name, metric in of_points.items()}
        if self._has_quantiles(output):  # which the baseline has not
            quantiles, _ = self._aligned_quantiles(output, batch, standard=False)
            rows |= {name: self.metrics[name].measure(quantiles, target) for name in self.metrics if name not in rows}
            rows["stretches"] = self.intervals.count_stretches(point, quantiles, target, batch.size)
        return rows

    def clear_calibration(self) -> None:
        if self.quantiles:
            self.intervals.stretch.fill_(1)

    def calibrate(self, rows: dict[str, Any]) -> None:
        if self.quantiles:
            self.intervals.calibrate(rows["stretches"])

    def compared(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        values, target = self._aligned(output, batch, standard=False)
        return self._expected(values), target

    def predict(self, output: Any) -> dict[str, Any]:
        assert self.schema.target
        if self.quantiles:
            names = ["prediction", *(f"prediction_q{level:g}" for level in self.quantiles)]
            columns = self._by_value(wide(output)).unbind(-1)
            return dict(zip(names, (self._bounded(self._in_units(column)) for column in columns), strict=True))
        shape = [-1 if size is None else size for size in self.schema.target.shape]
        return {"prediction": self._expected(self._in_units(wide(output).reshape(output.shape[0], *shape)))}

    def output_meaning(self) -> dict[str, Any]:
        assert self.schema.target and self.criterion
        levels = {"last_dimension": ["prediction", *self.quantiles]} if self.quantiles else {}
        target = self.schema.target
        if self._works_in_logs:
            return {"activation": "exp", "multiply_by": target.mean, "at_most": [target.ceiling]}
        if self._is_scaled:
            floors = {"at_least": [0 if is_so else None for is_so in target.never_negative]}
            floors = floors if any(target.never_negative) else {}
            return {"multiply_by": target.scale, "then_add": target.mean, **floors, **levels}
        return {"activation": self._activation(), **levels}

    def trivial_output(self, batch: Batch) -> Tensor | None:
        assert self.schema.target
        if not self.schema.target.mean or self._activation():
            return None
        mean = batch.target.new_tensor(self.schema.target.mean).view(batch.target.shape[1:])
        return (0 * mean if self._is_scaled else mean).expand_as(batch.target)

    def check(self, output: Any, batch: Batch) -> None:
        assert self.criterion
        values, target = self._aligned(output, batch, standard=False)
        takes_labels = self.criterion.is_a(nn.NLLLoss, nn.MultiMarginLoss)
        if takes_labels or (self.criterion.is_a(nn.CrossEntropyLoss) and target[0].numel() == 1):
            raise Refused(
                f"task.loss: {self.criterion.name} takes class labels, but the target is {describe_value(target)} and "
                f"the output {describe_value(values)}. Use task=classification, or a loss such as MSELoss."
            )
        self.criterion.check_activation(output)
        self.criterion.check_log_probabilities(values)

    @property
    def _quantile_metrics(self) -> tuple[str, ...]:
        return ("pinball", "coverage") if self.quantiles else ()

    def _has_quantiles(self, output: Tensor) -> bool:
        assert self.schema.target
        return bool(self.quantiles) and output[0].numel() != self.schema.target.numel

    def _by_value(self, output: Tensor) -> Tensor:
        """In the target's shape, with one more dimension for the point prediction and each quantile."""
        assert self.schema.target
        shape = [*(size or 0 for size in self.schema.target.shape), 1 + len(self.quantiles)]
        if math.prod(output.shape[1:]) != math.prod(shape):
            extra = f", and each needs a prediction and {len(self.quantiles)} quantiles" * bool(self.quantiles)
            found = describe_value(output)
            raise Refused(f"The model's output is {found}, but the target is {self.schema.target}{extra}.")
        return output.reshape(-1, *shape)

    def _aligned_quantiles(self, output: Any, batch: Batch, standard: bool) -> tuple[Tensor, Tensor]:
        """The quantiles, along a last dimension, and the target."""
        pairs = [self._aligned(values, batch, standard) for values in self._by_value(wide(output))[..., 1:].unbind(-1)]
        return torch.stack([values for values, _ in pairs], -1), pairs[0][1]

    @property
    def _is_scaled(self) -> bool:
        """Whether the model works in standard deviations. torch's other losses give the output their own meaning."""
        assert self.schema.target and self.criterion
        return bool(self.schema.target.scale) and (self.criterion.is_a(*DISTANCES) or not self.criterion.is_torch)

    def _statistics(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The target's mean and scale, as tensors of this one's type and device."""
        assert self.schema.target
        kind = (like.dtype, like.device)
        if kind not in self._moments:
            moments = torch.tensor([self.schema.target.mean, self.schema.target.scale], dtype=like.dtype)
            self._moments[kind] = moments.to(like.device).unbind()
        return self._moments[kind]

    @cached_property
    def _moments(self) -> dict[tuple[torch.dtype, torch.device], Any]:
        return {}

    def _in_units(self, values: Tensor) -> Tensor:
        if not self._is_scaled:
            return values
        mean, scale = self._statistics(values)
        return values.exp() * mean if self._works_in_logs else values * scale + mean

    def _bounded(self, values: Tensor) -> Tensor:
        """Values in the target's units, kept from going below zero where the training rows never did."""
        target = self.schema.target
        if not target or not any(target.never_negative):
            return values
        if self._works_in_logs:
            return values.clamp(max=target.ceiling)
        return values.clamp(min=values.new_tensor([0 if is_so else -math.inf for is_so in target.never_negative]))

    def _masked_distance(self, output: Any, batch: Batch) -> LossValue:
        """Padding is given an error of zero. Picking the other values out would make the host wait for a GPU."""
        assert self.criterion
        padded, mask = batch.target
        is_real = mask.view(*mask.shape, *[1] * (padded.ndim - mask.ndim)).expand_as(padded)
        unmasked, count = replace(batch, target=padded), is_real.sum()
        values, target = (tensor.where(is_real, 0) for tensor in self._aligned(output, unmasked, standard=True))
        point_loss = self.criterion(values, target, len(target))[0], count
        if not self.quantiles:
            return point_loss
        quantiles = self._aligned_quantiles(output, unmasked, standard=True)[0].where(is_real[..., None], 0)
        return {"point": point_loss, "quantiles": (2 * self.intervals.losses(quantiles, target).sum(), count)}

    def _deviance(self, output: Any, batch: Batch) -> LossValue:
        assert self.schema.target
        logs, ratios = wide(output).reshape(batch.target.shape), batch.target.clamp(min=0) / self.schema.target.mean[0]
        # Far above any target it goes on as a straight line, so that one wild row cannot overflow.
        capped = logs.clamp(max=_LARGEST_LOG)
        expected = capped.exp() * (1 + logs - capped)
        losses = 2 * (torch.xlogy(ratios, ratios) - ratios * logs + expected - ratios)
        if batch.weight is None:
            return losses.sum(), len(losses)
        return (losses * batch.weight).sum(), batch.weight.sum()

    def _activation(self) -> str | None:
        """What turns the output into the value that it stands for, under this loss."""
        assert self.criterion
        is_log_rate = self.criterion.is_a(nn.PoissonNLLLoss) and self.criterion.function.log_input  # type: ignore[attr-defined]
        if is_log_rate:
            return "exp"
        if self.criterion.is_a(nn.KLDivLoss, nn.CrossEntropyLoss):
            return "softmax"
        return "sigmoid" if self.criterion.is_a(nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss) else None

    def _expected(self, values: Tensor) -> Tensor:
        activation = self._activation()
        if activation == "softmax":
            return values.softmax(-1)
        return getattr(values, activation)() if activation else self._bounded(values)

    def _aligned(self, output: Any, batch: Batch, standard: bool) -> tuple[Tensor, Tensor]:
        """The prediction and the target in the target's shape, without padding, standardised or in the target's units.

        Broadcasting [N, 1] against [N] would be silently wrong.
        """
        values, target, mask = wide(output), batch.target, None
        if self._has_quantiles(values):
            values = self._by_value(values)[..., 0]
        if isinstance(target, Padded):
            target, mask = target
        if not isinstance(target, Tensor):
            raise Refused(f"Regression needs a target of numbers, but it is {describe_value(target)}.")
        if values.shape != target.shape:
            if values.shape != (len(target), target[0].numel()) and values.squeeze().shape != target.squeeze().shape:
                found, wanted = describe_value(values), describe_value(target)
                raise Refused(f"The model's output is {found}, but the target is {wanted}.")
            values = values.reshape(target.shape)
        if standard and self._is_scaled:
            mean, scale = self._statistics(target)
            target = (target - mean) / scale
        else:
            values = self._in_units(values)
        return (values, target) if mask is None else (values[mask], target[mask])
