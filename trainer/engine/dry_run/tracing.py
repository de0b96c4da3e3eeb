"""Watch a model's layers run: to list them, and to name the one that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.batch import Batch
from trainer.errors import Refused, TrainerError, user_frames
from trainer.tasks.terms import describe_value
from trainer.torch_internals import tree_flatten

# What torch raises for tensors that do not fit. Anything else is a fault in the user's code.
MISFITS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError)


@dataclass
class Layer:
    name: str
    kind: str
    output: str
    parameters: int
    products: int  # multiplications by its weights, roughly
    activations: int  # values in its input and its output


@contextmanager
def traced(model: nn.Module, batch: Batch, layers: list[Layer]) -> Iterator[None]:
    """Add each layer that runs to `layers` and, if the model fails, blame the innermost one that was running."""
    names = {module: name for name, module in model.named_modules() if not isinstance(module, torch.jit.ScriptModule)}
    running: list[tuple[nn.Module, Any]] = []

    def enter(module: nn.Module, inputs: Any) -> None:
        running.append((module, inputs))

    def leave(module: nn.Module, inputs: Any, output: Any) -> None:
        running.pop()
        own = sum(parameter.numel() for parameter in module.parameters(recurse=False))
        if own or not next(module.children(), None):
            layers.append(
                Layer(names[module], type(module).__name__, describe_value(output), own, *_work(module, inputs, output))
            )

    hooks = [module.register_forward_pre_hook(enter) for module in names]
    hooks += [module.register_forward_hook(leave) for module in names]
    try:
        yield
    except TrainerError:
        raise
    except MISFITS as error:
        module, inputs = running[-1] if running else (model, None)
        is_torch_layer = type(module).__module__.startswith("torch.")
        if user_frames(error) and not isinstance(error, RuntimeError) and not is_torch_layer:
            raise
        message = f"The model does not fit the data, whose input is {describe_value(batch.input)}."
        if names.get(module):
            layer = f"{type(module).__name__}({module.extra_repr()})"
            message += f"\nLayer {names[module]}, {layer}, was given {describe_value(inputs)}."
        raise Refused(f"{message}\n{type(error).__name__}: {error}\n{user_frames(error)}".strip()) from None
    finally:
        for hook in hooks:
            hook.remove()


def _work(module: nn.Module, inputs: Any, output: Any) -> tuple[int, int]:
    """A layer's products and activations, taking each of its weight matrices to be applied at every position."""
    given, returned = (
        next((leaf for leaf in tree_flatten(nested)[0] if isinstance(leaf, Tensor)), None)
        for nested in (inputs, output)
    )
    weights = sum(parameter.numel() for parameter in module.parameters(recurse=False) if parameter.ndim > 1)
    if given is None or returned is None or not given.is_floating_point() or given.is_nested or returned.ndim < 2:
        return 0, 0  # an embedding, for one, only looks its weights up
    if hasattr(module, "kernel_size"):
        grid = given if getattr(module, "transposed", False) else returned
        positions = grid.numel() // max(1, grid.shape[1])
    else:
        positions = returned.numel() // max(1, returned.shape[-1])
    return positions * weights, given.numel() + returned.numel()
