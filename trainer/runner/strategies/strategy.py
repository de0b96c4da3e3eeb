"""How a step's gradients are computed and combined. This base class does it for a single replica."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer import torch_internals
from trainer.data.batch import Batch
from trainer.data.source import Step
from trainer.runner.norms import tolerating_one_sample
from trainer.runner.runner import Runner

_NOTHING = nullcontext()


@dataclass(slots=True)
class Totals:
    """What a step adds up to, on one replica or, once reduced, on all."""

    loss: Tensor
    count: Tensor | float
    save_requested: bool  # by a signal or the clock


class Strategy:
    """Every replica must call each method at the same point, but for those that take a micro-batch."""

    def __init__(self, runner: Runner, module: nn.Module) -> None:
        """`module` is one whose forward gives a batch's loss. Every replica builds its strategy at the same time."""
        self.runner = runner
        self.module = module
        self.compute_loss: Callable[[Batch], Any] = module  # or a wrapper around it
        is_plain = runner.device.type == "cpu" and not runner.scaler.is_enabled()
        self._direct_backward = torch_internals.direct_backward() if is_plain else None

    def micro_batches(self, step: Step, size: int | None) -> list[Batch]:
        """This replica's passes in the step, on its device."""
        return [self.runner.place(batch) for batch in step.batch.split(size)]

    def passing(self, batch: Batch, is_last: bool) -> AbstractContextManager[Any]:
        """Wraps the forward and backward pass of one micro-batch."""
        return tolerating_one_sample(self.module) if batch.size == 1 else _NOTHING

    def backward(self, loss: Tensor, divisor: Tensor | float) -> None:
        """Add the gradient of `loss / divisor` to the parameters'."""
        if not loss.requires_grad:
            return
        if self._direct_backward and not isinstance(divisor, Tensor):
            self._direct_backward(loss, 1 / divisor)
        else:
            self.runner.scaler.scale(loss / divisor).backward()

    def reduce(self, parameters: list[Tensor], totals: Totals, step: Step) -> Totals:
        """Sum these parameters' gradients in place, and the totals, over the replicas."""
        return totals

    def clip(self, parameters: list[Tensor], max_norm: float | None) -> Tensor:
        """Return the gradient's norm, and scale the gradient down to `max_norm` if that is given."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        norm = torch.nn.utils.get_total_norm(dense)
        if max_norm:
            torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def inference(self, calls_model: bool = True) -> AbstractContextManager[Any]:
        """Wraps forward passes with no backward pass, of which each replica may make any number.

        `calls_model` is false around code that probably makes none, such as a callback.
        """
        return _NOTHING

    def gathering(self, parts: dict[str, Any]) -> AbstractContextManager[dict[str, Any]]:
        """Wraps the writing of a checkpoint's parts, and gives the leader what to write."""
        return nullcontext(parts)

    def shard(self, whole: Tensor) -> Tensor:
        """What this replica keeps of a checkpoint's tensor that has a value for each of a parameter's."""
        return whole
