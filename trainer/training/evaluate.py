"""The loss and the metrics over one split, with each sample counted once at any number of replicas."""

import math
from contextlib import closing
from typing import Any

import torch

from trainer.data.batch import concatenate
from trainer.seeding import derive, seed_everything
from trainer.training.assembly import Assembly

# With no activations to keep for a backward pass, a larger batch fits in the same memory, and runs faster.
_LARGER = 4


@torch.no_grad()
def evaluate(assembly: Assembly, split: str, micro_batch_size: int | None = None) -> dict[str, float]:
    """Keys such as `val/loss`, `val/accuracy` and `val/count`. Leaves the model in eval mode."""
    config, runner, task = assembly.config, assembly.runner, assembly.task
    assembly.model.eval()
    measured: list[dict[str, Any]] = []
    with closing(assembly.steps(split, batch_size=_LARGER * config.data.batch_size)) as steps:
        for number, step in enumerate(steps):
            seed_everything(derive(config.seed, split, number, runner.group.rank))
            for part in runner.place(step.batch).split(micro_batch_size):
                with runner.autocast():
                    output = task.forward(assembly.model, part)
                loss, count = task.loss(output, part)
                compared = task.compared(output, part) if task.metrics else ()
                rows = {name: metric.measure(*compared) for name, metric in task.metrics.items()}
                measured.append({"sums": [(loss, count, part.size)], "rows": rows})
    whole = runner.gather(concatenate(measured) if measured else None)
    total, counted, samples = (math.fsum(map(float, column)) for column in zip(*whole["sums"], strict=True))
    values = {name: metric.compute(whole["rows"][name]) for name, metric in task.metrics.items()}
    values = {"loss": total / counted if counted else math.nan, **values, "count": int(samples)}
    return {f"{split}/{name}": value for name, value in values.items()}
