"""Which modules are in train mode during training: all but the frozen ones, and those that the user put in eval."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import nn

from trainer.engine.objective import Objective
from trainer.optim.groups import is_frozen
from trainer.torch_internals import BatchNorm


@dataclass
class _Exceptions:
    """What is done after `train()`, in this order. Modules go by their names in the objective."""

    chosen: dict[str, bool]  # whether each trains, with all that it holds; outermost first
    frozen: list[str]  # in eval mode, with all that they hold
    left_by_callbacks: list[str] = field(default_factory=list)  # in eval mode


class Modes:
    """Build this before anything has changed a module's mode."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self._modules = dict(objective.named_modules(remove_duplicate=False))
        chosen: dict[str, bool] = {}
        # A whole model in eval mode was left so by a loader, such as `from_pretrained`, and not by its author's choice.
        if objective.model.training:
            chosen.update(_chosen_modes(objective.model, "model", skips_transformers=True))
        chosen.update(_chosen_modes(objective.task_tensors, "task_tensors", skips_transformers=False))
        frozen = [name for part, module in objective.named_children() for name in _frozen_modules(module, part)]
        self._exceptions = _Exceptions(chosen, frozen)
        self._frozen_parameters: list[nn.Parameter] = []
        self._modes_set: list[bool] = []  # of each module, as this class last left them

    @property
    def kept_in_eval_mode(self) -> list[str]:
        """The modules that the constructor put in eval mode, by the names that the user knows."""
        names = [name for name, trains in self._exceptions.chosen.items() if not trains]
        return [name.removeprefix("model.").replace("task_tensors.", "task.", 1) for name in names]

    def train(self) -> None:
        """Put each module in the mode that it trains in."""
        exceptions, modules = self._exceptions, self._modules
        exceptions.frozen = [part for name in exceptions.frozen for part in _frozen_modules(modules[name], name)]
        self._frozen_parameters = [parameter for name in exceptions.frozen for parameter in modules[name].parameters()]
        self.objective.train()
        for name, trains in exceptions.chosen.items():
            modules[name].train(trains)
        for name in exceptions.frozen:
            modules[name].eval()
        for name in exceptions.left_by_callbacks:
            modules[name].training = False
        self._modes_set = self._modes()

    def follow_unfreezing(self) -> None:
        """A module that has been unfrozen since trains in train mode."""
        if self._frozen_parameters and any(parameter.requires_grad for parameter in self._frozen_parameters):
            self.train()

    def follow_callbacks(self) -> None:
        """Keep the changes of mode that a callback meant, and undo those that it made in passing.

        It may sample in eval mode and forget to switch back, or switch back with a `model.train()` that reaches the
        exceptions too. It means it when it puts a part in eval mode, or unfreezes a part and puts that in train mode.
        """
        if self._modes() == self._modes_set:
            return
        if self.objective.model.training:
            self._adopt_changes()
        self.train()

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._exceptions)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = replace(self._exceptions, **state)
        self._exceptions = _Exceptions(  # the user's code may have lost a module since
            {name: trains for name, trains in saved.chosen.items() if name in self._modules},
            [name for name in saved.frozen if name in self._modules],
            [name for name in saved.left_by_callbacks if name in self._modules],
        )

    def _modes(self) -> list[bool]:
        return [module.training for module in self._modules.values()]

    def _adopt_changes(self) -> None:
        exceptions = self._exceptions
        unfrozen = {parameter for parameter in self._frozen_parameters if parameter.requires_grad}
        left_before, exceptions.left_by_callbacks = set(exceptions.left_by_callbacks), []
        for (name, module), was_training in zip(self._modules.items(), self._modes_set, strict=True):
            if not module.training and (was_training or name in left_before):
                exceptions.left_by_callbacks.append(name)
            elif module.training and not was_training and unfrozen and not unfrozen.isdisjoint(module.parameters()):
                exceptions.chosen.pop(name, None)  # so that it comes last, after any module that holds it
                exceptions.chosen[name] = True


@contextmanager
def in_eval_mode(root: nn.Module) -> Iterator[None]:
    """Afterwards each module has the mode that it had, which `train()` would not give back."""
    modes = {module: module.training for module in root.modules()}
    root.eval()
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def freeze_helpers(task: nn.Module) -> None:
    """A network that a task holds in eval mode, such as a teacher or a perceptual loss's, is not to be trained."""
    for child in task.children():
        if child.training:
            freeze_helpers(child)
        elif not isinstance(child, BatchNorm):  # whose eval mode only fixes its statistics
            child.requires_grad_(False)


def _chosen_modes(parent: nn.Module, parent_name: str, skips_transformers: bool) -> Iterator[tuple[str, bool]]:
    """The name and mode of each module whose mode is not its parent's, outermost first."""
    for name, child in parent.named_children():
        if skips_transformers and _is_from_transformers(child):
            continue
        if child.training != parent.training:
            yield f"{parent_name}.{name}", child.training
        yield from _chosen_modes(child, f"{parent_name}.{name}", skips_transformers)


def _is_from_transformers(module: nn.Module) -> bool:
    """`from_pretrained` returns every model in eval mode."""
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def _frozen_modules(module: nn.Module, name: str) -> Iterator[str]:
    """The names of the outermost modules that are wholly frozen."""
    if is_frozen(module):
        yield name
    else:
        for child_name, child in module.named_children():
            yield from _frozen_modules(child, f"{name}.{child_name}")
