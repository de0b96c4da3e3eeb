"""Which modules train in train mode: all but the frozen ones, and those that the constructor put in eval mode."""

from collections.abc import Callable, Iterator

from torch import nn

from trainer.engine.objective import Objective
from trainer.optim.groups import is_frozen
from trainer.torch_internals import BatchNorm


class Modes:
    """Build this before anything has changed a module's mode."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        # A whole model in eval mode was left so by a loader, such as `from_pretrained`, and not by its author's choice.
        self.chosen = (
            list(_chosen_modes(objective.model, "", _is_from_transformers)) if objective.model.training else []
        )
        self.chosen += _chosen_modes(objective.task_tensors, "task.", lambda _: False)
        self.frozen = list(_frozen_modules(objective))
        self._frozen_parameters = [parameter for module in self.frozen for parameter in module.parameters()]
        self._modules = dict(objective.named_modules())
        self._left_by_callbacks: list[str] = []  # in eval mode

    @property
    def kept_in_eval_mode(self) -> list[str]:
        """The names of the modules that the constructor put in eval mode."""
        return [name for name, _, trains in self.chosen if not trains]

    def train(self) -> None:
        self.objective.train()
        self.objective.context.training = True
        self.frozen = [part for module in self.frozen for part in _frozen_modules(module)]
        self._frozen_parameters = [parameter for module in self.frozen for parameter in module.parameters()]
        self._keep_exceptions()
        for name in self._left_by_callbacks:
            self._modules[name].training = False

    def follow_callbacks(self) -> None:
        """A part that a callback left in eval mode stays there. The whole model does not: that is an oversight."""
        if not self.objective.model.training:
            self.train()
            return
        self._keep_exceptions()
        in_eval_mode = [name for name, module in self._modules.items() if not module.training]
        exceptions = [*self.frozen, *(module for _, module, _ in self.chosen)]
        expected = {part for module in exceptions for part in module.modules()}
        self._left_by_callbacks = [name for name in in_eval_mode if self._modules[name] not in expected]

    def state_dict(self) -> dict[str, list[str]]:
        return {"left_by_callbacks": self._left_by_callbacks}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self._left_by_callbacks = [name for name in state["left_by_callbacks"] if name in self._modules]

    def _keep_exceptions(self) -> None:
        for _, module, trains in self.chosen:
            module.train(trains)
        for module in self.frozen:
            module.eval()

    def follow_unfreezing(self) -> None:
        """A module that has been unfrozen since trains in train mode."""
        if self._frozen_parameters and any(parameter.requires_grad for parameter in self._frozen_parameters):
            self.train()


def freeze_helpers(task: nn.Module) -> None:
    """A network that a task holds in eval mode, such as a teacher or a perceptual loss's, is not to be trained."""
    for child in task.children():
        if child.training:
            freeze_helpers(child)
        elif not isinstance(child, BatchNorm):  # whose eval mode only fixes its statistics
            child.requires_grad_(False)


def _chosen_modes(
    parent: nn.Module, prefix: str, is_skipped: Callable[[nn.Module], bool]
) -> Iterator[tuple[str, nn.Module, bool]]:
    """The name, module and mode of each one whose mode is not its parent's, outermost first."""
    for name, child in parent.named_children():
        if is_skipped(child):
            continue
        if child.training != parent.training:
            yield prefix + name, child, child.training
        yield from _chosen_modes(child, f"{prefix}{name}.", is_skipped)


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
