"""Faster ways to run a model's convolutions that compute the same."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn

_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)


def speed_up(model: nn.Module, copy: nn.Module, attempt: Callable[[nn.Module], object]) -> None:
    """`attempt` runs a batch through the disposable `copy`, to show what the model can take."""
    for module in list(model.modules()):
        if type(module) is nn.Sequential:
            _pool_first(module)
    if any(isinstance(module, nn.Conv2d) for module in model.modules()):
        try:
            attempt(_channels_last(copy))
        except Exception:  # a .view() in the model cannot take that layout
            return
        _channels_last(model)


def _channels_last(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def _pool_first(sequence: nn.Sequential) -> None:
    """ReLU and a max-pool give the same values and gradients in either order, and the pool leaves far fewer values.

    Only a call of the whole sequence changes. Its layers keep their places, for code that looks them up.
    """
    layers = list(sequence)
    for index, (first, second) in enumerate(pairwise(sequence)):
        is_pair = type(first) is nn.ReLU and type(second) in _POOLS and not second.return_indices
        is_seen = _has_hooks(first) or _has_hooks(second) or (index == 0 and getattr(first, "inplace", False))
        if is_pair and not is_seen:
            layers[index : index + 2] = second, first
    if layers != list(sequence) and "forward" not in vars(sequence):
        sequence.forward = nn.Sequential(*layers).forward  # type: ignore[method-assign]


def _has_hooks(layer: nn.Module) -> bool:
    return any(hooks for name, hooks in vars(layer).items() if name.endswith("_hooks"))
