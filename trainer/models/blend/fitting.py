"""What the parts of a blend that are fitted in one go, outside the training loop, have in common."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_MOMENTUM, _SQUARES_DECAY = 0.8, 0.95


class Fit(NamedTuple):
    state: dict[str, Tensor]  # for the module's `load_state_dict`
    held_out: Tensor  # for each training row, the scores of a fit that did not see it


class Fitted(nn.Module):
    """A module whose buffers take the sizes of whatever is loaded into them, since only the fit settles those."""

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.register_load_state_dict_pre_hook(_resize_buffers)


def _resize_buffers(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, buffer in list(module.named_buffers()):
        if prefix + name in state:
            setattr(module, name, buffer.new_empty(state[prefix + name].shape))


def minimise(loss: Callable[[], Tensor], tensors: Sequence[Tensor], steps: int, rate: float) -> None:
    """Change a few small tensors in place by Adam, at a rate that falls to zero over the second half.

    torch's optimizers would import its compiler, which takes as long as a whole fit.
    """
    moments = [(torch.zeros_like(tensor), torch.zeros_like(tensor)) for tensor in tensors]
    for tensor in tensors:
        tensor.requires_grad_()
    for step in range(1, steps + 1):
        with torch.enable_grad():
            gradients = torch.autograd.grad(loss(), tensors)
        size = rate * min(1, 2 * (steps + 1 - step) / steps) / (1 - _MOMENTUM**step)
        for tensor, gradient, (mean, square) in zip(tensors, gradients, moments, strict=True):
            mean.lerp_(gradient, 1 - _MOMENTUM)
            square.lerp_(gradient.square(), 1 - _SQUARES_DECAY)
            tensor.detach().sub_(size * mean / ((square / (1 - _SQUARES_DECAY**step)).sqrt() + 1e-8))
    for tensor in tensors:
        tensor.requires_grad_(False)
