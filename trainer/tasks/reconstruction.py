"""Give back the input. The target, if the data has one, is not used."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.settings import NonNegative
from trainer.data.batch import Batch
from trainer.errors import Refused
from trainer.schema import Schema
from trainer.tasks import metrics
from trainer.tasks.task import Task, wide
from trainer.tasks.terms import Count, describe_value


@dataclass
class Reconstruction(Task):
    """A model that returns (reconstruction, mean, log-variance) is a VAE, whose KL divergence is weighted by `beta`."""

    beta: NonNegative = 1.0

    target_kind = "unused"
    default_loss = "MSELoss"
    known_metrics = metrics.FOR_VALUES

    def describe(self) -> str:
        return "reconstruction"

    def model_sizes(self, schema: Schema) -> dict[str, Any]:
        return schema.model_sizes() | {"out_features": schema.input.numel}

    def default_metrics(self) -> tuple[str, ...]:
        return ("mse",)

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, Count]:
        assert self.criterion
        total, count = self.criterion(self._rebuilt(output).reshape_as(batch.input), batch.input, batch.size)
        if not isinstance(output, tuple):
            return total, count
        mean, log_variance = map(wide, output[1:])
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        if self.criterion.is_summed:  # then so is the divergence, and must make up for the step's division as well
            divergence = divergence * count
        return total + self.beta * divergence, count

    def compared(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.predict(output)["prediction"], batch.input

    def predict(self, output: Any) -> dict[str, Any]:
        rebuilt = self._rebuilt(output)
        rebuilt = rebuilt.reshape(len(rebuilt), *self.schema.input.shape)  # type: ignore[arg-type]
        return {"prediction": torch.sigmoid(rebuilt) if self.output_meaning()["activation"] else rebuilt}

    def output_meaning(self) -> dict[str, Any]:
        return {"activation": "sigmoid" if self.loss_is(nn.BCEWithLogitsLoss) else None}

    def check(self, output: Any, batch: Batch) -> None:
        assert self.criterion
        is_one_tensor = isinstance(batch.input, Tensor) and batch.input.is_floating_point()
        has_its_parts = not isinstance(output, tuple) or len(output) == 3
        if not (is_one_tensor and has_its_parts and self._rebuilt(output).numel() == batch.input.numel()):
            found, wanted = describe_value(output), describe_value(batch.input)
            raise Refused(f"The model returns {found}, but it is to give back its input, {wanted}.")
        self.criterion.check_target(batch.input)
        self.criterion.check_activation(self._rebuilt(output))

    def _rebuilt(self, output: Any) -> Tensor:
        return wide(output[0] if isinstance(output, tuple) else output)
