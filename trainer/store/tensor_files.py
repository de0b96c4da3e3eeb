"""safetensors files, written and checked without a copy of them in memory."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from trainer.shards import LazyTensor


def can_hold(value: Any) -> bool:
    is_dense = isinstance(value, LazyTensor) or (isinstance(value, Tensor) and value.layout == torch.strided)
    return is_dense and value.dtype != torch.complex128


def write(path: Path, values: Mapping[str, Any]) -> None:
    """Write the values that the format can hold. It takes no tensors that share memory, so tied ones are copied."""
    if any(isinstance(value, LazyTensor) for value in values.values()):
        _write_one_at_a_time(path, {name: value for name, value in values.items() if can_hold(value)})
        return
    seen, dense = set(), {}
    for name, value in values.items():
        if can_hold(value):
            tensor = value.detach().cpu().contiguous()
            storage = tensor.untyped_storage()
            dense[name] = tensor.clone() if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes else tensor
            seen.add(storage.data_ptr())
    path.touch()
    mode = path.stat().st_mode  # the library would make the file private, whatever the umask
    try:
        safetensors.torch.save_file(dense, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error).rpartition("error: ")[2]) from None
    path.chmod(mode)


def _write_one_at_a_time(path: Path, tensors: dict[str, Tensor | LazyTensor]) -> None:
    """The library wants every tensor in memory at once. A file is a header's length, that header, and the bytes."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # which keeps each one aligned
    header, end = {}, 0
    for name in names:
        shape, dtype = tensors[name].shape, tensors[name].dtype
        start, end = end, end + shape.numel() * dtype.itemsize
        header[name] = {"dtype": _name_of(dtype), "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            value = tensors[name]
            tensor = value.fetch() if isinstance(value, LazyTensor) else value
            file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _name_of(dtype: torch.dtype) -> str:
    """What the format calls a dtype."""
    ((_, description),) = safetensors.deserialize(safetensors.torch.save({"example": torch.zeros(1, dtype=dtype)}))
    return description["dtype"]


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            total = zlib.crc32(piece, total)
    return total
