"""A sequence of labels for each input, with no alignment between the two. Label 0 is the blank."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.batch import Batch, Padded, leaves
from trainer.errors import Refused
from trainer.tasks.losses import final_activation
from trainer.tasks.metrics import Metric
from trainer.tasks.task import Task, wide
from trainer.tasks.terms import Count, describe_value


def edit_distance(first: Sequence[int], second: Sequence[int]) -> int:
    row = list(range(len(second) + 1))
    for done, label in enumerate(first, start=1):
        above, row = row, [done]
        for index, other in enumerate(second):
            row.append(min(above[index] + (label != other), above[index + 1] + 1, row[index] + 1))
    return row[-1]


def _edits_and_lengths(decoded: Any, wanted: Any) -> Tensor:
    return torch.tensor([[edit_distance(*pair), len(pair[1])] for pair in zip(decoded, wanted, strict=True)])


class Ctc(Task):
    """The model gives scores [batch, steps, labels]. `cer` is edits per label; `accuracy` counts whole sequences."""

    default_loss = "CTCLoss"
    known_metrics = {  # noqa: RUF012
        "cer": Metric(_edits_and_lengths, lambda rows: (rows[:, 0].sum() / rows[:, 1].sum()).item()),
        "accuracy": Metric(_edits_and_lengths, lambda rows: (rows[:, 0] == 0).double().mean().item()),
    }

    def describe(self) -> str:
        return "sequence labelling"

    def default_metrics(self) -> tuple[str, ...]:
        return ("cer", "accuracy")

    def forward(self, model: Callable[..., Any], batch: Batch) -> Any:
        """In evaluation, padded steps score every label alike, which reads as the blank."""
        output = super().forward(model, batch)
        if self.training or not isinstance(output, Tensor) or output.ndim != 3:  # `check` refuses the last two
            return output
        is_padding = torch.arange(output.shape[1], device=output.device) >= self._steps(output, batch)[:, None]
        return output.masked_fill(is_padding[..., None], 0)

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, Count]:
        """Each sample's loss is divided by its number of labels, as in torch's mean."""
        assert self.criterion
        labels, lengths = self._labels(batch)
        log_probabilities = wide(output).log_softmax(2).transpose(0, 1)
        zero_infinity = getattr(self.criterion.function, "zero_infinity", False)
        steps = self._steps(output, batch)
        losses = nn.functional.ctc_loss(log_probabilities, labels, steps, lengths, 0, "none", zero_infinity)
        if self.criterion.is_summed:
            return losses.sum() * batch.size, batch.size
        return (losses / lengths.clamp(min=1)).sum(), batch.size

    def compared(self, output: Any, batch: Batch) -> tuple[Any, Any]:
        paths = zip(output.argmax(2), self._steps(output, batch), strict=True)
        decoded = [_collapse(path[:steps]) for path, steps in paths]
        return decoded, [row[:length].tolist() for row, length in zip(*self._labels(batch), strict=True)]

    def predict(self, output: Any) -> dict[str, Any]:
        return {"prediction": [_collapse(path) for path in wide(output).argmax(2)]}

    def check(self, output: Any, batch: Batch) -> None:
        target, function = self.schema.target, self.criterion and self.criterion.function
        if type(function) is not nn.CTCLoss or function.blank != 0:
            raise Refused("task.loss: task=ctc takes CTCLoss, with 0 as the blank.")
        if not target or len(target.shape) != 1 or not target.classes:
            raise Refused(f"CTC needs a sequence of labels from 1 up for each sample, but the target is {target}.")
        if wide(output).ndim != 3 or output.shape[2] < len(target.classes) or final_activation(output):
            raise Refused(
                f"CTC takes raw scores [batch, steps, {len(target.classes)}], but the model's output is "
                f"{describe_value(output)}."
            )
        labels, lengths = self._labels(batch)
        if bool(((labels > 0) != (torch.arange(labels.shape[1], device=labels.device) < lengths[:, None])).any()):
            raise Refused("CTC keeps the label 0 for the blank, but a target holds it. Number the labels from 1.")
        if bool((self._steps(output, batch) < lengths).any()):
            raise Refused(f"The model's output, {describe_value(output)}, has fewer steps than a target has labels.")

    def _labels(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Arrays may pad their labels with 0 or -100."""
        if isinstance(batch.target, Padded):
            return batch.target.values, batch.target.mask.sum(1)
        return batch.target.clamp(min=0), (batch.target > 0).sum(1)

    def _steps(self, output: Tensor, batch: Batch) -> Tensor:
        """How many of the output's steps are not padding, allowing for a model that shortens the sequence."""
        mask = next((leaf for leaf in leaves(batch.input) if getattr(leaf, "dtype", None) == torch.bool), None)
        if mask is None:
            return torch.full(output.shape[:1], output.shape[1], device=output.device)
        return (mask.sum(1) * output.shape[1] + mask.shape[1] - 1) // mask.shape[1]


def _collapse(path: Tensor) -> list[int]:
    return [label for label in path.unique_consecutive().tolist() if label]
