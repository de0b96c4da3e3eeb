"""`task.metrics`: ours by name, the user's own, and ours under a user's own task."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.config.build import build, build_function
from trainer.config.component import Component
from trainer.config.imports import locate
from trainer.data.batch import Padded
from trainer.data.encoders.targets import IGNORED
from trainer.errors import Refused, suggest
from trainer.schema import Field
from trainer.tasks.metrics import FOR_CLASSES, FOR_VALUES, Metric, keep_both
from trainer.tasks.task_module import RESERVED_NAMES
from trainer.tasks.terms import describe_value


def build_metrics(wanted: Sequence[str | Component], known: Mapping[str, Metric], task_name: str) -> dict[str, Metric]:
    """The metrics under the names that they are logged by. A user's own is numbered if its name is taken."""
    names_of_ours = [chosen for chosen in wanted if isinstance(chosen, str) and "." not in chosen]
    metrics = {}
    for chosen in wanted:
        if isinstance(chosen, str) and chosen in names_of_ours:
            if chosen in known:
                metrics[chosen] = known[chosen]
            elif chosen != "loss":  # which is logged anyway
                raise Refused(f"task.metrics: {task_name} has no metric {chosen!r}. {suggest(chosen, known)}")
        else:
            component = Component(chosen, key="task.metrics") if isinstance(chosen, str) else chosen
            metrics[_free_name(component.name, {*RESERVED_NAMES, *names_of_ours, *metrics})] = _own_metric(component)
    return metrics


def _free_name(class_name: str, taken: set[str]) -> str:
    name = snake_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", class_name).lower()
    number = 1
    while name in taken:
        number += 1
        name = f"{snake_case}_{number}"
    return name


def _own_metric(component: Component) -> Metric:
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
