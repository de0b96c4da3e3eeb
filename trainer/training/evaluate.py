"""The loss and the metrics over one split, with each sample counted once at any number of replicas."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from trainer.data.batch import Batch, concatenate
from trainer.seeding import derive, seed_everything
from trainer.tasks.task import wide
from trainer.training.assembly import Assembly

# With no activations to keep for a backward pass, a larger batch fits in the same memory, and runs faster. That is not
# so where the scores over a large vocabulary take most of the memory.
_LARGER, _LARGE_VOCABULARY = 4, 1_000
_JOINED_AT_ONCE = 8


def evaluate(assembly: Assembly, split: str, micro_batch_size: int | None = None) -> dict[str, float]:
    """Keys such as `val/loss`, `val/accuracy` and `val/count`. Leaves the model in eval mode."""
    model, task = assembly.model.eval(), assembly.task

    def measure(batch: Batch) -> dict[str, Any]:
        with assembly.runner.autocast():
            output = task.forward(assembly.called or model, batch)
        return {"sums": _as_row(*task.loss(output, batch), batch.size), "rows": task.measure(output, batch)}

    whole = _over_split(assembly, split, micro_batch_size, measure)
    total, counted, samples = whole["sums"].double().sum(0).tolist()
    values = {name: metric.compute(whole["rows"][name]) for name, metric in task.metrics.items()}
    values = {"loss": total / counted if counted else math.nan, **values, "count": int(samples)}
    return {f"{split}/{name}": value for name, value in values.items()}


def evaluate_baseline(assembly: Assembly, split: str) -> dict[str, float]:
    """The metrics of the task's trivial answer; none if it has no such answer."""
    task, target = assembly.task, assembly.data.schema.target
    is_ours = type(task).__module__.startswith("trainer.")  # a user's subclass may expect another kind of output
    if not (is_ours and task.trivial_name and task.metrics and target and target.mean):
        return {}

    def measure(batch: Batch) -> dict[str, Any]:
        output = task.trivial_output(batch)
        return {} if output is None else task.measure(output, batch)

    whole = _over_split(assembly, split, None, measure)
    return {
        f"{split}/{name}": task.metrics[name].compute(rows)
        for name, rows in whole.items()
        if name in task.known_metrics
    }


def _as_row(loss: Tensor, *counts: Tensor | float) -> Tensor:
    loss = wide(loss)
    return torch.stack([loss, *(torch.as_tensor(count).to(loss, non_blocking=True) for count in counts)])[None]


@torch.no_grad()
def _over_split(assembly: Assembly, split: str, micro_batch_size: int | None, measure: Callable[[Batch], Any]) -> Any:
    """What `measure` gives for every batch on every replica, joined."""
    config, runner, target = assembly.config, assembly.runner, assembly.data.schema.target
    size = config.data.batch_size * (1 if target and (target.vocab_size or 0) > _LARGE_VOCABULARY else _LARGER)
    measured: list[Any] = []
    joined = 0
    with closing(assembly.steps(split, batch_size=size)) as steps:
        for number, step in enumerate(steps):
            seed_everything(derive(config.seed, split, number, runner.group.rank))
            measured += map(measure, runner.place(step.batch).split(micro_batch_size))
            # Many small tensors that outlive their batches would pin the freed heap around them, and it would grow.
            if len(measured) - joined >= _JOINED_AT_ONCE:
                measured[joined:] = [concatenate(measured[joined:])]
                joined += 1
    return runner.gather(concatenate(measured) if measured else None)
