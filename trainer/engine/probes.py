"""Experiments on a throwaway copy of the model and the task: do they treat each sample on its own?"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, cycle, islice, pairwise
from typing import Any

import torch
from torch import Tensor

from trainer.data.batch import Batch, map_leaves
from trainer.engine import outputs
from trainer.engine.objective import Objective
from trainer.engine.snapshot import Snapshot
from trainer.seeding import seed_everything
from trainer.tasks.terms import Terms
from trainer.torch_internals import BatchNorm, tree_flatten

SAMPLES = 15  # enough for a loss that mines pairs or weights classes to show it
_PIECES = (2, 3)  # the model sees few at a time, since memory may be tight
_TOLERANCE = 2e-5

Sums = dict[str, tuple[float, float]]  # each term's total and count


class Probes:
    """The model is in eval mode, so that dropout and batch statistics are not mistaken for coupling."""

    def __init__(self, objective: Objective, batch: Batch) -> None:
        self.objective, self.batch = objective, batch
        objective.eval()
        objective.task_tensors.train()
        objective.context.training = True
        self.snapshot = Snapshot(objective)

    def output_axes(self) -> outputs.Axes | None:
        rows = [[index % self.batch.size for index in range(size)] for size in _PIECES]
        return outputs.find_axes(self._output(rows[0]), self._output(rows[1]), _PIECES)

    def model_mixes_samples(self, axes: outputs.Axes) -> bool:
        """Whether the output for one sample moves with its neighbours, as that of an RNN without `batch_first` does."""
        norms = [module for module in self.objective.model.modules() if isinstance(module, BatchNorm)]
        if self.batch.size < 5 or not all(norm.track_running_stats for norm in norms):
            return False
        middles = [tree_flatten(outputs.take_row(self._output(rows), axes, 1))[0] for rows in ([0, 1, 2], [3, 1, 4])]
        return any(
            axis is not None and one.is_floating_point() and (one - other).abs().max() > 1e-3 * one.abs().max()
            for axis, one, other in zip(axes, *middles, strict=True)
        )

    def loss_couples_outputs(self, axes: outputs.Axes) -> bool:
        """Whether the loss of some outputs together differs from that of the same outputs in pieces."""
        bounds = [0, *(bound for bound in islice(accumulate(cycle(_PIECES)), SAMPLES) if bound < self.batch.size)]
        pieces = [range(*pair) for pair in pairwise([*bounds, self.batch.size])]
        parts = [self._output(rows) for rows in pieces]
        whole = self._sums(lambda: self.objective.loss(outputs.join(parts, axes, list(map(len, pieces))), self.batch))
        try:
            apart = [
                self._sums(lambda: self.objective.loss(part, self._pick(rows)))  # noqa: B023
                for part, rows in zip(parts, pieces, strict=True)
            ]
        except Exception:  # it cannot even be computed on a few
            return True
        return not _same_means(whole, _added(apart))

    def computed_loss_couples_samples(self) -> bool:
        """The same for a `compute_loss`, whose outputs are out of sight and which may draw random numbers."""
        half = min(4, self.batch.size // 4)
        if not half:
            return False
        first, second, other_first, other_second = (list(range(at * half, (at + 1) * half)) for at in range(4))
        whole = self._computed(first + second)
        repeats_itself = whole == _as_sums(self.objective(self._pick(first + second)))
        if repeats_itself:
            return not _same_means(whole, _added([self._computed(first), self._computed(second)]))
        # Draws depend on the position in the batch. A sum over samples is the same however the halves are paired.
        straight = _added([whole, self._computed(other_first + other_second)])
        crossed = _added([self._computed(first + other_second), self._computed(other_first + second)])
        return not _same_means(straight, crossed)

    def loss_reads_input(self) -> bool:
        output = self._output(range(min(3, self.batch.size)))
        batch = self.batch.rows(0, 3)
        try:
            without = self._sums(lambda: self.objective.loss(output, replace(batch, input=None)))
        except Exception:
            return True
        return without != self._sums(lambda: self.objective.loss(output, batch))

    def loss_ignores_weights(self) -> bool:
        batch = self.batch.rows(0, 3)
        assert batch.weight is not None
        even = torch.ones_like(batch.weight)
        sums = [
            self._sums(lambda: self.objective(replace(batch.map(Tensor.clone), weight=weight)))  # noqa: B023
            for weight in (even, 1 + even.cumsum(0))
        ]
        return sums[0] == sums[1]

    def _pick(self, rows: Sequence[int]) -> Batch:
        def pick(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.index_select(0, torch.tensor(list(rows), device=leaf.device))
            return None if leaf is None else [leaf[row] for row in rows]

        batch = self.batch
        inputs, target, *others = map_leaves(pick, (batch.input, batch.target, batch.weight, batch.error_scales))
        return Batch(inputs, target, len(rows), *others)

    def _output(self, rows: Sequence[int]) -> Any:
        self._start_afresh()
        with torch.set_grad_enabled(self.objective.traits.needs_gradients):
            return self.objective.output(self._pick(rows))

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


def _same_means(first: Sums, second: Sums) -> bool:
    def mean(sums: Sums, name: str) -> float:
        total, count = sums.get(name, (0.0, 0.0))
        return total / (count or 1)

    pairs = [(mean(first, name), mean(second, name)) for name in first | second]
    return all(math.isclose(one, other, rel_tol=_TOLERANCE, abs_tol=1e-6) for one, other in pairs)
