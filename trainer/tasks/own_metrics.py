"""A user's own metric, and one of ours under a user's own task."""

from typing import Any

import torch
from torch import Tensor

from trainer.config.build import build, build_function
from trainer.config.component import Component
from trainer.config.imports import locate
from trainer.data.batch import Padded
from trainer.data.encoders.targets import IGNORED
from trainer.errors import Refused
from trainer.schema import Field
from trainer.tasks.metrics import FOR_CLASSES, FOR_VALUES, Metric, keep_both
from trainer.tasks.terms import describe_value


def own_metric(component: Component) -> Metric:
    """A function, which sees the whole split at once, or a torchmetrics-style object, which sees batch after batch."""
    given = build(component) if _accumulates(locate(component)) else build_function(component)
    accumulator = given if _accumulates(given) else None

    def compute(rows: tuple[Tensor, Tensor]) -> float:
        value = given(*rows) if accumulator is None else accumulator.compute()
        try:
            return torch.as_tensor(value, dtype=torch.float64).mean().item()
        except (TypeError, ValueError, RuntimeError):
            found = type(value).__name__
            raise Refused(f"{component.key}: {component.name} must return numbers, not {found}.") from None

    return Metric(keep_both, compute, getattr(given, "higher_is_better", None), accumulator)


def conform(metric: Metric, output: Any, target: Any, field: Field | None) -> tuple[Any, Any]:
    """Shape what a user's task compares as a metric of ours takes it. Broadcasting would be silently wrong."""
    takes_values = metric in FOR_VALUES.values()
    if not takes_values and metric not in FOR_CLASSES.values():
        return output, target
    target, mask = target if isinstance(target, Padded) else (target, None)
    if isinstance(output, Tensor) and isinstance(target, Tensor):
        same_size = output.squeeze().shape == target.squeeze().shape
        if takes_values and same_size:
            output = output.reshape(target.shape)
            return (output, target) if mask is None else (output[mask], target[mask])
        if not takes_values and (logits := _logits(output, target, same_size)) is not None:
            counted = target != (field.ignore_index if field else IGNORED)
            counted = counted if mask is None else counted & mask
            return logits[counted.flatten()], target[counted].long()
    raise Refused(
        f"task.metrics: the output {describe_value(output)} cannot be compared with the target "
        f"{describe_value(target)}. Define compared(output, batch) in your task, to return the two that are."
    )


def _logits(output: Tensor, labels: Tensor, is_single: bool) -> Tensor | None:
    """A row of logits for each label; None if it is not plain which axis holds the classes."""
    if is_single:
        return torch.nn.functional.pad(output.reshape(-1, 1), (1, 0))
    if output.ndim == 2 and len(output) == labels.numel():
        return output
    candidates = [output.movedim(axis, -1) for axis in (1, -1) if output.ndim > 2]
    fitting = [scores for scores in candidates if scores.shape[:-1] == labels.shape]
    return fitting[0].flatten(0, -2) if len(fitting) == 1 else None


def _accumulates(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))
