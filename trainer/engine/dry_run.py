"""Try one batch on a copy of the model, so that what cannot work is refused before the first step."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.batch import Batch, map_tensors
from trainer.engine.norms import running_statistics
from trainer.errors import Refused, TrainerError, user_frames
from trainer.runner.runner import Runner
from trainer.schema import Members
from trainer.tasks.task import Task, describe_value

# What torch raises for tensors that do not fit. Anything else is a fault in the user's code.
_MISFITS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError)


@dataclass
class Layer:
    name: str
    kind: str
    output: str
    parameters: int


def disposable_copy(model: nn.Module, rebuild: Callable[[], nn.Module]) -> nn.Module:
    try:
        return copy.deepcopy(model)
    except Exception:  # it holds something that cannot be copied, such as a lock or a non-leaf tensor
        return rebuild()


def try_batch(model: nn.Module, task: Task, batch: Batch, runner: Runner, training: bool = True) -> list[Layer]:
    """Forward, loss and, in training, backward. Returns the layers in the order they ran."""
    layers: list[Layer] = []
    batch = batch.map(Tensor.clone)
    model.train(training)
    with torch.set_grad_enabled(training), running_statistics(model, batch.size == 1):
        with _traced(model, batch, layers), runner.autocast():
            output = task.forward(model, batch)
        task.check(output.outputs[0] if isinstance(output, Members) else output, batch)
        loss = _try_loss(task, output, batch)
        if not training:
            _try_metrics(task, output, batch)
        elif not loss.requires_grad:
            raise Refused(
                "The loss does not depend on any parameter that trains. Is the output detached, or an argmax?"
            )
        else:
            loss.backward()
    return layers


def _try_loss(task: Task, output: Any, batch: Batch) -> Tensor:
    try:
        returned = task.training_loss(output, batch)
    except _MISFITS as error:
        name = task.criterion.name if task.criterion else f"{type(task).__name__}.loss"
        shapes = f"the output {describe_value(output)} and the target {describe_value(batch.target)}"
        raise Refused(f"task.loss: {name} does not fit {shapes}: {error}\n{user_frames(error)}".strip()) from None
    if not (isinstance(returned, tuple) and len(returned) == 2 and getattr(returned[0], "ndim", None) == 0):
        found = describe_value(returned)
        raise Refused(f"{type(task).__name__}.loss must return the summed loss and its count, but returned {found}.")
    return returned[0]


def _try_metrics(task: Task, output: Any, batch: Batch) -> None:
    for name, metric in task.metrics.items():
        given: tuple[Any, ...] = (output, batch.target)
        try:
            given = task.given_to(metric, output, task.compared(output, batch))
            rows = map_tensors(Tensor.cpu, metric.measure(*given))
            with warnings.catch_warnings(action="ignore"):  # a few samples leave some metrics undefined
                metric.compute(rows)
        except ValueError:
            continue  # which scikit-learn's say with this
        except _MISFITS as error:
            shapes = " and the target ".join(map(describe_value, given))
            refusal = f"task.metrics: {name} does not fit the output {shapes}: {error}"
            raise Refused(f"{refusal}\n{user_frames(error)}".strip()) from None


@contextmanager
def _traced(model: nn.Module, batch: Batch, layers: list[Layer]) -> Iterator[None]:
    """Note each layer's output and, if the model fails, blame the innermost layer that was running."""
    names = {module: name for name, module in model.named_modules() if not isinstance(module, torch.jit.ScriptModule)}
    running: list[tuple[nn.Module, Any]] = []

    def enter(module: nn.Module, inputs: Any) -> None:
        running.append((module, inputs))

    def leave(module: nn.Module, _: Any, output: Any) -> None:
        running.pop()
        own = sum(parameter.numel() for parameter in module.parameters(recurse=False))
        if own or not next(module.children(), None):
            layers.append(Layer(names[module], type(module).__name__, describe_value(output), own))

    hooks = [
        hook for each in names for hook in (each.register_forward_pre_hook(enter), each.register_forward_hook(leave))
    ]
    try:
        yield
    except TrainerError:
        raise
    except _MISFITS as error:
        module, inputs = running[-1] if running else (model, None)
        if user_frames(error) and not isinstance(error, RuntimeError) and not _is_torch_layer(module):
            raise
        message = f"The model does not fit the data, whose input is {describe_value(batch.input)}."
        if names.get(module):
            layer = f"{type(module).__name__}({module.extra_repr()})"
            message += f"\nLayer {names[module]}, {layer}, was given {describe_value(inputs)}."
        raise Refused(f"{message}\n{type(error).__name__}: {error}\n{user_frames(error)}".strip()) from None
    finally:
        for hook in hooks:
            hook.remove()


def _is_torch_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")
