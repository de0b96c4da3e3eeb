"""How values pass between a worker process and its parent: through files in memory that have no name.

Unlike the shared memory of torch's DataLoader, those do not count against `/dev/shm`, which Docker limits to 64 MB.
"""

import copyreg
import io
import mmap
import os
import pickle
import tempfile
import weakref
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

_SIZE_BYTES = 8
_ALIGNMENT = 64  # as torch's own memory has. Its kernels may round differently on any other.
_LEAST_LENT_BYTES = 1 << 20  # less is copied faster than it is mapped


class Slot:
    """A file that holds one value: its pickle, and behind that the bytes of its tensors and arrays."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("trainer")
        else:
            self.descriptor, path = tempfile.mkstemp()
            os.unlink(path)
        self.mapping: weakref.ref[mmap.mmap] | None = None

    @property
    def is_lent(self) -> bool:
        """Whether a value that was read still lives in this file, which must then not be written."""
        return self.mapping is not None and self.mapping() is not None

    def write(self, value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        pickled = io.BytesIO()
        pickler = pickle.Pickler(pickled, protocol=5, buffer_callback=buffers.append)
        pickler.dispatch_table = {**copyreg.dispatch_table, Tensor: _reduce_tensor}
        pickler.dump(value)
        contents = [buffer.raw() for buffer in buffers]
        sizes = [len(content) for content in contents]
        header = pickle.dumps((pickled.getvalue(), sizes))
        self._write_at(memoryview(len(header).to_bytes(_SIZE_BYTES) + header), 0)
        for content, offset in zip(contents, _offsets(len(header), sizes), strict=False):
            self._write_at(content, offset)

    def read(self, may_lend: bool = False) -> Any:
        """The value. With `may_lend`, large tensors are not copied out, and keep the slot until they are dropped."""
        header = bytearray(int.from_bytes(os.pread(self.descriptor, _SIZE_BYTES, 0)))
        self._read_into(memoryview(header), _SIZE_BYTES)
        pickled, sizes = pickle.loads(header)
        places = list(zip(_offsets(len(header), sizes), sizes, strict=False))
        if may_lend and sum(sizes) >= _LEAST_LENT_BYTES:
            mapping = mmap.mmap(self.descriptor, 0)
            self.mapping = weakref.ref(mapping)
            buffers = [memoryview(mapping)[offset : offset + size] for offset, size in places]
        else:
            buffers = [torch.empty(size, dtype=torch.uint8, device="cpu").numpy().data for size in sizes]
            for buffer, (offset, _) in zip(buffers, places, strict=True):
                self._read_into(buffer, offset)
        return pickle.loads(pickled, buffers=buffers)

    def close(self) -> None:
        os.close(self.descriptor)

    def _write_at(self, content: memoryview, offset: int) -> None:
        while content:
            count = os.pwrite(self.descriptor, content, offset)
            content, offset = content[count:], offset + count

    def _read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            count = os.preadv(self.descriptor, [buffer], offset)
            buffer, offset = buffer[count:], offset + count


def _offsets(header_size: int, sizes: list[int]) -> list[int]:
    """Where each buffer starts in the file."""
    return list(accumulate(size + -size % _ALIGNMENT for size in (_SIZE_BYTES + header_size, *sizes)))


def _reduce_tensor(tensor: Tensor) -> Any:
    """Pickle a plain tensor as its own bytes. torch would copy them twice, with all the rest of their storage."""
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_plain or tensor.requires_grad or not tensor.numel():
        return tensor.__reduce_ex__(5)
    tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_contiguous():
        tensor = tensor.clone()  # which closes gaps and keeps the order in memory, such as channels last
    content = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
    return _rebuild_tensor, (pickle.PickleBuffer(content.data), tensor.dtype, tuple(tensor.shape), tensor.stride())


def _rebuild_tensor(content: memoryview, dtype: torch.dtype, shape: tuple[int], strides: tuple[int]) -> Tensor:
    return torch.frombuffer(content, dtype=dtype).as_strided(shape, strides)
