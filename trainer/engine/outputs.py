"""Cut and join a model's nested outputs by sample, whichever axis of each tensor runs over the samples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.data.batch import Batch, map_leaves
from trainer.torch_internals import tree_flatten, tree_map_only, tree_unflatten

# For each leaf of an output, its axis of samples. None is for what the samples share, such as a learnt temperature.
Axes = list[int | None]


def find_axes(first: Any, second: Any, sizes: tuple[int, int]) -> Axes | None:
    """From the outputs for two batches of different `sizes`; None if some leaf is not one row for each sample."""
    (leaves, structure), (other_leaves, other_structure) = tree_flatten(first), tree_flatten(second)
    if structure != other_structure:
        return None
    axes: Axes = []
    for leaf, other in zip(leaves, other_leaves, strict=True):
        if not isinstance(leaf, Tensor):
            if not isinstance(leaf, int | float | str | None) or leaf != other:
                return None
            axes.append(None)
            continue
        differing = {
            axis: pair for axis, pair in enumerate(zip(leaf.shape, other.shape, strict=False)) if len(set(pair)) > 1
        }
        if leaf.ndim != other.ndim or list(differing.values()) not in ([], [sizes]):
            return None
        axes.append(next(iter(differing), None))
    return axes


def join(parts: Sequence[Any], axes: Axes, sizes: Sequence[int]) -> Any:
    """The output for the batches of these `sizes` as one. What the samples share is averaged."""
    joined: list[Any] = []
    for axis, *leaves in zip(axes, *(tree_flatten(part)[0] for part in parts), strict=True):
        if axis is not None:
            joined.append(torch.cat(_padded_alike(leaves, axis), axis))
        elif isinstance(leaves[0], Tensor) and leaves[0].is_floating_point():
            joined.append(sum(leaf * (size / sum(sizes)) for leaf, size in zip(leaves, sizes, strict=True)))
        else:
            joined.append(leaves[0])
    return tree_unflatten(joined, tree_flatten(parts[0])[1])


def pick(output: Any, axes: Axes, rows: Tensor) -> Any:
    """The output for a batch of the samples at these indices."""
    leaves, structure = tree_flatten(output)
    picked = [leaf if axis is None else leaf.index_select(axis, rows) for leaf, axis in zip(leaves, axes, strict=True)]
    return tree_unflatten(picked, structure)


def pick_samples(batch: Batch, rows: Tensor) -> Batch:
    """A batch of the samples at these indices."""

    def pick_from(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.index_select(0, rows.to(leaf.device))
        return None if leaf is None else [leaf[row] for row in rows.tolist()]

    inputs, target, *others = map_leaves(pick_from, (batch.input, batch.target, batch.weight, batch.error_scales))
    return Batch(inputs, target, len(rows), *others)


def as_leaves(output: Any) -> Any:
    """A copy that is cut off from the model, and collects the loss's gradient."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()), output)


def _padded_alike(tensors: list[Tensor], sample_axis: int) -> list[Tensor]:
    """Replicas pad their sequences to different lengths."""
    longest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        missing = [0 if axis == sample_axis else longest[axis] - size for axis, size in enumerate(tensor.shape)]
        padding = [width for after in reversed(missing) for width in (0, after)]
        padded.append(torch.nn.functional.pad(tensor, padding) if any(missing) else tensor)
    return padded
