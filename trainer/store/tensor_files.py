"""safetensors files, written and checked without a copy of them in memory."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor


def can_hold(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.dtype != torch.complex128


def write(path: Path, values: Mapping[str, Any]) -> None:
    """Write the values that the format can hold. It takes no tensors that share memory, so tied ones are copied."""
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


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            total = zlib.crc32(piece, total)
    return total
