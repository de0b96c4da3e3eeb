"""Faster ways to run a model's convolutions that compute the same."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from trainer.config.component import components_in
from trainer.config.settings import Config
from trainer.torch_internals import has_hooks

_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)


def speed_up_convolutions(model: nn.Module, copy: nn.Module, try_copy: Callable[[], None], config: Config) -> None:
    """`try_copy` runs batches through the throwaway `copy`, to show what the model can take."""
    pool_before_relu(model)
    # Code that the dry run does not reach may call .view() on a weight or a gradient, as LBFGS does, or on
    # features, as a term of a user's task might after a warm-up.
    optimizers = [part.target for part in components_in(config.optim)]
    takes_any_layout = all(name.startswith("torch.optim.") and "LBFGS" not in name for name in optimizers)
    is_all_tried = takes_any_layout and config.task.component.is_ours and not config.callbacks
    if is_all_tried and any(isinstance(module, nn.Conv2d) for module in model.modules()):
        try:
            _channels_last(copy)
            try_copy()
        except Exception:  # a .view() in the model cannot take that layout
            return
        _channels_last(model)


def pool_before_relu(model: nn.Module) -> None:
    for module in list(model.modules()):
        if type(module) is nn.Sequential and "forward" not in vars(module) and _pools_first(module) != list(module):
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _channels_last(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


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
            if not (changes_the_input or has_hooks(first) or has_hooks(second)):
                layers[index : index + 2] = second, first
    return layers
