"""Tensors that `runner.strategy=fsdp` splits among the replicas, for code that need not import DTensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is fetched only when it is written, so that a save holds one whole tensor at a time."""

    shape: torch.Size
    dtype: torch.dtype
    fetch: Callable[[], Tensor]


def is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "to_local")


def local_shard(tensor: Any) -> Tensor:
    """This replica's part of a tensor, sharing its memory. That is all of a tensor that is not sharded."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole_tensor(tensor: Any) -> Tensor:
    """All of a tensor. If it is sharded, every replica must ask."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor
