"""One or several numbers for each sample."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.batch import Batch, Padded
from trainer.errors import Refused
from trainer.tasks import metrics
from trainer.tasks.task import Task, wide
from trainer.tasks.terms import Count, describe_value

DISTANCES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)


class Regression(Task):
    """If the target has a scale, the model works in standard deviations, and metrics in the target's units."""

    target_kind = "values"
    default_loss = "MSELoss"
    known_metrics = metrics.FOR_VALUES
    trivial_name = "the mean"

    def describe(self) -> str:
        return "regression"

    def default_metrics(self) -> tuple[str, ...]:
        return ("rmse", "mae", "r2")

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, Count]:
        assert self.criterion
        values, target = self._aligned(output, batch, standard=self.criterion.is_a(*DISTANCES))
        weight = None if isinstance(batch.target, Padded) else batch.weight  # without padding, rows are not samples
        return self.criterion(values, target, len(target), weight)

    def compared(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        values, target = self._aligned(output, batch, standard=False)
        return self._expected(values), target

    def predict(self, output: Any) -> dict[str, Any]:
        assert self.schema.target
        shape = [-1 if size is None else size for size in self.schema.target.shape]
        return {"prediction": self._expected(self._in_units(wide(output).reshape(len(output), *shape)))}

    def output_meaning(self) -> dict[str, Any]:
        assert self.schema.target and self.criterion
        if self._is_scaled:
            return {"multiply_by": self.schema.target.scale, "then_add": self.schema.target.mean}
        return {"activation": self._activation()}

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
    def _is_scaled(self) -> bool:
        """torch's other losses give the output a meaning of their own, such as the logarithm of a rate."""
        assert self.schema.target and self.criterion
        return bool(self.schema.target.scale) and (self.criterion.is_a(*DISTANCES) or not self.criterion.is_torch)

    def _statistics(self, like: Tensor) -> tuple[Tensor, Tensor]:
        assert self.schema.target
        if (kind := (like.dtype, like.device)) not in self._moments:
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
        return values * scale + mean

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
        return getattr(values, activation)() if activation else values

    def _aligned(self, output: Any, batch: Batch, standard: bool) -> tuple[Tensor, Tensor]:
        """Both in the target's shape, without padding. Broadcasting [N, 1] against [N] would be silently wrong."""
        values, target, mask = wide(output), batch.target, None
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
