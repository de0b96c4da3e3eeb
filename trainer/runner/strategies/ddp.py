"""`runner.strategy=ddp`: torch's DistributedDataParallel, which sums gradients while the backward pass goes on."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainer.data.batch import Batch
from trainer.data.source import Step
from trainer.runner.distributed import noticing_lost_contact
from trainer.runner.runner import Runner
from trainer.runner.strategies.allreduce import AllReduce
from trainer.runner.strategies.strategy import Totals


class Ddp(AllReduce):
    """Only a step's last pass goes through the wrapper, so nothing is reduced between micro-batches.

    Buffers, totals and parameters that are unfrozen later travel in the message that follows.
    """

    def __init__(self, runner: Runner, module: nn.Module, norms: Sequence[nn.Module]) -> None:
        super().__init__(runner, module, norms)
        # Looking for unused parameters also keeps the buckets as they are, and so the order of sums across a resume.
        self.wrapper = DistributedDataParallel(
            _Anchored(module, runner),
            init_sync=False,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
        self.wrapper.register_comm_hook(None, _sum_bucket)
        self.compute_loss = self._compute_loss
        self._wrapped = {parameter for parameter in module.parameters() if parameter.requires_grad}
        self._is_last_pass = False
        self._anchor: Tensor | None = None

    def passing(self, batch: Batch, is_last: bool) -> AbstractContextManager[Any]:
        # A replica with fewer passes waits for the others' last, whose norms would otherwise meet its buckets.
        self._is_last_pass = is_last and not self.missing_passes
        return super().passing(batch, is_last)

    def backward(self, loss: Tensor, divisor: Tensor | float) -> None:
        anchor, self._anchor = self._anchor, None
        with noticing_lost_contact():
            super().backward(loss if anchor is None else loss + anchor, divisor)

    def reduce(self, parameters: list[Tensor], totals: Totals, step: Step) -> Totals:
        if self.missing_passes:
            _, anchor = self.wrapper(None)
            self.backward(anchor, 1)
        return super().reduce(parameters, totals, step)

    def reduces_in_backward(self, parameter: Tensor) -> bool:
        return parameter in self._wrapped

    def _compute_loss(self, batch: Batch) -> Any:
        if not self._is_last_pass:
            return self.module(batch)
        terms, self._anchor = self.wrapper(batch)
        return terms


class _Anchored(nn.Module):
    """Gives the loss and a zero that has a gradient, with which a replica joins in even if it has no samples."""

    def __init__(self, module: nn.Module, runner: Runner) -> None:
        super().__init__()
        # First, so that it shares the bucket that is reduced last.
        self.anchor = nn.Parameter(torch.zeros((), dtype=runner.dtype, device=runner.device))
        self.trained = nn.ParameterList(parameter for parameter in module.parameters() if parameter.requires_grad)
        self.compute_loss = module.__call__  # not as a child, whose buffers the wrapper would broadcast

    def forward(self, batch: Batch | None) -> tuple[Any, Tensor]:
        return None if batch is None else self.compute_loss(batch), self.anchor * 0


def _sum_bucket(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A sum in place of torch's mean, since each loss is already divided by the count of the whole step."""
    work: Any = dist.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])
