"""Metrics over a whole split. Each keeps a few rows for every batch; rows from all replicas are joined, then read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

Area = Callable[[Tensor, Tensor], float]  # under a curve, from scores and which of them are positive


@dataclass(frozen=True)
class Metric:
    measure: Callable[[Tensor, Tensor], Any]  # (output, target) -> a tensor, or a tuple of them, to join along dim 0
    compute: Callable[[Any], float]
    higher_is_better: bool | None = None
    accumulator: Any = None  # an object with `reset` and `update`, which takes the rows as they come
    takes_quantiles: bool = False  # in place of the prediction


def _sum_and_count(values: Tensor) -> Tensor:
    total = values.sum(dtype=torch.float32 if values.is_mps else torch.float64)
    return torch.stack([total, total.new_full((), values.numel())])[None]


def _mean(rows: Tensor) -> float:
    total, count = rows.sum(0).tolist()
    return total / count if count else math.nan


def mean_of(values: Callable[[Tensor, Tensor], Tensor], then: Callable[[float], float] = float) -> Metric:
    return Metric(lambda output, target: _sum_and_count(values(output, target)), lambda rows: then(_mean(rows)))


def _f1(hits: Tensor, predicted: Tensor, actual: Tensor) -> float:
    """The mean over the classes that occur or are predicted."""
    present = predicted + actual > 0
    return (2 * hits.double() / (predicted + actual))[present].mean().item() if present.any() else 0.0


def _f1_of_classes(rows: tuple[Tensor, Tensor, Tensor]) -> float:
    predicted, actual, classes = rows
    hits = actual[predicted == actual]
    counts = [labels.bincount(minlength=int(classes[0])) for labels in (hits, predicted, actual)]
    if classes[0] == 2:  # the second is the positive one
        counts = [count[1:] for count in counts]
    return _f1(*counts)


def _area_under_roc(scores: Tensor, positive: Tensor) -> float:
    """From the ranks of the positives, with ties sharing their rank."""
    positives, negatives = int(positive.sum()), int((~positive).sum())
    if not positives or not negatives or scores.isnan().any():
        return math.nan
    _, inverse, counts = scores.unique(return_inverse=True, return_counts=True)
    ranks = (counts.cumsum(0) - (counts.double() - 1) / 2)[inverse]
    return (ranks[positive].sum().item() - positives * (positives + 1) / 2) / (positives * negatives)


def _average_precision(scores: Tensor, positive: Tensor) -> float:
    """The precision at each distinct score, weighted by the recall that it adds."""
    if not positive.any() or scores.isnan().any():
        return math.nan
    _, inverse, counts = (-scores).unique(return_inverse=True, return_counts=True)
    hits = inverse[positive].bincount(minlength=len(counts)).double()
    return ((hits.cumsum(0) / counts.cumsum(0) * hits).sum() / hits.sum()).item()


def _mean_area(area: Area, scores: Tensor, positive: Tensor) -> float:
    """Over the columns for which it is defined."""
    areas = [area(*column) for column in zip(scores.T, positive.T, strict=True)]
    return torch.tensor(areas, dtype=torch.float64).nanmean().item()


def _area_of_classes(area: Area, rows: tuple[Tensor, Tensor]) -> float:
    """Of the second of two classes, or else the mean of each class against the rest."""
    logits, labels = rows[0].double(), rows[1]
    if logits.shape[1] == 2:
        return area(logits[:, 1] - logits[:, 0], labels == 1)
    return _mean_area(area, logits.log_softmax(1), labels[:, None] == torch.arange(logits.shape[1]))


def for_numbered_classes(numbers: Sequence[float]) -> dict[str, Metric]:
    """Where each class is a number, such as a count or a grade: how far the predicted one is from the true one."""

    def errors(logits: Tensor, labels: Tensor) -> Tensor:
        by_class = logits.new_tensor([number - numbers[0] for number in numbers])
        return by_class[logits[:, : len(numbers)].argmax(1)] - by_class[labels]

    return {
        "mae": mean_of(lambda logits, labels: errors(logits, labels).abs()),
        "rmse": mean_of(lambda logits, labels: errors(logits, labels).square(), then=math.sqrt),
    }


def _moments(output: Tensor, target: Tensor) -> Tensor:
    """For each column: the count, the target's mean and squared spread, and the squared error."""
    output, target = (tensor.cpu().double().reshape(len(target), -1) for tensor in (output, target))
    mean = target.mean(0)
    spread, error = (target - mean).square().sum(0), (target - output).square().sum(0)
    return torch.stack([torch.full_like(mean, len(target)), mean, spread, error])[None]


def _r2(rows: Tensor) -> float:
    count, mean, spread, error = rows.unbind(1)
    overall = (count * mean).sum(0) / count.sum(0)
    variation, error = (spread + count * (mean - overall).square()).sum(0), error.sum(0)
    return torch.where(variation > 0, 1 - error / variation, (error == 0).double()).mean().item()


def keep_both(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    return output, target


# Logits [N, classes] against labels [N].
FOR_CLASSES = {
    "accuracy": mean_of(lambda logits, labels: logits.argmax(1) == labels),
    "f1": Metric(lambda logits, labels: (logits.argmax(1), labels, torch.tensor(logits.shape[1:])), _f1_of_classes),
    "auroc": Metric(keep_both, partial(_area_of_classes, _area_under_roc)),
    "average_precision": Metric(keep_both, partial(_area_of_classes, _average_precision)),
    "perplexity": mean_of(
        lambda logits, labels: torch.nn.functional.cross_entropy(logits, labels, reduction="none"),
        then=lambda loss: math.exp(min(loss, 700)),
    ),
}
# Logits [N, labels] against zeros and ones of the same shape.
FOR_LABELS = {
    "accuracy": mean_of(lambda logits, labels: (logits > 0) == (labels > 0.5)),
    "f1": Metric(
        lambda logits, labels: (logits > 0, labels > 0.5),
        lambda rows: _f1((rows[0] & rows[1]).sum(0), rows[0].sum(0), rows[1].sum(0)),
    ),
    "auroc": Metric(keep_both, lambda rows: _mean_area(_area_under_roc, rows[0], rows[1] > 0.5)),
    "average_precision": Metric(keep_both, lambda rows: _mean_area(_average_precision, rows[0], rows[1] > 0.5)),
}
FOR_VALUES = {
    "mse": mean_of(lambda output, target: (output - target).square()),
    "rmse": mean_of(lambda output, target: (output - target).square(), then=math.sqrt),
    "mae": mean_of(lambda output, target: (output - target).abs()),
    "r2": Metric(_moments, _r2),
}
