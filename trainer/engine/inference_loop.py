"""The one loop over batches that evaluation, prediction and every report go through."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from trainer.data.batch import Batch
from trainer.engine.objective import Objective

Result = TypeVar("Result")


def infer(
    objective: Objective, batches: Iterable[Batch], compute: Callable[[Batch], Result], micro_batch_size: int | None
) -> Iterator[list[Result]]:
    """For each batch, what `compute` gives for each of its micro-batches, on the device and in eval mode.

    Micro-batches shrink if memory runs out, which changes no result.
    """
    if objective.training:
        objective.eval()
    for batch in batches:
        results, start = [], 0
        with objective.inference():
            while start < batch.size:
                part = batch.rows(start, start + (micro_batch_size or batch.size))
                objective.context.logged.clear()  # or what a task logs as it predicts would pile up
                try:
                    with torch.set_grad_enabled(objective.traits.needs_gradients):
                        results.append(compute(objective.runner.place(part)))
                    start += part.size
                except (RuntimeError, MemoryError) as error:
                    if part.size == 1 or not is_out_of_memory(error):
                        raise
                    micro_batch_size = math.ceil(part.size / 2)
        yield results


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
