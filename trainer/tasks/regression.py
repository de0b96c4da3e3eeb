"""One or several numbers for each sample."""

from typing import Any

from torch import Tensor, nn

from trainer.data.batch import Batch, Padded
from trainer.errors import Refused
from trainer.tasks import metrics
from trainer.tasks.classification import refuse_double_activation
from trainer.tasks.losses import Count
from trainer.tasks.task import Task, describe_value, wide


class Regression(Task):
    target_kind = "values"
    default_loss = "MSELoss"
    known_metrics = metrics.FOR_VALUES

    def describe(self) -> str:
        return "regression"

    def default_metrics(self) -> tuple[str, ...]:
        return ("rmse", "mae", "r2")

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, Count]:
        assert self.criterion
        values, target = self._aligned(output, batch)
        return self.criterion(values, target, len(target))

    def compared(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._aligned(output, batch)

    def predict(self, output: Any) -> dict[str, Any]:
        assert self.schema.target
        values, target = wide(output), self.schema.target
        shape = [-1 if size is None else size for size in target.shape]
        return {"prediction": values.reshape(len(values), *shape)}

    def check(self, output: Any, batch: Batch) -> None:
        assert self.criterion
        if self.criterion.is_a(nn.NLLLoss, nn.MultiMarginLoss, nn.CrossEntropyLoss) and batch.target[0].numel() == 1:
            raise Refused(
                f"task.loss: {self.criterion.name} takes class labels, but the target is {describe_value(batch.target)}"
                f" and the output {describe_value(output)}. Use task=classification, or a loss such as MSELoss."
            )
        self._aligned(output, batch)
        refuse_double_activation(self, output)

    def _aligned(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Both in the target's shape, without padding. Broadcasting [N, 1] against [N] would be silently wrong."""
        values, target, mask = wide(output), batch.target, None
        if isinstance(target, Padded):
            target, mask = target
        if not isinstance(target, Tensor):
            raise Refused(f"Regression needs a target of numbers, but it is {describe_value(target)}.")
        if values.shape != target.shape:
            flat = (len(target), target[0].numel())
            if values.shape != flat and values.squeeze().shape != target.squeeze().shape:
                raise Refused(
                    f"The model's output is {describe_value(values)}, but the target is {describe_value(target)}."
                )
            values = values.reshape(target.shape)
        return (values, target) if mask is None else (values[mask], target[mask])
