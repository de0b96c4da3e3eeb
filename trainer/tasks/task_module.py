"""What makes a task an `nn.Module` that is easy to subclass, and lets it ask about the run."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainer.errors import Refused
from trainer.torch_internals import plain_view

RESERVED_NAMES = ("loss", "count", "grad_norm")  # of the numbers that every run logs


@dataclass(slots=True)
class Context:
    """What a task may ask about the run. A task reads these as its own attributes, unless it has set one itself."""

    phase: str | None = None  # the name under `optim.phases`
    step: int = 0  # steps taken so far
    total_steps: int | None = None  # None for a stream of unknown length
    training: bool = False
    findings: dict[str, Any] = field(default_factory=dict)  # what `check` settled on the trial batch, for the run
    logged: list[tuple[str, Tensor | float]] = field(default_factory=list)

    def log(self, name: str, value: Tensor | float) -> None:
        """Log a number, as its mean over the samples since the last row."""
        refuse_taken_name("self.log", name, RESERVED_NAMES)
        self.logged.append((name, as_logged(value)))

    def take_logged(self) -> list[tuple[str, Tensor | float]]:
        """What has been logged since this was last called."""
        logged, self.logged = self.logged, []
        return logged


class TaskModule(nn.Module):
    run_context: Context

    # These come from `run_context`, and so does `training`.
    phase: str | None
    step: int
    total_steps: int | None
    findings: dict[str, Any]
    log: Callable[[str, Tensor | float], None]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Set the module up here, so that calling `super().__init__()` is optional."""
        if cls.__hash__ is None:  # a dataclass; torch keeps modules in sets
            cls.__hash__ = object.__hash__
        task = super().__new__(cls)
        nn.Module.__init__(task)
        del task.training
        return task

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not name.startswith("_") and hasattr(vars(self).get("run_context"), name):
                return getattr(self.run_context, name)
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        is_tensors = isinstance(value, nn.Module | nn.Parameter)
        if is_tensors and vars(self).get("_is_built") and not hasattr(plain_view(self), name):
            vars(self)[name] = value  # too late for the optimizer and the checkpoint
            return
        super().__setattr__(name, value)
        if isinstance(value, nn.Module) and hasattr(type(self), name):  # as in `self.loss = nn.MSELoss()`
            vars(self)[name] = value  # or else our method would hide it

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the task's modules. Its own `training` follows the run."""
        plain_view(self).train(mode)
        return self

    def has_own_state(self) -> bool:
        """Whether `state_dict` gives more than the tensors, which are saved anyway."""
        methods = ("state_dict", "get_extra_state")
        return any(getattr(type(self), method) is not getattr(nn.Module, method) for method in methods)

    def own_nothing_of(self, model: nn.Module) -> None:
        """Called last, once the task is built. What it holds of the model stays the model's, to be saved once."""
        parts = set(model.modules())
        for name, child in list(self.named_children()):
            if child in parts:
                delattr(self, name)
                vars(self)[name] = child
        self._is_built = True

    def late_tensors(self, model: nn.Module) -> list[str]:
        """The attributes that were given modules or parameters of their own after the task was built."""
        known = {*model.modules(), *model.parameters(), *self.modules(), *self.parameters()}
        held = {name: value for name, value in vars(self).items() if isinstance(value, nn.Module | nn.Parameter)}
        return [name for name, value in held.items() if value not in known]


def as_logged(value: Tensor | float) -> Tensor | float:
    """One number, cut off from the graph."""
    return value.detach().mean(dtype=torch.float32) if isinstance(value, Tensor) else value


def refuse_taken_name(method: str, name: str, taken: Container[str]) -> None:
    """Two numbers that are logged under one name would be averaged."""
    if name in taken:
        raise Refused(f"{method}({name!r}, ...): the run logs its own {name}. Choose another name.")
