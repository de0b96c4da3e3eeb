"""Arrays as a model's inputs, from a file, from Python or from a request. Nothing is fitted: the schema says it all."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data import cache
from trainer.data.batch import Batch, Padded
from trainer.data.loading.gathered import arrange, as_tensor, present
from trainer.errors import Refused
from trainer.schema import Field, Schema, name_dims

_VALUES_PER_PIECE, _VALUES_PER_CHECK = 2**22, 2**20
_LARGEST = np.finfo(np.float32).max


def describe_input(array: NDArray[Any]) -> Field:
    """The field for an array with a row for each sample."""
    shape = array.shape[1:]
    has_channels = len(shape) == 3 and (shape[0] in (1, 3, 4) or shape[2] in (1, 3, 4))
    image_shaped = has_channels or (len(shape) == 2 and array.dtype == np.uint8)
    is_pixels = image_shaped and array.dtype == np.uint8
    dtype = "int64" if array.dtype.kind in "iu" and not is_pixels else "float32"
    return Field(name_dims(shape, image_shaped), shape, dtype, divisor=255 if is_pixels else 1)


def conformed(array: NDArray[Any], field: Field, where: str) -> NDArray[Any]:
    """The array in the field's shape, from which it may differ by dimensions of one. Any other misfit is refused."""
    is_numbers = array.dtype.kind in "fiub" or array.dtype.name == field.dtype
    if not (is_numbers and array.ndim and array.size):
        raise Refused(f"{where} must hold numbers, but it is {array.dtype} {list(array.shape)}.")
    given_shape = list(array.shape[1:])
    if not field.is_variable and [size for size in given_shape if size != 1] == [s for s in field.shape if s != 1]:
        array = array.reshape(len(array), *filter(None, field.shape))
    if not (field.admits(array.shape[1:]) and _keeps_its_meaning(array, field)):
        stored = "uint8 images" if field.divisor != 1 else field.dtype
        shape = ", ".join("any" if size is None else str(size) for size in field.shape)
        raise Refused(
            f"{where} is {array.dtype} {given_shape} for each sample, but the training data is {stored} [{shape}]."
        )
    return array


def refuse_non_finite(array: NDArray[Any], where: str) -> None:
    """A value that float32 cannot hold counts too, since it would reach the model as an infinity."""
    if array.dtype.kind != "f":
        return
    stride = max(1, _VALUES_PER_CHECK // array[0].size)
    for start in range(0, len(array), stride):
        piece = array[start : start + stride]
        if not _LARGEST >= piece.max() >= piece.min() >= -_LARGEST:  # NaN fails every comparison
            first = np.argwhere(~(abs(piece) <= _LARGEST))[0]
            raise Refused(f"{where} holds {piece[tuple(first)]} in row {start + first[0]}.")
        if len(array) > stride:
            cache.release([array])


def batches(
    inputs: Mapping[str, Any], masks: Mapping[str, NDArray[Any]], schema: Schema, float_type: torch.dtype
) -> Iterator[Batch]:
    """Arrays that are `conformed`, as the model takes them, a few megabytes at a time. A list is passed as it is.

    Padded sequences get the `mask` or `NAME_mask` that came beside them, if one did.
    """
    arrays = [values for values in inputs.values() if isinstance(values, np.ndarray)]
    stride = max(1, _VALUES_PER_PIECE // max(1, sum(array[0].size for array in arrays)))
    for start in range(0, len(next(iter(inputs.values()))), stride):
        rows, fields = np.s_[start : start + stride], []
        for name, field in schema.inputs.items():
            piece = inputs[name][rows]
            size = len(piece)
            if isinstance(piece, np.ndarray):  # copied, since a model may change its input
                piece = present(as_tensor(piece.copy()), field, float_type)
            mask = masks.get(f"{name}_mask", masks.get("mask"))
            fields.append(_with_mask(piece, mask[rows], name) if field.has_mask and mask is not None else piece)
        cache.release(arrays)
        yield Batch(arrange(fields, schema), None, size)


def may_be_padded(values: Any) -> bool:
    """Whether some of these sequences, which came with no mask, end in zeros."""
    return isinstance(values, Tensor) and bool((values[:, -1:] == 0).flatten(1).all(1).any())


def _keeps_its_meaning(array: NDArray[Any], field: Field) -> bool:
    """Whether the values reach the model as training values did: neither rounded, nor on another scale."""
    if field.divisor != 1:
        return array.dtype.kind in "iu" and _survives_cast(array, "uint8")
    if field.dtype == "float32":
        return describe_input(array).divisor == 1
    return _survives_cast(array, field.dtype)


def _survives_cast(array: NDArray[Any], dtype: str) -> bool:
    with np.errstate(invalid="ignore"):
        return np.can_cast(array.dtype, dtype) or all((p.astype(dtype) == p).all() for p in cache.in_pieces(array))


def _with_mask(values: Tensor, given: NDArray[Any], name: str) -> Padded:
    mask = torch.from_numpy(given != 0)
    if mask.shape != values.shape[:2] or bool((mask[:, 1:] > mask[:, :-1]).any()):
        raise Refused(f"The mask of {name} must have the shape {list(values.shape[:2])}, and padding must come last.")
    return Padded(values, mask)
