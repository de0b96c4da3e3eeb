"""One class for each sample, token or pixel; or several labels for each sample."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trainer.data.batch import Batch, Padded
from trainer.data.source import TargetKind
from trainer.data.targets import IGNORED
from trainer.errors import Refused
from trainer.tasks import metrics
from trainer.tasks.losses import Count
from trainer.tasks.task import Task, describe_value, final_activation, wide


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
        return ("accuracy", "f1", "auroc") if len(self.classes) == 2 else ("accuracy", "f1")

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, Count]:
        assert self.criterion
        scores, labels = self._flattened(wide(output), batch)
        if not self.criterion.is_torch:
            plain = not isinstance(batch.target, Padded)
            return (
                self.criterion(wide(output), batch.target, batch.size)
                if plain
                else self.criterion(scores, labels, len(labels))
            )
        if self.criterion.is_a(nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss):
            return self.criterion(self._as_logits(scores), labels, batch.size)
        if labels.is_floating_point():
            raise Refused(f"data.mixup blends labels, which CrossEntropyLoss takes and {self.criterion.name} does not.")
        # The other losses compare each score with a number.
        scores, labels = scores[labels != IGNORED], labels[labels != IGNORED]
        wanted = labels[:, None] if scores.shape[1] == 1 else nn.functional.one_hot(labels, scores.shape[1])
        wanted = 2 * wanted - 1 if self.criterion.is_a(nn.SoftMarginLoss) else wanted
        return self.criterion(scores, wanted.to(scores.dtype), batch.size)

    def compared(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        assert self.criterion
        scores, labels = self._flattened(wide(output), batch)
        counted = labels != getattr(self.criterion.function, "ignore_index", IGNORED)
        return self._as_logits(scores)[counted], labels[counted]

    def predict(self, output: Any) -> dict[str, Any]:
        scores = self._classes_last(wide(output))
        probabilities = self._as_logits(scores).softmax(-1)
        names = [*self.classes, *range(len(self.classes), probabilities.shape[-1])]

        def named(index: Any) -> Any:
            return list(map(named, index)) if isinstance(index, list) else names[index]

        return {"prediction": named(probabilities.argmax(-1).tolist()), "probabilities": probabilities}

    def logits(self, output: Any, batch: Batch) -> Tensor:
        return self._as_logits(self._flattened(wide(output), batch)[0])

    def output_meaning(self) -> dict[str, Any]:
        """A single score is the logit of the second class, and takes a sigmoid."""
        return {"activation": _activation(self, "softmax")}

    def trivial_output(self, batch: Batch) -> Tensor:
        return _shares(self, batch, Tensor.log)

    def check(self, output: Any, batch: Batch) -> None:
        assert self.criterion and self.schema.target
        scores, _ = self._flattened(wide(output), batch)
        width, classes = scores.shape[1], len(self.classes)
        unseen_may_exist = width > classes and not self.schema.target.classes_complete
        if width != classes and (width, classes) != (1, 2) and not unseen_may_exist:
            raise self._misfit(output, batch)
        refuse_double_activation(self, output)
        refuse_raw_scores(self, scores)

    def _flattened(self, output: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Scores [N, classes] and labels [N], with one row for each sample, token or pixel."""
        labels = batch.target
        if isinstance(labels, Padded):
            labels = labels.values.masked_fill(~labels.mask, IGNORED)
        if (labels.ndim == 1 or labels.is_floating_point()) and output.ndim == 2 and len(output) == len(labels):
            return output, labels
        scores = self._classes_last(output)
        if scores.shape[:-1] != labels.shape and (*scores.shape[:-1], 1) != labels.shape:
            raise self._misfit(output, batch)
        return scores.reshape(-1, scores.shape[-1]), labels.reshape(-1)

    def _classes_last(self, output: Tensor) -> Tensor:
        """Sequence models put the classes last, and convolutions second."""
        assert self.schema.target
        dims = 0 if self.schema.target.shape == (1,) else len(self.schema.target.shape)
        if output.ndim == dims + 1:
            return output[..., None]
        second, last = (output.shape[axis] == len(self.classes) for axis in (min(1, output.ndim - 1), -1))
        return output.movedim(1, -1) if (dims > 1 and (second or not last)) or (second and not last) else output

    def _as_logits(self, scores: Tensor) -> Tensor:
        if self.criterion and self.criterion.is_a(nn.BCELoss):
            scores = scores.logit(eps=1e-7)
        return nn.functional.pad(scores, (1, 0)) if scores.shape[-1] == 1 and len(self.classes) == 2 else scores

    def _misfit(self, output: Any, batch: Batch) -> Refused:
        target = batch.target.values if isinstance(batch.target, Padded) else batch.target
        return Refused(
            f"The model's output is {describe_value(output)}, but the target is {describe_value(target)} with "
            f"{len(self.classes)} classes, which takes an output of {[*target.shape, len(self.classes)]}."
        )


