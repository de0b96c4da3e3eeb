"""A split held in arrays, from which each batch is one gather."""

from collections.abc import Generator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.batch import Batch
from trainer.data.order import Rows, keys_in_order
from trainer.data.source import Epoch, Split, Step
from trainer.schema import Field, Schema

# Gathering a few batches at once shares the cost of each call. Much more than this would fall out of the CPU's cache.
_VALUES_PER_GATHER = 400_000


class ResidentSplit(Split):
    """Some `rows` of arrays that are in memory or memory-mapped. The arrays are shared between splits, never copied."""

    size: int

    def __init__(self, inputs: Mapping[str, NDArray[Any]], target: NDArray[Any], rows: Rows | None = None) -> None:
        self.tensors = [as_tensor(array) for array in (*inputs.values(), target)]
        self.rows = np.arange(len(target)) if rows is None else rows
        self.size = len(self.rows)

    def steps(self, epoch: Epoch) -> Generator[Step, None, None]:
        self._move_if_it_fits(epoch.device)
        values_per_batch = epoch.batch_size * sum(tensor[0].numel() for tensor in self.tensors)
        keys = keys_in_order(self.size, epoch)
        while chunk := list(islice(keys, max(1, _VALUES_PER_GATHER // values_per_batch))):
            rows = torch.from_numpy(self.rows[np.concatenate([each.rows for each in chunk])])
            sizes = [len(each.rows) for each in chunk]
            columns = [column.split_with_sizes(sizes) for column in self._gather(rows, epoch)]
            for each, *inputs, target in zip(chunk, *columns, strict=True):
                # `.data` parts each view from its siblings' version counter, so a model may change its input in place.
                batch = Batch(arrange([tensor.data for tensor in inputs], epoch.schema), target, len(target))
                yield Step(batch, each.sizes, each.last)

    def _gather(self, rows: Tensor, epoch: Epoch) -> list[Tensor]:
        assert epoch.schema.target
        rows = rows.to(self.tensors[0].device, non_blocking=True)
        fields = (*epoch.schema.inputs.values(), epoch.schema.target)
        return [
            present(tensor.index_select(0, rows), field, epoch.dtype)
            for tensor, field in zip(self.tensors, fields, strict=True)
        ]

    def _move_if_it_fits(self, device: torch.device) -> None:
        if device.type != "cuda" or self.tensors[0].is_cuda:
            return
        rows = torch.from_numpy(self.rows)
        if self.size * sum(tensor[0].nbytes for tensor in self.tensors) < torch.cuda.mem_get_info(device)[0] // 4:
            self.tensors = [tensor.index_select(0, rows).to(device) for tensor in self.tensors]
            self.rows = np.arange(self.size)


def as_tensor(array: NDArray[Any]) -> Tensor:
    """The array as a tensor that shares its memory, where torch can index its type."""
    dtype = np.int64 if array.dtype.kind == "u" and array.itemsize > 1 else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def present(stored: Tensor, field: Field, float_type: torch.dtype) -> Tensor:
    """Stored values as the model takes them."""
    values = stored.to(float_type if field.dtype == "float32" else getattr(torch, field.dtype))
    return values if field.divisor == 1 else values.div_(field.divisor)


def arrange(inputs: list[Any], schema: Schema) -> Any:
    """Inputs in the schema's order, in the form that the model is called with."""
    if schema.call == "keyword":
        return dict(zip(schema.inputs, inputs, strict=True))
    return inputs[0] if schema.call == "single" else tuple(inputs)
