"""One optimizer step: forward and backward over the micro-batches, one reduction over the replicas, one update."""

import math

import torch
from torch import Tensor, nn

from trainer.data.source import Step
from trainer.engine.build import Assembly
from trainer.engine.norms import running_statistics
from trainer.errors import Refused
from trainer.optim.groups import frozen_modules
from trainer.optim.optimizer import Optimizer
from trainer.runner.reducer import Reducer, Totals
from trainer.seeding import derive, seed_everything


class Stepper:
    def __init__(self, assembly: Assembly) -> None:
        self.config, self.runner = assembly.config, assembly.runner
        self.task, self.model = assembly.task, assembly.model
        micro = self.config.train.micro_batch_size
        self.halves = micro == "auto"
        self.micro_batch_size = micro if isinstance(micro, int) else None
        # Replicas that halve on their own would not run the same number of passes, which synchronised norms need.
        self.syncs_norms = not self.halves and self.runner.synchronise_norms(self.model)
        self.replica: nn.Module = self.model
        self.frozen = frozen_modules(self.model)
        self.optimizer = Optimizer(self.model, self.config.optim)
        self.reduce = Reducer(self.runner.group, self.model, self.optimizer.parameters)
        if self.optimizer.needs_closure and self.runner.scaler.is_enabled():
            raise Refused(f"{self.config.optim.component.name} cannot run in fp16. Set runner.precision=fp32 or bf16.")

    def train_mode(self) -> None:
        self.model.train()
        for module in self.frozen:
            module.eval()

    def __call__(self, step: Step, number: int, attention: bool) -> Totals:
        """Returns the loss and count before the update, and whether any replica wants `attention` after it."""
        seed = derive(self.config.seed, "step", number, self.runner.group.rank)
        if not self.optimizer.needs_closure:
            totals = self._gradients(step, seed, attention)
            self.runner.scaler.step(self.optimizer)  # type: ignore[arg-type]
            self.runner.scaler.update()
            return totals
        evaluations: list[Totals] = []

        def closure() -> Tensor:
            evaluations.append(self._gradients(step, seed, attention))
            return evaluations[-1].loss / _nonzero(evaluations[-1].count)

        self.optimizer.step(closure)
        return evaluations[0]

    def _gradients(self, step: Step, seed: int, attention: bool) -> Totals:
        """Leave on each parameter the gradient of the loss summed over the global batch and divided by its count."""
        loss, count, divisor = self._passes_that_fit(step, seed) if self.halves else self._passes(step, seed)
        totals = self.reduce(loss, count, attention, step.sizes)
        parameters = self.optimizer.parameters
        if divisor and (isinstance(totals.count, Tensor) or totals.count != divisor):
            gradients = [each.grad for each in parameters if each.grad is not None]
            torch._foreach_mul_(gradients, divisor / _nonzero(totals.count))
        if self.config.train.clip_norm:
            self.runner.scaler.unscale_(self.optimizer)  # type: ignore[arg-type]
            nn.utils.clip_grad_norm_(parameters, self.config.train.clip_norm)
        return totals

    def _passes(self, step: Step, seed: int) -> tuple[Tensor, Tensor | float, int | None]:
        """This replica's summed loss and count, and what its gradients were divided by, if not by that count.

        The global count is known only after every pass, so the number of samples stands in for it until then.
        """
        seed_everything(seed)
        self.optimizer.zero_grad()
        parts = self.runner.place(step.batch).split(self.micro_batch_size)
        divisor = None if len(parts) == len(step.sizes) == 1 else step.size
        losses, counts = [], []
        for part in parts:
            with running_statistics(self.model, self._out_of_step(step) if self.syncs_norms else part.size == 1):
                with self.runner.autocast():
                    output = self.task.forward(self.replica, part)
                loss, count = self.task.training_loss(output, part)
                if loss.requires_grad:
                    self.runner.backward(loss, divisor or _nonzero(count))
            losses.append(loss.detach())
            counts.append(count)
        if not parts:  # a scaler must have scaled something before it can step
            return self.runner.scaler.scale(torch.zeros((), device=self.runner.device)), 0, divisor
        return sum(losses[1:], losses[0]), sum(counts[1:], counts[0]), divisor

    def _passes_that_fit(self, step: Step, seed: int) -> tuple[Tensor, Tensor | float, int | None]:
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        while True:
            try:
                return self._passes(step, seed)
            except (RuntimeError, MemoryError) as error:
                size = min(self.micro_batch_size or step.batch.size, step.batch.size)
                if size <= 1 or not _is_out_of_memory(error):
                    raise
            self.micro_batch_size = math.ceil(size / 2)
            for buffer, before in buffers:
                buffer.copy_(before)

    def _out_of_step(self, step: Step) -> bool:
        """Whether the replicas run different numbers of passes, so that their norms cannot meet."""
        return len({math.ceil(size / (self.micro_batch_size or step.size)) for size in step.sizes}) > 1

    def state_dict(self) -> dict[str, int | None]:
        return {"micro_batch_size": self.micro_batch_size if self.halves else None}

    def load_state_dict(self, state: dict[str, int | None]) -> None:
        if self.halves:
            self.micro_batch_size = state["micro_batch_size"]


def _nonzero(count: Tensor | float) -> Tensor | float:
    """A batch in which nothing counts has a loss and a gradient of zero."""
    return count + (count == 0)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
