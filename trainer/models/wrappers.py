"""Wrappers that let `model=sequential` use a residual block, a function or a layer with several inputs."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class Residual(nn.Sequential):
    """Adds its input to the output of its layers."""

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


class Function(nn.Module):
    """Calls a function on its input. One with a `training` argument, such as dropout, is told the mode."""

    def __init__(self, function: Callable[..., Any], values: list[Any], arguments: dict[str, Any]) -> None:
        super().__init__()
        self.function = function
        self.values = values  # the positional arguments after the input
        self.arguments = arguments
        self.takes_mode = "training" in arguments_of(function) and "training" not in arguments

    def forward(self, inputs: Tensor) -> Tensor:
        mode = {"training": self.training} if self.takes_mode else {}
        return self.function(inputs, *self.values, **self.arguments, **mode)

    def extra_repr(self) -> str:
        return self.function.__name__


class OneInOneOut(nn.Module):
    """Gives a layer the same tensor for each of its inputs, as in self-attention, and keeps its first output."""

    def __init__(self, layer: nn.Module, input_count: int) -> None:
        super().__init__()
        self.layer, self.input_count = layer, input_count

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.layer(*[inputs] * self.input_count)
        return output[0] if isinstance(output, tuple) else output


def arguments_of(kind: Any) -> dict[str, inspect.Parameter]:
    """The arguments that a class or function takes by name. A builtin shows none.

    A recurrent layer's own signature is `*args, **kwargs`, so those of its base class are given.
    """
    is_recurrent = kind in (nn.RNN, nn.GRU, nn.LSTM)
    try:
        found = inspect.signature(nn.RNNBase if is_recurrent else kind).parameters
    except ValueError:
        return {}
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    named = {name: parameter for name, parameter in found.items() if parameter.kind in by_name}
    if is_recurrent:
        mode = named.pop("mode")
        if kind is nn.RNN:
            named["nonlinearity"] = mode
    return named
