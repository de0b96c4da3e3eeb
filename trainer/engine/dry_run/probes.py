"""Experiments on a throwaway copy of the model and the task: do they treat each sample on its own?"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, cycle, pairwise, takewhile
from typing import Any

import torch
from torch import Tensor

from trainer.config.component import is_our_class
from trainer.config.settings import Config
from trainer.data.batch import Batch
from trainer.engine import outputs
from trainer.engine.modes import Modes
from trainer.engine.objective import Objective
from trainer.engine.snapshot import Snapshot
from trainer.errors import Refused
from trainer.runner.precision import HALF_TYPES
from trainer.seeding import seed_everything
from trainer.tasks.terms import Terms
from trainer.torch_internals import BatchNorm, tree_flatten

SAMPLES = 15  # enough for a loss that mines pairs or weights classes to show it
_PIECES = (2, 3)  # the model sees few at a time, since memory may be tight

Sums = dict[str, tuple[float, float]]  # each term's total and count


_MIXES_SAMPLES = (
    "The model's output for a sample depends on the other samples in its batch. If that is not meant, "
    "look for an RNN or attention layer without batch_first=True, or a softmax over dimension 0."
)


_CALLED_FOR_EACH_WEIGHT = (
    "data.weights: the loss gives one number for a batch, so it is called for each distinct weight, which is slow. "
    "A task.loss that returns a value for each sample, or a task that reads batch.weight, is called once."
)


def settle_traits(objective: Objective, modes: Modes, config: Config, samples: Batch) -> list[str]:
    """Find out how a batch may be cut and weighted, and return what the user should know.

    Our own tasks, losses and models are known to take any cut.
    """
    has_own_loss = bool(config.task.loss) or not objective.task.is_separable
    has_own_model = not config.model.component.is_ours
    objective.traits.whole_batch = config.task.whole_batch is True
    doubts_loss = has_own_loss or samples.weight is not None or objective.traits.whole_batch
    if not (doubts_loss or has_own_model) or not samples.has_rows():
        return []
    notices = []
    with _unrounded(objective) as tolerance:
        samples, traits = samples.rows(0, SAMPLES), objective.traits
        has_outputs = not objective.calls_model_itself and not config.optim.phases
        modes.train()
        for module in objective.modules():  # dropout and batch statistics are not to be mistaken for coupling
            if isinstance(module, BatchNorm) or "Drop" in type(module).__name__:
                module.eval()
        probe = _Probes(objective, samples, tolerance)
        if has_outputs and doubts_loss:
            traits.output_axes = probe.joinable_axes()
        if config.task.whole_batch == "auto" and has_own_loss:
            traits.whole_batch = _couples_samples(probe, list(config.optim.phases))
        if traits.whole_batch and traits.output_axes:
            traits.reads_input = probe.loss_reads_input(traits.output_axes)
        if samples.weight is not None:
            _settle_weights(probe)
        if traits.ignores_weights and config.data.weights != "balanced":  # which has only a weight for each class
            notices.append(_CALLED_FOR_EACH_WEIGHT)

        objective.eval()
        probe = _Probes(objective, samples, tolerance)
        axes = probe.output_axes() if has_outputs else None
        traits.evaluation_axes = axes if traits.output_axes else None
        if has_own_model and axes and probe.model_mixes_samples(axes):
            notices.append(_MIXES_SAMPLES)
    return notices


def _couples_samples(probe: "_Probes", phases: list[str | None]) -> bool:
    """At the first step or, since a task's term may have a warm-up, at the last."""
    objective, context = probe.objective, probe.objective.context

    def couples() -> bool:
        if axes := objective.traits.output_axes:
            return probe.loss_couples_outputs(axes)
        return any(map(probe.computed_loss_couples_samples, phases or [None]))

    try:
        if couples():
            return True
    except Exception:  # it cannot even be computed on a part of the batch
        return True
    if is_our_class(objective.task) or not context.total_steps:
        return False
    context.step = context.total_steps - 1
    try:
        return couples()
    except Exception:  # it needs what the steps before would have left
        return False
    finally:
        context.step = 0


def _settle_weights(probe: "_Probes") -> None:
    traits = probe.objective.traits
    traits.ignores_weights = probe.loss_ignores_weights()
    if traits.ignores_weights and (traits.whole_batch or not traits.output_axes):
        raise Refused(
            f"data.weights: the loss of {probe.objective.task.describe()} must use batch.weight, and does not."
        )


@contextmanager
def _unrounded(objective: Objective) -> Iterator[float]:
    """Leave mixed precision, whose rounding would pass for coupling. Yields how far apart equal losses may still be."""
    runner, precision = objective.runner, objective.runner.choices.precision
    has_half_weights = any(parameter.dtype in HALF_TYPES.values() for parameter in objective.parameters())
    if runner.half_type and not has_half_weights:
        runner.set_precision("fp32")
    try:
        yield 2e-2 if has_half_weights else 2e-5
    finally:
        runner.set_precision(precision)


