"""One step: for each phase, forward and backward over the micro-batches, one reduction, and one update."""

import math
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from trainer.data.batch import Batch
from trainer.data.source import Step
from trainer.engine import whole_batch
from trainer.engine.inference_loop import is_out_of_memory
from trainer.engine.means import qualified
from trainer.engine.outputs import as_leaves
from trainer.engine.snapshot import Snapshot
from trainer.engine.state import TrainState
from trainer.errors import Failed
from trainer.optim.phases import Phase, paused
from trainer.runner.strategies.strategy import Totals
from trainer.seeding import derive, seed_everything
from trainer.tasks.terms import UNNAMED, Count, Terms, nonzero
from trainer.torch_internals import foreach_mul_


class Stepper:
    def __init__(self, state: TrainState, before_update: Callable[[Phase], None] | None = None) -> None:
        self.state = state
        self.objective, self.strategy, self.scaler = state.objective, state.strategy, state.runner.scaler
        self.context, self.traits, self.group = state.objective.context, state.objective.traits, state.runner.group
        self.config = state.config.train
        self.before_update = before_update
        self._noted: list[tuple[str, Tensor | float, Count]] = []  # this replica's named terms and logged numbers

    @property
    def micro_batch_size(self) -> int | None:
        size = self.config.micro_batch_size
        return self.state.progress.micro_batch_size if size == "auto" else size

    def __call__(self, step: Step, save_requested: bool = False, logs_norm: bool = False) -> bool:
        """Take the step, and return whether any replica wants a checkpoint after it."""
        state = self.state
        self.context.step = state.progress.step
        seed = derive(state.config.seed, "step", state.progress.step, self.group.rank)
        state.modes.follow_unfreezing()
        if state.phases[0].name is None:
            return self._update(state.phases[0], step, seed, save_requested, logs_norm)
        for phase in state.phases:
            self.context.phase = phase.name
            with paused(phase.others if self.traits.freezes_other_phases else []):
                for _ in range(phase.repeat):
                    save_requested = self._update(phase, step, seed, save_requested, logs_norm)
                    seed += 1
        return save_requested

    def _update(self, phase: Phase, step: Step, seed: int, save_requested: bool, logs_norm: bool) -> bool:
        """One update by the phase's optimizer."""
        if phase.optimizer.needs_closure:
            return self._update_by_closure(phase, step, seed, save_requested, logs_norm)
        totals = self._gradients(phase, step, seed, save_requested, logs_norm)
        self._record(phase, totals)
        self.scaler.step(phase.optimizer)  # type: ignore[arg-type]
        self.scaler.update()
        return totals.save_requested

    def _update_by_closure(self, phase: Phase, step: Step, seed: int, save_requested: bool, logs_norm: bool) -> bool:
        """The optimizer asks for the loss as often as it likes. The first answer is the one that is logged."""
        answers: list[Totals] = []

        def closure() -> Tensor:
            totals = self._gradients(phase, step, seed, save_requested, logs_norm and not answers)
            if not answers:
                self._record(phase, totals)
            answers.append(totals)
            return totals.loss / nonzero(totals.count)

        phase.optimizer.step(closure)
        return answers[0].save_requested

    def _gradients(self, phase: Phase, step: Step, seed: int, save_requested: bool, logs_norm: bool) -> Totals:
        """Leave on each parameter the gradient of the loss over the whole step, ready for the optimizer."""
        passes = self._passes_that_fit if self.config.micro_batch_size == "auto" else self._passes
        loss, count, divisor = passes(phase, step, seed)
        parameters = phase.optimizer.parameters
        totals = self.strategy.reduce(parameters, Totals(loss, count, save_requested), step)
        if divisor and not _is_known_to_equal(totals.count, divisor):
            _scale_gradients(parameters, divisor / nonzero(totals.count))
        if self.before_update or self.config.clip_norm or logs_norm:
            self.scaler.unscale_(phase.optimizer)  # type: ignore[arg-type]
            if self.before_update:
                self.before_update(phase)
            if self.config.clip_norm or logs_norm:
                norm = self.strategy.clip(parameters, self.config.clip_norm)
                if logs_norm and self.group.is_leader:
                    self._noted.append(("grad_norm", norm, 1))
        return totals

    def _passes(self, phase: Phase, step: Step, seed: int) -> tuple[Tensor, Count, int | None]:
        """Forward and backward. Returns this replica's summed loss, its count, and what stood in for the step's count.

        When a batch is cut, its count is known only after every pass. The gradients are divided by the number of
        samples meanwhile, and corrected afterwards.
        """
        seed_everything(seed)
        phase.optimizer.zero_grad()
        self._noted.clear()
        batches = self.strategy.micro_batches(step, self.micro_batch_size)
        is_cut = len(batches) != 1 or len(step.sizes) != 1
        if is_cut and self.traits.whole_batch:
            return self._whole_batch_passes(batches, step, seed)
        counts = self._count_terms(batches, seed) if is_cut and self.traits.counts_first else None
        stand_in = step.size if is_cut else None
        total_loss: Tensor | None = None
        total_count: Count = 0
        for batch in batches:
            with self.strategy.passing(batch, is_last=batch is batches[-1]):
                terms = self.strategy.compute_loss(batch)
                loss, count = self._combine(terms, batch.size, stand_in, counts)
                self.strategy.backward(loss, stand_in or nonzero(count))
            total_loss = loss.detach() if total_loss is None else total_loss + loss.detach()
            total_count = total_count + count
        return self._no_loss() if total_loss is None else total_loss, total_count, stand_in

    def _combine(
        self, terms: Terms, samples: int, step_samples: int | None, counts: dict[str, float] | None
    ) -> tuple[Tensor, Count]:
        """A pass's terms as one sum and count, in which each term is divided by its own count over the whole step."""
        if self.context.logged:
            self._noted += [(name, value * samples, samples) for name, value in self.context.logged]
            self.context.logged.clear()
        if UNNAMED in terms:
            return terms[UNNAMED].total, terms[UNNAMED].count
        scaled = []
        for name, term in terms.items():
            self._noted.append((name, term.total.detach(), term.count))
            if counts is not None:
                count: Count = counts.get(name, 0)
            elif step_samples is None or term.counts_samples:
                count = step_samples or term.count
            else:
                raise Failed(
                    f"The loss term {name} has a count of its own, which no term had on the trial batch. To cut the "
                    "batch, return a (sum, count) pair from the first step on, if need be with a sum of zero."
                )
            factor = (step_samples or samples) / nonzero(count)
            scaled.append(term.total if _is_known_to_equal(factor, 1) else term.total * factor)
        return sum(scaled[1:], scaled[0]), samples

    def _count_terms(self, batches: list[Batch], seed: int) -> dict[str, float]:
        """Each term's count over the whole step, from forward passes that leave no trace."""
        snapshot, own = Snapshot(self.objective), Counter[str]()
        with self.strategy.inference():  # with gradients, which a penalty may take
            for batch in batches:
                with self.strategy.passing(batch, is_last=False):
                    terms = self.objective(batch.map(Tensor.clone))
                own.update({name: float(term.count) for name, term in terms.items()})
                del terms
        snapshot.restore()
        seed_everything(seed)
        return dict(sum(self.group.all_gather_object(own), Counter()))

    def _whole_batch_passes(self, batches: list[Batch], step: Step, seed: int) -> tuple[Tensor, Count, None]:
        """For a loss that couples samples; see whole_batch.py. With several micro-batches, each runs forward twice."""

        def forward(batch: Batch) -> object:
            with self.strategy.passing(batch, is_last=False):
                return self.objective.output(batch.map(Tensor.clone))

        runs_twice = max(step.sizes) > (self.micro_batch_size or math.inf)  # on every replica or on none
        snapshot = Snapshot(self.objective) if runs_twice else None
        # If it is to run again, each graph is dropped at once. A forward pass may need one itself, so none is spared.
        outputs = [as_leaves(forward(batch)) if runs_twice else forward(batch) for batch in batches]
        if snapshot:
            snapshot.restore()
        leaves = [as_leaves(output) for output in outputs]
        output, batch = whole_batch.gather(self.objective, leaves, batches)

        seed_everything(derive(self.state.config.seed, "loss", self.context.step))  # the same on every replica
        loss, count = self._combine(self.objective.loss(output, batch), step.size, None, None)
        self.strategy.backward(loss, nonzero(count))
        if not self.group.is_leader:  # each has the whole loss, and the whole gradient of the task's parameters
            self.objective.zero_grad()
            self._noted.clear()
            loss, count = self._no_loss(), 0

        seed_everything(seed)
        for leaf, part, part_output in zip(leaves, batches, outputs, strict=True):
            recorded = forward(part) if runs_twice else part_output
            with self.strategy.passing(part, is_last=False):  # for activations that are computed again
                whole_batch.backward_from(leaf, recorded)
        return loss.detach(), count, None

    def _passes_that_fit(self, phase: Phase, step: Step, seed: int) -> tuple[Tensor, Count, int | None]:
        """Halve the micro-batch for as long as memory runs out."""
        snapshot = Snapshot(self.objective)
        while True:
            try:
                return self._passes(phase, step, seed)
            except (RuntimeError, MemoryError) as error:
                size = min(self.micro_batch_size or step.batch.size, step.batch.size)
                if size <= 1 or not is_out_of_memory(error):
                    raise
            self.state.progress.micro_batch_size = math.ceil(size / 2)
            snapshot.restore()

    def _no_loss(self) -> Tensor:
        """For a replica that has no samples. A scaler must have scaled something before it can step."""
        return self.scaler.scale(torch.zeros((), device=self.state.runner.device))

    def _record(self, phase: Phase, totals: Totals) -> None:
        means, number = self.state.means, self.state.progress.step + 1
        if self.group.is_leader:
            means.add(number, qualified(phase.name, "loss"), totals.loss, totals.count)
        for name, total, count in self._noted:
            means.add(number, qualified(phase.name, name), total, count)


def _scale_gradients(parameters: list[Tensor], factor: Count) -> None:
    if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
        foreach_mul_(gradients, factor)


def _is_known_to_equal(count: Count, number: int) -> bool:
    """False for a tensor on a GPU, since looking at it would make the host wait."""
    return (not isinstance(count, Tensor) or count.is_cpu) and bool(count == number)
