"""Which modules train in train mode: all but the frozen ones, and those that the constructor put in eval mode."""

from collections.abc import Iterator

from torch import nn

from trainer.engine.objective import Objective
from trainer.optim.groups import is_frozen


class Modes:
    """Build this before anything has changed a module's mode."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        # A whole model in eval mode was left so by a loader, such as `from_pretrained`, and not by its author's choice.
        self.chosen = list(_chosen_modes(objective.model, "")) if objective.model.training else []
        self.chosen += _chosen_modes(objective.task_tensors, "task.")
        self.frozen = list(_frozen_modules(objective))
        self._frozen_parameters = [parameter for module in self.frozen for parameter in module.parameters()]

    @property
    def kept_in_eval_mode(self) -> list[str]:
        """The names of the modules that the constructor put in eval mode."""
        return [name for name, _, trains in self.chosen if not trains]

    def train(self) -> None:
        self.objective.train()
        self.objective.context.training = True
        self.frozen = [part for module in self.frozen for part in _frozen_modules(module)]
        self._frozen_parameters = [parameter for module in self.frozen for parameter in module.parameters()]
        self.keep_exceptions()

    def keep_exceptions(self) -> None:
        for _, module, trains in self.chosen:
            module.train(trains)
        for module in self.frozen:
            module.eval()

    def follow_unfreezing(self) -> None:
        """A module that has been unfrozen since trains in train mode."""
        if self._frozen_parameters and any(parameter.requires_grad for parameter in self._frozen_parameters):
            self.train()


def _chosen_modes(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, bool]]:
    """The name, module and mode of each one whose mode is not its parent's, outermost first."""
    for name, child in parent.named_children():
        if _is_from_transformers(child):
            continue
        if child.training != parent.training:
            yield prefix + name, child, child.training
        yield from _chosen_modes(child, f"{prefix}{name}.")


def _is_from_transformers(module: nn.Module) -> bool:
    """`from_pretrained` returns every model in eval mode."""
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def _frozen_modules(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that are wholly frozen."""
    if is_frozen(module):
        yield module
    else:
        for child in module.children():
            yield from _frozen_modules(child)