class MultiLabel(Task):
    """The model gives one logit for each label, and any number of the labels may hold."""

    target_kind = "classes"
    default_loss = "BCEWithLogitsLoss"
    known_metrics = metrics.FOR_LABELS
    trivial_name = "the commoner answer"

    def describe(self) -> str:
        return "multi-label classification"

    def default_metrics(self) -> tuple[str, ...]:
        return ("accuracy", "f1", "auroc")

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, Count]:
        assert self.criterion
        if not self.criterion.is_a(nn.MultiLabelMarginLoss):
            return super().loss(wide(output), batch)
        holds, places = batch.target.sort(dim=1, descending=True, stable=True)  # it takes the labels' indices, then -1
        return self.criterion(wide(output), places.masked_fill(holds == 0, -1), batch.size)

    def output_meaning(self) -> dict[str, Any]:
        return {"activation": _activation(self, "sigmoid")}

    def trivial_output(self, batch: Batch) -> Tensor:
        return _shares(self, batch, Tensor.logit)

    def compared(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._as_logits(output), batch.target

    def predict(self, output: Any) -> dict[str, Any]:
        assert self.schema.target and self.schema.target.classes
        labels, logits = self.schema.target.classes, self._as_logits(output)
        chosen = [[label for label, holds in zip(labels, row, strict=True) if holds] for row in (logits > 0).tolist()]
        return {"prediction": chosen, "probabilities": torch.sigmoid(logits)}

    def check(self, output: Any, batch: Batch) -> None:
        if wide(output).shape != batch.target.shape:
            found, wanted = describe_value(output), describe_value(batch.target)
            raise Refused(f"The model's output is {found}, but the target is {wanted}, and each label takes a logit.")
        refuse_double_activation(self, output)

    def _as_logits(self, output: Any) -> Tensor:
        return wide(output).logit(eps=1e-7) if self.criterion and self.criterion.is_a(nn.BCELoss) else wide(output)


def _activation(task: Task, usual: str) -> str | None:
    """A model trained with BCELoss gives probabilities already."""
    return None if task.criterion and task.criterion.is_a(nn.BCELoss) else usual


def _shares(task: Task, batch: Batch, as_score: Callable[[Tensor], Tensor]) -> Tensor:
    """How common each class or label is in training, for every sample."""
    assert task.schema.target
    shares = torch.tensor(task.schema.target.mean, device=batch.target.device).clamp(1e-6, 1 - 1e-6)
    return (as_score(shares) if _activation(task, "any") else shares).expand(batch.size, -1)


def refuse_double_activation(task: Task, output: Tensor) -> None:
    assert task.criterion
    activation = final_activation(output)
    if activation and task.criterion.is_a(nn.CrossEntropyLoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss):
        raise Refused(
            f"The model ends in a {activation}, and {task.criterion.name} would apply one again. "
            f"Remove the {activation}, so that the model returns raw scores."
        )
    if task.criterion.is_a(nn.BCELoss) and not activation and not bool(((output >= 0) & (output <= 1)).all()):
        raise Refused("task.loss: BCELoss takes probabilities, but the model gives raw scores. Use BCEWithLogitsLoss.")


def refuse_raw_scores(task: Task, scores: Tensor) -> None:
    assert task.criterion
    if task.criterion.is_a(nn.NLLLoss, nn.KLDivLoss) and not bool((scores.logsumexp(-1).abs() < 0.05).all()):
        raise Refused(
            f"task.loss: {task.criterion.name} takes log-probabilities, but the model does not end in a log-softmax."
        )
