"""Turn the samples of a user's dataset into batches that match the schema."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.batch import Batch, Padded, floats_as
from trainer.data.encoders.targets import encode_classes
from trainer.data.loading.gathered import arrange
from trainer.data.streams import collate
from trainer.errors import Refused, TrainerError, portable
from trainer.schema import Field, Schema


@dataclass(frozen=True)
class Collator:
    key: str  # the dataset's place in the config
    function: Callable[[list[Any]], Any] | None = None

    def collate(self, samples: list[Any], names: Sequence[int]) -> Batch:
        """`names` number the samples, for messages."""
        if self.function is None:
            return Batch(*self._stack(samples, names), len(samples))
        try:
            collated = self.function(samples)
        except Exception as error:
            raise portable(error, f"data.collate failed on the batch with sample {names[0]} of {self.key}: ") from None
        inputs, target = _as_pair(collated, "data.collate")
        # torch's own collate turns tuples into lists.
        inputs = tuple(inputs) if isinstance(inputs, list) and _was_tuple(samples[0]) else inputs
        return Batch(inputs, target, len(samples))

    def targets(self, samples: list[Any], names: Sequence[int]) -> Any:
        """With no work spent on the inputs, where they can be told apart."""
        if self.function is None:
            samples = [(0, sample[-1]) if type(sample) is tuple and len(sample) > 1 else sample for sample in samples]
        return self.collate(samples, names).target

    def conform(self, samples: list[Any], names: Sequence[int], schema: Schema, dtype: torch.dtype) -> Batch:
        try:
            return self._conform(self.collate(samples, names), schema, dtype)
        except _Misfit as misfit:
            for sample, name in zip(samples, names, strict=True):
                try:
                    self._conform(self.collate([sample], [name]), schema, dtype)
                except _Misfit as own:
                    raise Refused(f"Sample {name} of {self.key}: {own}") from None
            raise Refused(f"The batch with sample {names[0]} of {self.key}: {misfit}") from None

    def _stack(self, samples: list[Any], names: Sequence[int]) -> tuple[Any, Any]:
        pairs = [
            sample if type(sample) is tuple and len(sample) == 2 else _as_pair(sample, f"Sample {name} of {self.key}")
            for sample, name in zip(samples, names, strict=True)
        ]
        try:
            return collate(pairs)
        except TrainerError:
            raise
        except (ValueError, TypeError, RuntimeError, AttributeError) as error:
            raise _Misfit(f"cannot be stacked: {error}. Set data.collate to batch such samples yourself.") from None

    def _conform(self, batch: Batch, schema: Schema, dtype: torch.dtype) -> Batch:
        target = batch.target
        if self.function is None:
            found = named_inputs(batch.input)
            if found.keys() != schema.inputs.keys():
                raise _Misfit(f"its inputs are {list(found)}, but the training data's are {list(schema.inputs)}.")
            batch.input = arrange([_fit(found[name], field, name) for name, field in schema.inputs.items()], schema)
        if schema.target and schema.target.classes and isinstance(target, list):
            target = torch.from_numpy(encode_classes(np.array(target), schema.target.classes, self.key))
        if schema.target and isinstance(target, Tensor | Padded):
            target = _fit(target, schema.target, "the target") if self.function is None else target
            target = _cast_target(target, schema.target, dtype)
        return Batch(floats_as(dtype, batch.input), target, batch.size)


class _Misfit(Refused):
    """A batch that does not match the schema, before the sample to blame is known."""


def named_inputs(inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    if isinstance(inputs, tuple) and not isinstance(inputs, Padded):
        return {f"input{index}": value for index, value in enumerate(inputs)}
    return {"input": inputs}


def with_mask(values: Any, name: str, others: Mapping[str, Any]) -> Any:
    """Padded sequences with the `mask` or `NAME_mask` that came beside them, if one did."""
    mask = others.get(f"{name}_mask", others.get("mask"))
    if mask is None or not isinstance(values, Tensor):
        return values
    mask = torch.from_numpy(np.array(mask)) != 0
    if mask.shape != values.shape[:2] or bool((mask[:, 1:] > mask[:, :-1]).any()):
        raise Refused(f"The mask of {name} must have the shape {list(values.shape[:2])}, and padding must come last.")
    return Padded(values, mask)


def may_be_padded(values: Any) -> bool:
    return isinstance(values, Tensor) and bool((values[:, -1:] == 0).flatten(1).all(1).any())


def _as_pair(sample: Any, what: str) -> tuple[Any, Any]:
    if not isinstance(sample, tuple | list) or len(sample) < 2:
        advice = " data.collate can name a function that makes that of a list of samples." * (what != "data.collate")
        raise Refused(f"{what} must give (input, target), but gave {type(sample).__name__}.{advice}")
    return (sample[0], sample[1]) if len(sample) == 2 else (tuple(sample[:-1]), sample[-1])


def _was_tuple(sample: Any) -> bool:
    return isinstance(sample, tuple) and isinstance(sample[0], tuple)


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
    if field.classes and field.classes_complete and target.numel() and int(target.max()) >= len(field.classes):
        raise _Misfit(
            f"the label is {int(target.max())}, but there are {len(field.classes)} classes. Set data.classes."
        )
    return target.long()
