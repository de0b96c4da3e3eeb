"""Faster ways to run a model's convolutions that compute the same."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)


def speed_up(model: nn.Module, copy: nn.Module, attempt: Callable[[nn.Module], object]) -> None:
    """`attempt` runs a batch through the disposable `copy`, to show what the model can take."""
    for module in list(model.modules()):
        if type(module) is nn.Sequential and "forward" not in vars(module) and _pools_first(module) != list(module):
            module.forward = partial(_forward, module)  # type: ignore[method-assign]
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


def _forward(sequence: nn.Sequential, inputs: Any) -> Any:
    """The order is settled anew for each call, since layers may be replaced or given hooks at any time."""
    for layer in _pools_first(sequence):
        inputs = layer(inputs)
    return inputs


def _pools_first(sequence: nn.Sequential) -> list[nn.Module]:
    """ReLU and a max-pool give the same values and gradients in either order, and the pool leaves far fewer values."""
    layers = list(sequence)
    for index, (first, second) in enumerate(pairwise(sequence)):
        if type(first) is nn.ReLU and type(second) in _POOLS and not second.return_indices:
            changes_the_input = index == 0 and first.inplace
            if not (changes_the_input or _has_hooks(first) or _has_hooks(second)):
                layers[index : index + 2] = second, first
    return layers


def _has_hooks(layer: nn.Module) -> bool:
    return any((layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks))
