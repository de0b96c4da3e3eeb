"""A loss that couples samples, computed on the whole step however that is cut.

The outputs of all micro-batches and replicas are gathered, and every replica computes the loss. Its gradient for
a micro-batch's output is then sent back through the model. Only one micro-batch's activations are ever held.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.data.batch import Batch, concatenate
from trainer.engine import outputs
from trainer.engine.objective import Objective
from trainer.engine.snapshot import Snapshot
from trainer.runner.strategies.strategy import Strategy
from trainer.torch_internals import tree_flatten, tree_map_only


class WholeBatchPasses:
    """The model's part in such a step, on this replica. The loss's own backward pass comes between the two methods."""

    def __init__(self, objective: Objective, strategy: Strategy, batches: list[Batch], runs_twice: bool) -> None:
        """With `runs_twice`, which must be the same on every replica, `backward` repeats each forward pass."""
        self.objective = objective
        self.strategy = strategy
        self.batches = batches
        self.runs_twice = runs_twice
        self._outputs: list[Any] = []  # with their graphs, if those are kept
        self._leaves: list[Any] = []  # the same values, which collect the loss's gradient

    def forward(self, after_each: Callable[[Batch], None]) -> tuple[Any, Batch]:
        """The output and the batch of the whole step."""
        snapshot = Snapshot(self.objective) if self.runs_twice else None
        for batch in self.batches:
            output = self._output(batch)  # with a graph even if that is dropped, since the model itself may need one
            self._leaves.append(outputs.as_leaves(output))
            self._outputs.append(None if self.runs_twice else output)
            del output
            after_each(batch)
        if snapshot:
            snapshot.restore()
        return gather(self.objective, self._leaves, self.batches)

    def backward(self) -> None:
        """The generators must be as they were for `forward`."""
        for batch, leaves, output in zip(self.batches, self._leaves, self._outputs, strict=True):
            if self.runs_twice:
                output = self._output(batch)
            with self.strategy.passing(batch, is_last=False):  # for activations that are computed again
                _backward_from(leaves, output)
        self.objective.context.logged.clear()

    def _output(self, batch: Batch) -> Any:
        with self.strategy.passing(batch, is_last=False):
            return self.objective.output(batch.map(Tensor.clone))


def gather(objective: Objective, own_outputs: Sequence[Any], batches: Sequence[Batch]) -> tuple[Any, Batch]:
    """The output and the batch of the whole step. Gradients flow back to `own_outputs`, and no further replica's."""
    runner, traits = objective.runner, objective.traits
    axes = traits.output_axes if objective.context.training else traits.evaluation_axes
    assert axes is not None
    if not traits.reads_input:
        batches = [Batch(None, batch.target, batch.size, batch.weight, batch.error_scales) for batch in batches]
    own = list(zip(own_outputs, batches, strict=True))
    pieces = own
    if runner.group.size > 1:
        sent = [(_moved(output, "cpu"), batch.map(lambda tensor: _moved(tensor, "cpu"))) for output, batch in own]
        pieces = []
        for rank, share in enumerate(runner.group.all_gather_object(sent)):
            theirs = ((_moved(output, runner.device), runner.place(batch)) for output, batch in share)
            pieces += own if rank == runner.group.rank else theirs
    sizes = [batch.size for _, batch in pieces]
    fields = [(batch.input, batch.target, batch.weight, batch.error_scales) for _, batch in pieces]
    inputs, target, *others = concatenate(fields)
    output = outputs.join([output for output, _ in pieces], axes, sizes)
    return output, Batch(inputs, target, sum(sizes), *others)


def _backward_from(leaves: Any, output: Any) -> None:
    """Send the gradient that `leaves` collected back through the `output` that they are a copy of."""
    pairs = zip(tree_flatten(output)[0], tree_flatten(leaves)[0], strict=True)
    reached = [
        (tensor, leaf.grad)
        for tensor, leaf in pairs
        if getattr(tensor, "requires_grad", False) and leaf.grad is not None
    ]
    if reached:
        tensors, gradients = zip(*reached, strict=True)
        torch.autograd.backward(tensors, gradients)


def _moved(output: Any, device: torch.device | str) -> Any:
    # Copied, since a slice would take its whole storage along.
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), output)
