"""One class for each sample, token or pixel."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trainer.config.settings import TaskConfig
from trainer.data.batch import Batch, Padded
from trainer.data.source import TargetKind
from trainer.errors import Refused
from trainer.schema import Schema
from trainer.tasks import metrics
from trainer.tasks.losses import final_operation
from trainer.tasks.task import Task, wide
from trainer.tasks.terms import Count, describe_value


class Classification(Task):
    """The model gives a score for each class or, for two classes, a single logit."""

    target_kind: ClassVar[TargetKind] = "classes"
    default_loss = "CrossEntropyLoss"
    known_metrics = metrics.FOR_CLASSES
    trivial_name = "the commonest class"

    @property
    def classes(self) -> tuple[int | str, ...]:
        if not self.schema.target or not self.schema.target.classes:
            raise Refused(f"Classification needs class labels, but the target is {self.schema.target}.")
        return self.schema.target.classes

    def describe(self) -> str:
        return "binary classification" if len(self.classes) == 2 else "classification"

    def default_metrics(self) -> tuple[str, ...]:
        if len(self.classes) == 2:
            return ("accuracy", "f1", "auroc")
        # In a table, whole numbers are often counts or grades. Elsewhere they are the indices of classes.
        is_from_table = bool(self.schema.target and self.schema.target.columns)
        return (
            ("accuracy", "f1", "mae", "rmse") if is_from_table and "mae" in self.known_metrics else ("accuracy", "f1")
        )

    def bind(self, schema: Schema, config: TaskConfig, model: nn.Module) -> None:
        classes = (schema.target and schema.target.classes) or ()
        if numbers := [label for label in classes if isinstance(label, int)]:
            self.known_metrics = {**self.known_metrics, **metrics.for_numbered_classes(numbers)}
        super().bind(schema, config, model)

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, Count]:
        assert self.criterion
        scores, labels = self._flattened(wide(output), batch)
        if not self.criterion.is_torch:
            if isinstance(batch.target, Padded):
                return self.criterion(scores, labels, len(labels))
            return self.criterion(wide(output), batch.target, batch.size, batch.weight)
        if self.criterion.is_a(nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss):
            return self.criterion(self._as_logits(scores), labels, batch.size, batch.weight)
        if labels.is_floating_point():
            raise Refused(f"data.mixup blends labels, which CrossEntropyLoss takes and {self.criterion.name} does not.")
        # The other losses compare each score with a number.
        counted = labels != self.criterion.ignore_index
        weight = batch.weight
        if weight is not None:
            weight = weight.repeat_interleave(len(labels) // len(weight))[counted]
        scores, labels = scores[counted], labels[counted]
        wanted = labels[:, None] if scores.shape[1] == 1 else nn.functional.one_hot(labels, scores.shape[1])
        wanted = 2 * wanted - 1 if self.criterion.is_a(nn.SoftMarginLoss) else wanted
        return self.criterion(scores, wanted.to(scores.dtype), batch.size, weight)

    def compared(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        assert self.criterion
        scores, labels = self._flattened(wide(output), batch)
        counted = labels != self.criterion.ignore_index
        scores = self._as_logits(scores)
        return (scores, labels) if labels.is_cpu and counted.all() else (scores[counted], labels[counted])

    def given_to(self, metric: metrics.Metric, output: Any, compared: tuple[Any, ...]) -> tuple[Any, ...]:
        """Ours take a logit for each class. The user's own gets a single score as the model gave it."""
        is_ours = type(self).compared is Classification.compared and isinstance(output, Tensor)
        is_single = is_ours and self._classes_last(output).shape[-1] == 1
        if metric in self.known_metrics.values() or not is_single:
            return compared
        scores = compared[0][:, -1:] if output.ndim > 1 and output.shape[-1] == 1 else compared[0][:, -1]
        return scores.sigmoid() if self.loss_is(nn.BCELoss) else scores, compared[1]

    def predict(self, output: Any) -> dict[str, Any]:
        scores = self._classes_last(wide(output))
        probabilities = self._as_logits(scores).softmax(-1)
        names = [*self.classes, *range(len(self.classes), probabilities.shape[-1])]

        def named(index: Any) -> Any:
            return list(map(named, index)) if isinstance(index, list) else names[index]

        best = probabilities.argmax(-1)
        labels = [names[index] for index in best.tolist()] if best.ndim == 1 else named(best.tolist())
        return {"prediction": labels, "probabilities": probabilities}

    def logits(self, output: Any, batch: Batch) -> Tensor:
        return self._as_logits(self._flattened(wide(output), batch)[0])

    def output_meaning(self) -> dict[str, Any]:
        """A single score is the logit of the second class, and takes a sigmoid."""
        return {"activation": None if self.loss_is(nn.BCELoss) else "softmax"}

    def trivial_output(self, batch: Batch) -> Tensor:
        shares = training_shares(self.schema, batch)
        return shares if self.loss_is(nn.BCELoss) else shares.log()

    def check(self, output: Any, batch: Batch) -> None:
        assert self.criterion and self.schema.target
        self._find_class_axis(wide(output))
        scores, _ = self._flattened(wide(output), batch)
        width, classes = scores.shape[1], len(self.classes)
        unseen_may_exist = width > classes and not self.schema.target.classes_complete
        if width != classes and (width, classes) != (1, 2) and not unseen_may_exist:
            raise self._misfit(output, batch)
        self.criterion.check_activation(output)
        self.criterion.check_log_probabilities(scores)

    def _flattened(self, output: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Scores [N, classes] and labels [N], with one row for each sample, token or pixel."""
        labels = batch.target
        if isinstance(labels, Padded):
            assert self.criterion
            padding = ~labels.mask.view(*labels.mask.shape, *[1] * (labels.values.ndim - 2))
            labels = labels.values.masked_fill(padding, self.criterion.ignore_index)
        if (labels.ndim == 1 or labels.is_floating_point()) and output.ndim == 2 and len(output) == len(labels):
            return output, labels
        scores = self._classes_last(output)
        if scores.shape[:-1] != labels.shape and (*scores.shape[:-1], 1) != labels.shape:
            raise self._misfit(output, batch)
        return scores.reshape(-1, scores.shape[-1]), labels.reshape(-1)

    def _classes_last(self, output: Tensor) -> Tensor:
        assert self.schema.target
        dims = 0 if self.schema.target.shape == (1,) else len(self.schema.target.shape)
        if output.ndim == dims + 1:
            return output[..., None]
        return output.movedim(self.findings.get("class_axis") or self._class_axis_by_shape(output), -1)

    def _class_axis_by_shape(self, output: Tensor) -> int:
        """Sequence models put the classes last, and convolutions second."""
        if output.ndim < 3:
            return -1
        fits_second, fits_last = (output.shape[axis] == len(self.classes) for axis in (1, -1))
        if fits_second != fits_last:
            return 1 if fits_second else -1
        return 1 if output.ndim > 3 else -1

    def _find_class_axis(self, output: Tensor) -> None:
        """Settle the axis once, since a later batch may be as long as there are classes."""
        if output.ndim < 3 or "class_axis" in self.findings:
            return
        axis, operation = self._class_axis_by_shape(output), final_operation(output)
        if output.shape[1] == output.shape[-1]:  # the shape cannot tell, but the layer that made the scores can
            if operation.startswith(("Addmm", "Mm")):
                axis = 1 if output.stride(1) == 1 else -1
            elif operation.startswith("Convolution") and output.ndim == 3:
                axis = -1 if output.stride(1) == 1 else 1
        self.findings["class_axis"] = axis

    def _as_logits(self, scores: Tensor) -> Tensor:
        if self.loss_is(nn.BCELoss):
            scores = scores.logit(eps=1e-7)
        return nn.functional.pad(scores, (1, 0)) if scores.shape[-1] == 1 and len(self.classes) == 2 else scores

    def _misfit(self, output: Any, batch: Batch) -> Refused:
        target = batch.target.values if isinstance(batch.target, Padded) else batch.target
        return Refused(
            f"The model's output is {describe_value(output)}, but the target is {describe_value(target)} with "
            f"{len(self.classes)} classes, which takes an output of {[*target.shape, len(self.classes)]}."
        )


def training_shares(schema: Schema, batch: Batch) -> Tensor:
    """How common each class or label is in training, for every sample."""
    assert schema.target
    return torch.tensor(schema.target.mean, device=batch.target.device).clamp(1e-6, 1 - 1e-6).expand(batch.size, -1)
