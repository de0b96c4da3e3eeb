"""Splits whose data lies in arrays, in memory or memory-mapped, so that each batch is one gather."""

import time
from abc import abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any, Self

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data import cache
from trainer.data.batch import EMPTY, Batch, Padded
from trainer.data.loading.order import Keys, Rows, keys_in_order
from trainer.data.loading.rows import RowSplit
from trainer.data.readers.changes import FileWatch
from trainer.data.seen_rows import Digests, digest_rows
from trainer.data.source import Epoch, Step, usual_memory_limit
from trainer.schema import Field, Schema

# Gathering a few batches at once shares the cost of each call. Much more than this would fall out of the CPU's cache.
_VALUES_PER_GATHER = 400_000
_WAIT_PER_RELEASE = 30  # times as long as the release and the next gather took


class GatheredSplit(RowSplit):
    """Some `rows` of `arrays`, which are shared between splits and never copied."""

    size: int
    watch: FileWatch | None = None  # over the user's own files, where the arrays are mapped from those

    def __init__(self, rows: Rows, arrays: Sequence[NDArray[Any]], values_per_sample: int) -> None:
        self.rows, self.size = rows, len(rows)
        self.arrays = arrays
        self.values_per_sample = values_per_sample

    def keep(self, places: Rows) -> None:
        """Narrow the split to these of its samples."""
        self.rows, self.size = self.rows[places], len(places)

    @abstractmethod
    def gather(self, rows: Rows, epoch: Epoch) -> tuple[list[Any], Any]:
        """The inputs, in the schema's order, and the target."""

    def digests(self) -> Digests:
        """What tells each row of the arrays by its content, whether or not it is among `rows`."""
        raise NotImplementedError

    def steps(self, epoch: Epoch) -> Generator[Step, None, None]:
        stored = sum(array.nbytes for array in self.arrays)
        keys = keys_in_order(self.size, epoch, row_bytes=1 + stored // (1 + int(self.rows[-1])))
        limit = epoch.memory_limit or usual_memory_limit()
        pages = _Pages(self.arrays, limit // 2) if stored > limit else None
        while chunk := list(islice(keys, self.batches_per_gather(epoch))):
            with pages.bounded() if pages else nullcontext(), self._unchanged():
                batches = self.batches(chunk, epoch)
            for step_keys, batch in zip(chunk, batches, strict=True):
                if self.weights is not None and batch.size:
                    batch.weight = self.weights_of(self.rows[step_keys.own], epoch.dtype)
                yield Step(batch, step_keys.sizes, step_keys.last)

    def batches_per_gather(self, epoch: Epoch) -> int:
        return max(1, _VALUES_PER_GATHER // (epoch.batch_size * self.values_per_sample))

    def batches(self, chunk: list[Keys], epoch: Epoch) -> list[Batch]:
        """This replica's batch for each of some steps, from one gather."""
        sizes = [len(keys.own) for keys in chunk]
        if not any(sizes):
            return [EMPTY] * len(chunk)
        inputs, target = self.gather(self.rows[np.concatenate([keys.own for keys in chunk])], epoch)
        if len(chunk) == 1:
            return [Batch(arrange(inputs, epoch.schema), target, sizes[0])]
        fields = zip(*(_cut(field, sizes) for field in (*inputs, target)), sizes, strict=True)
        return [Batch(arrange(inputs, epoch.schema), target, size) for *inputs, target, size in fields]

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        """Check before, since touching a file that has shrunk kills the process, and after, for what was read."""
        if self.watch:
            self.watch.check()
        yield
        if self.watch:
            self.watch.check()


class ArraySplit(GatheredSplit):
    """One array for each field. On a GPU with room for them, the arrays move there."""

    def __init__(
        self, inputs: Mapping[str, NDArray[Any]], target: NDArray[Any] | None, rows: Rows | None = None
    ) -> None:
        arrays = [*inputs.values()] if target is None else [*inputs.values(), target]
        values_per_sample = sum(array[0].size for array in arrays)
        super().__init__(np.arange(len(arrays[-1])) if rows is None else rows, arrays, values_per_sample)
        self.has_target = target is not None
        self.on_device: list[Tensor] | None = None

    def part(self, rows: Rows) -> Self:
        part = super().part(rows)
        part.on_device = None
        return part

    def digests(self) -> Digests:
        if self.has_target:
            return digest_rows(self.arrays[:-1], self.arrays[-1])
        return digest_rows(self.arrays, np.zeros(len(self.arrays[0]), np.float32))

    def gather(self, rows: Rows, epoch: Epoch) -> tuple[list[Any], Any]:
        if epoch.device.type == "cuda" and self.on_device is None:
            free, _ = torch.cuda.mem_get_info(epoch.device)
            fits = self.size * sum(array[0].nbytes for array in self.arrays) < free // 4
            self.on_device = [_upload(array, self.rows, epoch.device) for array in self.arrays] if fits else []
        if self.on_device:
            places = torch.from_numpy(np.searchsorted(self.rows, rows)).pin_memory().to(epoch.device, non_blocking=True)
            stored = [tensor.index_select(0, places) for tensor in self.on_device]
        else:
            stored = [as_tensor(_take(array, rows)) for array in self.arrays]
        fields = epoch.schema.inputs.values()
        inputs = [present(tensor, field, epoch.dtype) for tensor, field in zip(stored, fields, strict=False)]
        if not (self.has_target and epoch.schema.target):
            return inputs, None
        return inputs, present(stored[-1], epoch.schema.target, epoch.dtype)


def _upload(array: NDArray[Any], rows: Rows, device: torch.device) -> Tensor:
    """Some sorted rows of an array, on a device. They go in pieces, or each replica would hold them all on the host."""
    uploaded = torch.empty((len(rows), *array.shape[1:]), dtype=as_tensor(array[:1]).dtype, device=device)
    start = 0
    for piece in cache.in_pieces(array, rows):
        uploaded[start : start + len(piece)].copy_(as_tensor(piece))
        start += len(piece)
    return uploaded


def _cut(field: Tensor | Padded | None, sizes: list[int]) -> list[Any]:
    if field is None:
        return [None] * len(sizes)
    if isinstance(field, Padded):
        return list(map(Padded, _cut(field.values, sizes), _cut(field.mask, sizes)))
    # Unlike views, these share no version counter, so that a model may change its input in place.
    return list(field.unsafe_split_with_sizes(sizes))


def _take(array: NDArray[Any], rows: Rows) -> NDArray[Any]:
    """`take` is the faster, but would first copy an array that is stored by columns."""
    return array.take(rows, axis=0) if array.flags.c_contiguous and array.flags.aligned else array[rows]


def as_tensor(array: NDArray[Any]) -> Tensor:
    """The array as a tensor, copied only if torch cannot take it as it is."""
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


class _Pages:
    """Hands mapped pages back once there are too many, but not so often that mapping them anew takes over.

    A kernel that maps megabytes for each touch can pass any bound in one batch.
    """

    def __init__(self, arrays: Sequence[NDArray[Any]], most_bytes: int) -> None:
        cache.release(arrays)
        self.arrays, self.allowed, self.not_before = arrays, _mapped_bytes() + most_bytes, 0.0

    @contextmanager
    def bounded(self) -> Iterator[None]:
        began = time.monotonic()
        releases = began >= self.not_before and _mapped_bytes() > self.allowed
        if releases:
            cache.release(self.arrays)
        yield
        if releases:
            self.not_before = began + _WAIT_PER_RELEASE * (time.monotonic() - began)


def _mapped_bytes() -> int:
    memory = psutil.Process().memory_info()
    return getattr(memory, "shared", memory.rss)
