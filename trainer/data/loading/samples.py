"""Turn the samples of a user's dataset into batches that match the schema."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.batch import Batch, Padded, floats_as, leaves, map_leaves
from trainer.data.encoders.targets import encode_classes
from trainer.data.loading.gathered import arrange, as_tensor
from trainer.data.streams import collate
from trainer.errors import Refused, TrainerError, portable
from trainer.schema import Field, Schema


@dataclass(frozen=True)
class Collator:
    """Makes a `Batch` of a list of samples. In its methods, `indices` number the samples for error messages."""

    key: str  # the dataset's place in the config
    function: Callable[[Any], Any] | None = None  # `data.collate`
    batched: bool = False  # each item of the dataset is a whole batch, so the lists hold one item

    @property
    def stacks(self) -> bool:
        """Whether the stacking and padding are ours."""
        return self.function is None and not self.batched

    def collate(self, samples: list[Any], indices: Sequence[int]) -> Batch:
        """The samples as one batch, whatever the schema."""
        if self.stacks:
            return Batch(*self._stack(samples), len(samples))
        collated = samples[0] if self.batched else samples
        try:
            collated = self.function(collated) if self.function else collated
        except Exception as error:
            context = f"data.collate failed on the batch with sample {indices[0]} of {self.key}: "
            raise portable(error, context) from None
        inputs, target = input_and_target(collated)
        if self.batched:
            inputs, target = map_leaves(_array_as_tensor, (inputs, target))
        elif isinstance(inputs, Mapping):
            inputs = dict(inputs)
        if isinstance(inputs, list) and self._holds_several_inputs(inputs, samples[0]):
            inputs = tuple(inputs)
        return Batch(inputs, target, self._size(inputs, target, indices[0]) if self.batched else len(samples))

    def targets(self, samples: list[Any], indices: Sequence[int]) -> Any:
        """The batch's target, with no work spent on the inputs where they can be told apart."""
        if self.stacks:
            samples = [(0, input_and_target(sample)[1]) for sample in samples]
        return self.collate(samples, indices).target

    def conform(self, samples: list[Any], indices: Sequence[int], schema: Schema, dtype: torch.dtype) -> Batch:
        """The samples as one batch of the schema's shapes and types. A sample that does not fit is named."""
        try:
            return self._conform(self.collate(samples, indices), schema, dtype)
        except _Misfit as misfit:
            for sample, index in zip(samples, indices, strict=True):
                try:
                    self._conform(self.collate([sample], [index]), schema, dtype)
                except _Misfit as own:
                    raise Refused(f"Sample {index} of {self.key}: {own}") from None
            raise Refused(f"The batch with sample {indices[0]} of {self.key}: {misfit}") from None

    def _stack(self, samples: list[Any]) -> tuple[Any, Any]:
        pairs = [
            sample if type(sample) is tuple and len(sample) == 2 else input_and_target(sample) for sample in samples
        ]
        inputs, targets = zip(*pairs, strict=True)
        try:
            return collate(inputs), None if all(target is None for target in targets) else collate(targets)
        except TrainerError:
            raise
        except (ValueError, TypeError, RuntimeError, AttributeError) as error:
            raise _Misfit(f"cannot be stacked: {error}. Set data.collate to batch such samples yourself.") from None

    def _holds_several_inputs(self, inputs: list[Any], sample: Any) -> bool:
        """Whether this list was a tuple of inputs before torch's own collate function made a list of it."""
        if self.batched and self.function is None:
            return all(isinstance(value, Tensor) for value in inputs)
        return isinstance(sample, tuple) and isinstance(sample[0], tuple)

    def _size(self, inputs: Any, target: Any, index: int) -> int:
        """The number of samples in a ready batch: the length of its target, or else of its first input."""
        for leaf in leaves((target, inputs)):
            is_scalar = isinstance(leaf, str) or (isinstance(leaf, Tensor) and leaf.ndim == 0)
            if isinstance(leaf, Sized) and not is_scalar and len(leaf):
                return len(leaf)
        raise Refused(f"With data.batched=true, item {index} of {self.key} must be a batch of one or more samples.")

    def _conform(self, batch: Batch, schema: Schema, dtype: torch.dtype) -> Batch:
        target = batch.target
        if self.stacks:
            found = named_inputs(batch.input)
            if found.keys() != schema.inputs.keys():
                raise _Misfit(f"its inputs are {list(found)}, but the training data's are {list(schema.inputs)}.")
            batch.input = arrange([_fit(found[name], field, name) for name, field in schema.inputs.items()], schema)
        if schema.target and (target is None or (isinstance(target, list) and None in target)):
            raise _Misfit("it has no target, but the training data has.")
        if schema.target and schema.target.classes and isinstance(target, list):
            target = torch.from_numpy(encode_classes(np.array(target), schema.target.classes, self.key))
        if schema.target and isinstance(target, Tensor | Padded):
            target = _fit(target, schema.target, "the target") if self.stacks else target
            target = _cast_target(target, schema.target, dtype)
        return Batch(floats_as(dtype, batch.input), target, batch.size)


class _Misfit(Refused):
    """A batch that does not match the schema, before the sample to blame is known."""


def named_inputs(inputs: Any) -> dict[str, Any]:
    """A batch's inputs under the names that the schema has for them."""
    if isinstance(inputs, Mapping):
        return dict(inputs)
    if isinstance(inputs, tuple) and not isinstance(inputs, Padded):
        return {f"input{index}": value for index, value in enumerate(inputs)}
    return {"input": inputs}


def input_and_target(sample: Any) -> tuple[Any, Any]:
    """A tuple or list ends in its target. Any other sample, and a tuple of one, is all input."""
    if not isinstance(sample, tuple | list) or isinstance(sample, Padded) or not sample:
        return sample, None
    if len(sample) == 1:
        return sample[0], None
    return (sample[0], sample[1]) if len(sample) == 2 else (tuple(sample[:-1]), sample[-1])


def _array_as_tensor(value: Any) -> Any:
    return as_tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" else value


def _fit(value: Any, field: Field, name: str) -> Any:
    if not isinstance(value, Tensor | Padded):
        return value
    shape = (value.values if isinstance(value, Padded) else value).shape[1:]
    if not field.admits(shape) or (isinstance(value, Padded) and not field.is_variable):
        raise _Misfit(
            f"{name} has shape {list(shape)}, but the training data is {field}. "
            "If lengths are meant to vary, set data.variable_length=true."
        )
    return Padded.whole(value) if field.is_variable else value


def _cast_target(target: Tensor | Padded, field: Field, float_type: torch.dtype) -> Tensor | Padded:
    if isinstance(target, Padded):
        return Padded(_cast_target(target.values, field, float_type), target.mask)  # type: ignore[arg-type]
    if field.dtype == "float32":
        return target.to(float_type)
    if target.is_floating_point() and bool((target % 1 != 0).any()):
        raise _Misfit("the target is not a whole number, as a class must be. Use task=regression for values.")
    count = len(field.classes or ())
    if count and field.classes_complete and target.numel() and int(target.max()) >= count:
        highest = int(target.long().masked_fill(target.long() == field.ignore_index, 0).max())
        if highest >= count:
            raise _Misfit(f"the label is {highest}, but there are {count} classes. Set data.classes.")
    return target.long()
