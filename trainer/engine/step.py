"""One step: for each phase, forward and backward over the micro-batches, one reduction, and one update.

A loss travels as a sum and a count, so that the parts of a batch add up to exactly the loss of the whole.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.data.batch import Batch
from trainer.data.source import Step
from trainer.engine.inference_loop import is_out_of_memory
from trainer.engine.means import qualified
from trainer.engine.snapshot import Snapshot
from trainer.engine.state import TrainState
from trainer.engine.whole_batch import WholeBatchPasses
from trainer.optim.phases import Phase, temporarily_frozen
from trainer.runner.strategies.strategy import Totals
from trainer.seeding import derive, seed_everything
from trainer.tasks.terms import UNNAMED, Count, StepCounts, Terms, add_terms, is_known_to_equal, nonzero
from trainer.torch_internals import foreach_mul_


@dataclass(slots=True)
class _Passes:
    """What this replica's forward and backward passes came to."""

    loss: Tensor  # summed
    count: Count
    provisional_count: int | None = None  # what the gradients were divided by, if the step's count was not yet known


class Stepper:
    def __init__(self, state: TrainState, before_update: Callable[[Phase], None] | None = None) -> None:
        self.state = state
        self.config = state.config.train
        self.objective = state.objective
        self.context = state.objective.context
        self.strategy = state.strategy
        self.group = state.runner.group
        self.scaler = state.runner.scaler
        self.before_update = before_update
        self._no_loss = torch.zeros((), device=state.runner.device)
        self.scaler.scale(self._no_loss)  # it starts at its first call, and a replica may have no samples to make one
        self._save_requested = False
        self._has_gathered = False  # from the other replicas, in the passes under way
        self._notes: list[tuple[str, Tensor | float, Count]] = []  # for the log: a name, a sum and a count

    @property
    def micro_batch_size(self) -> int | None:
        size = self.config.micro_batch_size
        return self.state.progress.micro_batch_size if size == "auto" else size

    def __call__(self, step: Step, save_requested: bool = False, logs_norm: bool = False) -> bool:
        """Take the step, and return whether any replica wants a checkpoint after it."""
        state = self.state
        self._save_requested = save_requested
        self.context.step = state.progress.step
        state.modes.follow_unfreezing()
        seed = derive(state.config.seed, "step", state.progress.step, self.group.rank)
        for phase in state.phases:
            self.context.phase = phase.name
            update = self._update_by_closure if phase.optimizer.needs_closure else self._update
            with temporarily_frozen(phase.spared):
                for _ in range(phase.repeat):
                    update(phase, step, seed, logs_norm)
                    seed += 1
        return self._save_requested

    def _update(self, phase: Phase, step: Step, seed: int, logs_norm: bool) -> None:
        optimizer = phase.optimizer
        totals = self._compute_gradients(phase, step, seed)
        is_scaled = self.scaler.is_enabled() and optimizer.has_gradients()  # in fp16
        if is_scaled:
            self.scaler.unscale_(optimizer.for_scaler)
        self._adjust_gradients(phase, logs_norm)
        self._log(phase, totals)
        if is_scaled:
            self.scaler.step(optimizer.for_scaler)
            self.scaler.update()
        else:
            optimizer.step()

    def _update_by_closure(self, phase: Phase, step: Step, seed: int, logs_norm: bool) -> None:
        """The optimizer asks for the loss as often as it likes. The first answer is the one that is logged."""
        is_first = True

        def closure() -> Tensor:
            nonlocal is_first
            totals = self._compute_gradients(phase, step, seed)
            self._adjust_gradients(phase, logs_norm and is_first)
            if is_first:
                self._log(phase, totals)
            is_first = False
            return totals.loss / nonzero(totals.count)

        phase.optimizer.step(closure)

    def _compute_gradients(self, phase: Phase, step: Step, seed: int) -> Totals:
        """Leave on each parameter the gradient of the mean loss over the whole step."""
        if self.config.micro_batch_size == "auto":
            passes = self._forward_and_backward_within_memory(phase, step, seed)
        else:
            passes = self._forward_and_backward(phase, step, seed)
        parameters = phase.optimizer.parameters
        totals = self.strategy.reduce(parameters, Totals(passes.loss, passes.count, self._save_requested), step)
        self._save_requested = totals.save_requested
        if passes.provisional_count and not is_known_to_equal(totals.count, passes.provisional_count):
            _scale_gradients(parameters, passes.provisional_count / nonzero(totals.count))
        return totals

    def _adjust_gradients(self, phase: Phase, logs_norm: bool) -> None:
        """Show them to the callbacks, then clip them."""
        if self.before_update:
            self.before_update(phase)
        if self.config.clip_norm or logs_norm:
            norm = self.strategy.clip(phase.optimizer.parameters, self.config.clip_norm)
            if logs_norm and self.group.is_leader:
                self._notes.append(("grad_norm", norm, 1))

    def _log(self, phase: Phase, totals: Totals) -> None:
        means, number = self.state.means, self.state.progress.step + 1
        if self.group.is_leader:  # the totals are those of all replicas, and the notes only this one's
            means.add(number, qualified(phase.name, "loss"), totals.loss, totals.count)
        for name, total, count in self._notes:
            means.add(number, qualified(phase.name, name), total, count)

    def _forward_and_backward(self, phase: Phase, step: Step, seed: int) -> _Passes:
        seed_everything(seed)
        phase.optimizer.zero_grad()
        self._notes.clear()
        self._has_gathered = False
        batches = self.strategy.micro_batches(step, self.micro_batch_size)
        if len(batches) == 1 and self.group.size == 1:
            return self._single_pass(batches[0])
        if self.objective.traits.whole_batch:
            return self._whole_batch_passes(batches, step, seed)
        return self._accumulating_passes(batches, step, seed)

    def _single_pass(self, batch: Batch) -> _Passes:
        with self.strategy.passing(batch, is_last=True):
            terms = self.strategy.compute_loss(batch)
            self._note(terms, batch.size)
            loss, count = add_terms(terms, batch.size)
            self.strategy.backward(loss, nonzero(count))
        return _Passes(loss.detach(), count)

    def _accumulating_passes(self, batches: list[Batch], step: Step, seed: int) -> _Passes:
        """Each pass divides by the step's samples, since its count, of tokens say, is known only after them all."""
        counts = StepCounts(step.size)
        needs_counts = self.objective.traits.counts_first
        has_one_pass_each = min(step.sizes) > 0 and not self._needs_micro_batches(step)
        if needs_counts and not has_one_pass_each:
            counts = self._count_over_replicas(self._forward_without_trace(batches, seed), step)
        total_loss = self._no_loss
        total_count: Count = 0
        for batch in batches:
            with self.strategy.passing(batch, is_last=batch is batches[-1]):
                terms = self.strategy.compute_loss(batch)
                self._note(terms, batch.size)
                if needs_counts and has_one_pass_each:
                    counts = self._count_over_replicas(_counts_of(terms), step)
                loss, count = add_terms(terms, batch.size, counts)
                self.strategy.backward(loss, step.size)
            total_loss = total_loss + loss.detach()
            total_count = total_count + count
        return _Passes(total_loss, total_count, provisional_count=step.size)

    def _whole_batch_passes(self, batches: list[Batch], step: Step, seed: int) -> _Passes:
        """For a loss that couples samples. Every replica computes all of it, from the outputs of the whole step."""
        passes = WholeBatchPasses(self.objective, self.strategy, batches, runs_twice=self._needs_micro_batches(step))
        output, batch = passes.forward(after_each=lambda part: self._note({}, part.size))
        self._has_gathered = self.group.size > 1

        seed_everything(derive(self.state.config.seed, "loss", self.context.step))  # the same on every replica
        terms = self.objective.loss(output, batch)
        loss, count = add_terms(terms, batch.size)
        self.strategy.backward(loss, nonzero(count))
        if self.group.is_leader:
            self._note(terms, batch.size)
        else:  # the loss, and its gradient for the task's parameters, must count only once
            self.objective.zero_grad()
            loss, count = self._no_loss, 0

        seed_everything(seed)
        passes.backward()
        return _Passes(loss.detach(), count)

    def _forward_and_backward_within_memory(self, phase: Phase, step: Step, seed: int) -> _Passes:
        """Halve the micro-batch for as long as memory runs out."""
        snapshot = Snapshot(self.objective)
        while True:
            try:
                return self._forward_and_backward(phase, step, seed)
            except (RuntimeError, MemoryError) as error:
                size = min(self.micro_batch_size or step.batch.size, step.batch.size)
                if size <= 1 or not is_out_of_memory(error):
                    raise
                if self._has_gathered:  # the others have gone on, and would never answer a second time
                    error.add_note("This loss lets no replica redo a step. Give train.micro_batch_size a number.")
                    raise
            self.state.progress.micro_batch_size = math.ceil(size / 2)
            snapshot.restore()

    def _forward_without_trace(self, batches: list[Batch], seed: int) -> Counter[str]:
        """Each term's count on this replica. The passes keep their graphs, which a gradient penalty needs."""
        snapshot = Snapshot(self.objective)
        counts = Counter[str]()
        with self.strategy.inference():
            for batch in batches:
                with self.strategy.passing(batch, is_last=False):
                    counts.update(_counts_of(self.objective(batch.map(Tensor.clone))))
        snapshot.restore()
        seed_everything(seed)
        return counts

    def _count_over_replicas(self, own: Counter[str], step: Step) -> StepCounts:
        self._has_gathered = self.group.size > 1
        return StepCounts(step.size, sum(self.group.all_gather_object(own), Counter()))

    def _needs_micro_batches(self, step: Step) -> bool:
        """Whether any replica's share is too large for one pass."""
        return max(step.sizes) > (self.micro_batch_size or math.inf)

    def _note(self, terms: Terms, samples: int) -> None:
        """Keep for the log what the task logged in a pass, and the terms of its loss if they have names."""
        for name, value in self.context.take_logged():
            self._notes.append((name, value * samples, samples))
        if UNNAMED not in terms:
            self._notes += [(name, term.total.detach(), term.count) for name, term in terms.items()]


def _counts_of(terms: Terms) -> Counter[str]:
    return Counter({name: float(term.count) for name, term in terms.items()})


def _scale_gradients(parameters: list[Tensor], factor: Count) -> None:
    if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
        foreach_mul_(gradients, factor)
