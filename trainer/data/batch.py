"""Batches: tensors nested in tuples and dicts. A list holds one plain value for each sample."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.errors import Refused


class Padded(NamedTuple):
    """Sequences of different lengths, padded with zeros. `mask[i, t]` is true where sample i has a real value."""

    values: Tensor
    mask: Tensor

    @classmethod
    def of(cls, sequences: Sequence[Tensor]) -> "Padded":
        """The sequences, padded to the longest."""
        values = pad_sequence(list(sequences), batch_first=True)
        lengths = torch.tensor([len(sequence) for sequence in sequences], device=values.device)
        return cls(values, torch.arange(values.shape[1], device=values.device) < lengths[:, None])

    @classmethod
    def whole(cls, values: "Tensor | Padded") -> "Padded":
        """`values` as a Padded; a plain tensor counts as having no padding."""
        if isinstance(values, Padded):
            return values
        return cls(values, values.new_ones(values.shape[:2], dtype=torch.bool))

    def sequences(self) -> list[Tensor]:
        """The sequences without their padding."""
        return [row[:length] for row, length in zip(self.values, self.mask.sum(1).tolist(), strict=True)]


@dataclass(slots=True)
class Batch:
    """What a task gets in one pass: `size` samples, along the first dimension of every tensor."""

    input: Any
    target: Any  # None for samples that have none
    size: int
    weight: Tensor | None = None  # of each sample in the loss; only in the training split, and with `data.weights`
    error_scales: Tensor | None = None  # series: [samples, targets, 2], what MASE and `mse` divide an error by
    on_host: "Batch | None" = None  # what it was copied to a device from, which can be read without waiting for that

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with `change` applied to each of its tensors."""
        weight = None if self.weight is None else change(self.weight)
        scales = None if self.error_scales is None else change(self.error_scales)
        return Batch(map_tensors(change, self.input), map_tensors(change, self.target), self.size, weight, scales)

    def rows(self, start: int, stop: int) -> "Batch":
        """The samples from `start` up to `stop`."""
        stop = min(stop, self.size)
        if (start, stop) == (0, self.size):
            return self
        fields = (self.input, self.target, self.weight, self.error_scales)
        inputs, target, weight, scales = take_rows(fields, start, stop, self.size)
        return Batch(inputs, target, stop - start, weight, scales)

    def head(self, count: int) -> "Batch":
        """The first `count` samples or, of a batch that cannot be cut, such as one of graphs, all."""
        try:
            return self.rows(0, count)
        except Refused:
            return self

    def has_rows(self) -> bool:
        """False for a batch that only its own collate function can cut, such as one of graphs."""
        try:
            self.rows(1, self.size)
        except Refused:
            return False
        return True

    def split(self, size: int | None) -> "list[Batch]":
        """Parts of at most `size` samples; none for an empty batch."""
        size = size or self.size or 1
        return [self.rows(start, start + size) for start in range(0, self.size, size)]


EMPTY = Batch(None, None, 0)


def shares(size: int, count: int) -> list[tuple[int, int]]:
    """`count` consecutive ranges that cover `size` samples as evenly as they can, the larger first."""
    even, left_over = divmod(size, count)
    return list(pairwise(rank * even + min(rank, left_over) for rank in range(count + 1)))


def map_leaves(change: Callable[[Any], Any], nested: Any) -> Any:
    """The same tuples and dicts, with `change` applied to whatever else they hold."""
    if isinstance(nested, Tensor):
        return change(nested)
    if isinstance(nested, Mapping):
        return {name: map_leaves(change, child) for name, child in nested.items()}
    if isinstance(nested, tuple):
        return like(nested, [map_leaves(change, child) for child in nested])
    return change(nested)


def map_tensors(change: Callable[[Tensor], Tensor], nested: Any) -> Any:
    """The same tuples, dicts and lists, with `change` applied to the tensors in them."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, list):
            return [map_tensors(change, item) for item in leaf]
        return change(leaf) if isinstance(leaf, Tensor) else leaf

    return map_leaves(visit, nested)


def floats_as(dtype: torch.dtype, nested: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, nested)


def leaves(nested: Any) -> Iterator[Any]:
    """Whatever the nested tuples and dicts hold, in order, but for None."""
    if isinstance(nested, Mapping | tuple):
        for child in nested.values() if isinstance(nested, Mapping) else nested:
            yield from leaves(child)
    elif nested is not None:
        yield nested


def like(example: tuple[Any, ...], items: Sequence[Any]) -> tuple[Any, ...]:
    """A tuple, or a named tuple of the example's type."""
    return type(example)(*items) if hasattr(example, "_fields") else tuple(items)


def take_rows(nested: Any, start: int, stop: int, size: int) -> Any:
    """Some of the `size` samples in a nested batch."""

    def cut(leaf: Any) -> Any:
        if leaf is None:
            return None
        if not isinstance(leaf, Tensor | list) or getattr(leaf, "ndim", 1) == 0 or len(leaf) != size:
            raise Refused(
                "Micro-batches and replicas cut a batch along its first dimension, but this batch of "
                f"{size} samples holds a {type(leaf).__name__} of shape {list(getattr(leaf, 'shape', []))}."
            )
        if isinstance(leaf, Tensor) and leaf.is_sparse:
            return leaf.narrow_copy(0, start, stop - start)  # sparse tensors have no views
        return leaf[start:stop]

    return map_leaves(cut, nested)


def concatenate(parts: Sequence[Any]) -> Any:
    """Join nested batches of the same structure, padding variable-length fields to the longest."""
    first = parts[0]
    if any(isinstance(part, Padded) for part in parts):
        return Padded.of([sequence for part in parts for sequence in Padded.whole(part).sequences()])
    if isinstance(first, Mapping):
        return {name: concatenate([part[name] for part in parts]) for name in first}
    if isinstance(first, tuple):
        return like(first, [concatenate(column) for column in zip(*parts, strict=True)])
    if isinstance(first, list):
        return [item for part in parts for item in part]
    return None if first is None else torch.cat(list(parts))