class _Probes:
    """Each experiment starts from the modes and the state that the objective has when this is built."""

    def __init__(self, objective: Objective, batch: Batch, tolerance: float) -> None:
        self.objective, self.batch, self.tolerance = objective, batch, tolerance
        self.snapshot = Snapshot(objective)

    def output_axes(self) -> outputs.Axes | None:
        rows = [[index % self.batch.size for index in range(size)] for size in _PIECES]
        try:
            return outputs.find_axes(self._output(rows[0]), self._output(rows[1]), _PIECES)
        except Exception:  # the model cannot run on so few samples
            return None

    def joinable_axes(self) -> outputs.Axes | None:
        """None also if the loss needs the very pass that made an output, as one that differentiates it does."""
        with suppress(Exception):
            if axes := self.output_axes():
                self._sums(partial(self.objective.loss, self._joined_output(axes), self.batch))
                return axes
        return None

    def model_mixes_samples(self, axes: outputs.Axes) -> bool:
        """Whether the output for one sample moves with its neighbours, as that of an RNN without `batch_first` does."""
        norms = [module for module in self.objective.model.modules() if isinstance(module, BatchNorm)]
        if self.batch.size < 5 or not all(norm.track_running_stats for norm in norms):
            return False
        middle = torch.tensor([1], device=self.objective.runner.device)
        middles = [tree_flatten(outputs.pick(self._output(rows), axes, middle))[0] for rows in ([0, 1, 2], [3, 1, 4])]
        return any(
            axis is not None
            and one.is_floating_point()
            and (one - other).abs().max() > max(1e-3, self.tolerance) * one.abs().max()
            for axis, one, other in zip(axes, *middles, strict=True)
        )

    def loss_couples_outputs(self, axes: outputs.Axes) -> bool:
        """Whether the loss of some outputs together differs from that of the same outputs in pieces."""
        pieces = self._pieces()
        parts = [self._output(rows) for rows in pieces]
        whole = self._sums(partial(self.objective.loss, outputs.join(parts, axes, list(map(len, pieces))), self.batch))
        apart = [
            self._sums(partial(self.objective.loss, part, self._pick(rows)))
            for part, rows in zip(parts, pieces, strict=True)
        ]
        return not self._same_means(whole, _added(apart))

    def computed_loss_couples_samples(self, phase: str | None) -> bool:
        """The same for a `compute_loss`, whose outputs are out of sight and which may draw random numbers."""
        self.objective.context.phase = phase
        half = min(4, self.batch.size // 4)
        if not half:
            return False
        first, second, other_first, other_second = (list(range(at * half, (at + 1) * half)) for at in range(4))
        whole = self._computed(first + second)
        repeats_itself = whole == _as_sums(self.objective(self._pick(first + second)))
        if repeats_itself:
            return not self._same_means(whole, _added([self._computed(first), self._computed(second)]))
        # Draws depend on the position in the batch. A sum over samples is the same however the halves are paired.
        straight = _added([whole, self._computed(other_first + other_second)])
        crossed = _added([self._computed(first + other_second), self._computed(other_first + second)])
        return not self._same_means(straight, crossed)

    def loss_reads_input(self, axes: outputs.Axes) -> bool:
        output, batch = self._joined_output(axes), self.batch
        try:
            without = self._sums(lambda: self.objective.loss(output, replace(batch, input=None)))
        except Exception:
            return True
        return without != self._sums(lambda: self.objective.loss(output, batch))

    def loss_ignores_weights(self) -> bool:
        """Tried at two sizes, since a value for each class may pass for one for each sample at one of them."""
        return any(self._ignores_weights(self.batch.rows(0, size)) for size in _PIECES)

    def _ignores_weights(self, batch: Batch) -> bool:
        assert batch.weight is not None
        even = torch.ones_like(batch.weight)
        weighted = [replace(batch.map(Tensor.clone), weight=weight) for weight in (even, 1 + even.cumsum(0))]
        sums = [self._sums(partial(self.objective, given)) for given in weighted]
        return sums[0] == sums[1]

    def _pieces(self) -> list[range]:
        bounds = takewhile(lambda bound: bound < self.batch.size, accumulate(cycle(_PIECES), initial=0))
        return [range(*pair) for pair in pairwise([*bounds, self.batch.size])]

    def _joined_output(self, axes: outputs.Axes) -> Any:
        pieces = self._pieces()
        return outputs.join([self._output(rows) for rows in pieces], axes, list(map(len, pieces)))

    def _same_means(self, first: Sums, second: Sums) -> bool:
        pairs = [(_mean(first, name), _mean(second, name)) for name in first | second]
        return all(math.isclose(one, other, rel_tol=self.tolerance, abs_tol=1e-6) for one, other in pairs)

    def _pick(self, rows: Sequence[int]) -> Batch:
        return outputs.pick_samples(self.batch, torch.tensor(list(rows)))

    def _output(self, rows: Sequence[int]) -> Any:
        self._start_afresh()
        return outputs.as_leaves(self.objective.output(self._pick(rows)))

    def _computed(self, rows: Sequence[int]) -> Sums:
        return self._sums(lambda: self.objective(self._pick(rows)))

    def _sums(self, compute: Callable[[], Terms]) -> Sums:
        self._start_afresh()
        return _as_sums(compute())

    def _start_afresh(self) -> None:
        self.snapshot.restore()
        seed_everything(0)


def _as_sums(terms: Terms) -> Sums:
    return {name: (term.total.item(), float(term.count)) for name, term in terms.items()}


def _added(parts: list[Sums]) -> Sums:
    added: Sums = {}
    for part in parts:
        for name, (total, count) in part.items():
            total_so_far, count_so_far = added.get(name, (0.0, 0.0))
            added[name] = (total_so_far + total, count_so_far + count)
    return added


def _mean(sums: Sums, name: str) -> float:
    total, count = sums.get(name, (0.0, 0.0))
    return total / (count or 1)
