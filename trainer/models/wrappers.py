"""What makes a block, a function or a layer with several inputs one step of a sequence."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class Residual(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any], values: list[Any], arguments: dict[str, Any]) -> None:
        super().__init__()
        self.function, self.values, self.arguments = function, values, arguments
        self.takes_mode = "training" in arguments_of(function) and "training" not in arguments

    def forward(self, inputs: Tensor) -> Tensor:
        mode = {"training": self.training} if self.takes_mode else {}
        return self.function(inputs, *self.values, **self.arguments, **mode)

    def extra_repr(self) -> str:
        return self.function.__name__


class OneInOneOut(nn.Module):
    """Gives a layer the same tensor for each of its inputs, as in self-attention, and keeps its first output."""

    def __init__(self, layer: nn.Module, inputs: int) -> None:
        super().__init__()
        self.layer, self.inputs = layer, inputs

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.layer(*[inputs] * self.inputs)
        return output[0] if isinstance(output, tuple) else output


def arguments_of(kind: Any) -> dict[str, inspect.Parameter]:
    """Named arguments; for the recurrent layers, those that they hand to their base class. A builtin shows none."""
    try:
        found = inspect.signature(nn.RNNBase if kind in (nn.RNN, nn.GRU, nn.LSTM) else kind).parameters
    except ValueError:
        return {}
    named = {name: each for name, each in found.items() if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    if kind in (nn.RNN, nn.GRU, nn.LSTM):
        mode = named.pop("mode")
        named |= {"nonlinearity": mode} if kind is nn.RNN else {}
    return named
