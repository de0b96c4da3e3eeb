"""Mixed precision: modules compute in 16 bits, and what they give to a loss, a metric or a prediction is fp32."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from trainer.torch_internals import tree_map

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def in_fp32(output: Any) -> Any:
    """A nested output with its 16-bit tensors widened."""
    return tree_map(_widened, output)


def _widened(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.float() if leaf.dtype in HALF_TYPES.values() else leaf
    if is_dataclass(leaf) and hasattr(leaf, "__dict__") and not isinstance(leaf, type):
        leaf = copy.copy(leaf)
        vars(leaf).update(in_fp32(dict(vars(leaf))))
    return leaf


@contextmanager
def autocast_inside(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Autocast within calls of the model or any part of it, and nowhere between them.

    For code that mixes such calls with the arithmetic of its loss, which `torch.autocast` around it would round.
    """
    parts = set(model.modules())
    running: list[nn.Module] = []

    def enter(module: nn.Module, _: Any) -> None:
        if module in parts:
            if not running:  # within, the model may turn it off for a part of itself
                torch.set_autocast_enabled(device.type, True)
            running.append(module)

    def leave(module: nn.Module, _: Any, output: Any) -> Any:
        if module in parts:
            running.pop()
            if not running:
                torch.set_autocast_enabled(device.type, False)
                return in_fp32(output)
        return None

    with (
        torch.autocast(device.type, dtype, enabled=False),
        register_module_forward_pre_hook(enter),
        register_module_forward_hook(leave),
    ):
        yield
