"""The loss and the metrics over one split, with each sample counted once at any number of replicas."""

import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from trainer.data.batch import Batch, concatenate
from trainer.engine.build import Assembly
from trainer.errors import Failed
from trainer.seeding import derive, seed_everything
from trainer.tasks.task import wide

# With no activations to keep for a backward pass, a larger batch fits in the same memory, and runs faster. That is not
# so where the scores over a large vocabulary take most of the memory.
_LARGER, _LARGE_VOCABULARY = 4, 1_000
_JOINED_AT_ONCE = 8


Scores = dict[str, float]  # by keys such as `val/loss`, `val/accuracy` and `val/count`


def evaluate(assembly: Assembly, split: str, micro_batch_size: int | None = None) -> Scores:
    """Leaves the model in eval mode."""
    return _over_split(assembly, split, micro_batch_size, [_Model(assembly)])[0]


def evaluate_beside_baseline(assembly: Assembly, split: str, micro_batch_size: int | None = None) -> list[Scores]:
    """The baseline's scores and the model's, from one pass. The baseline goes first: a model may change its input."""
    return _over_split(assembly, split, micro_batch_size, [_Baseline(assembly), _Model(assembly)])


def evaluate_baseline(assembly: Assembly, split: str) -> Scores:
    baseline = _Baseline(assembly)
    return _over_split(assembly, split, None, [baseline])[0] if baseline.exists else {}


class _Model:
    def __init__(self, assembly: Assembly) -> None:
        assembly.model.eval()
        self.model, self.task, self.runner = assembly.called or assembly.model, assembly.task, assembly.runner

    def measure(self, batch: Batch) -> dict[str, Any]:
        with self.runner.autocast():
            output = self.task.forward(self.model, batch)
        return {"sums": _as_row(*self.task.loss(output, batch), batch.size), "rows": self.task.measure(output, batch)}

    def compute(self, measured: dict[str, Any]) -> Scores:
        total, counted, samples = measured["sums"].double().sum(0).tolist()
        values = {name: metric.compute(measured["rows"][name]) for name, metric in self.task.metrics.items()}
        return {"loss": total / counted if counted else math.nan, **values, "count": int(samples)}


class _Baseline:
    """The task's trivial answer, if it has one."""

    def __init__(self, assembly: Assembly) -> None:
        self.task, target = assembly.task, assembly.data.schema.target
        is_ours = type(self.task).__module__.startswith("trainer.")  # a subclass may expect another kind of output
        self.exists = bool(is_ours and self.task.trivial_name and self.task.metrics and target and target.mean)

    def measure(self, batch: Batch) -> dict[str, Any]:
        output = self.task.trivial_output(batch) if self.exists else None
        return {} if output is None else self.task.measure(output, batch)

    def compute(self, measured: dict[str, Any]) -> Scores:
        known = [name for name in measured if name in self.task.known_metrics]
        return {name: self.task.metrics[name].compute(measured[name]) for name in known}


def _as_row(loss: Tensor, *counts: Tensor | float) -> Tensor:
    loss = wide(loss)
    return torch.stack([loss, *(torch.as_tensor(count).to(loss, non_blocking=True) for count in counts)])[None]


@torch.no_grad()
def _over_split(
    assembly: Assembly, split: str, micro_batch_size: int | None, scored: Sequence[_Model | _Baseline]
) -> list[Scores]:
    config, runner, target = assembly.config, assembly.runner, assembly.data.schema.target
    size = config.data.batch_size * (1 if target and (target.vocab_size or 0) > _LARGE_VOCABULARY else _LARGER)
    measured: list[Any] = []
    joined = 0
    with closing(assembly.steps(split, batch_size=size)) as steps:
        for number, step in enumerate(steps):
            seed_everything(derive(config.seed, split, number, runner.group.rank))
            for part in runner.place(step.batch).split(micro_batch_size):
                measured.append(tuple(each.measure(part) for each in scored))
            # Many small tensors that outlive their batches would pin the freed heap around them, and it would grow.
            if len(measured) - joined >= _JOINED_AT_ONCE:
                measured[joined:] = [concatenate(measured[joined:])]
                joined += 1
    whole = runner.gather(concatenate(measured) if measured else None)
    if whole is None:
        raise Failed(f"data.{split} gave no samples. Its __iter__ must start afresh.")
    computed = (each.compute(rows) for each, rows in zip(scored, whole, strict=True))
    return [{f"{split}/{name}": value for name, value in scores.items()} for scores in computed]
