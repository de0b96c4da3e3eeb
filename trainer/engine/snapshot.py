"""What a forward pass may change in the model and the task, kept so that a pass can be taken back."""

import copy
from typing import Any

import torch

from trainer.engine.objective import Objective
from trainer.seeding import GENERATORS, get_state, set_state


class OwnGenerators:
    """The random generators that modules or the task hold as attributes. Reseeding the global ones misses them."""

    def __init__(self, objective: Objective) -> None:
        self.owners = {"task": objective.task, **dict(objective.named_modules())}

    def state_dict(self) -> dict[str, Any]:
        return {name: get_state(generator) for name, generator in self._generators().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, generator in self._generators().items():
            if name in state:
                set_state(generator, state[name])

    def _generators(self) -> dict[str, Any]:
        return {
            f"{prefix}.{name}": value
            for prefix, owner in self.owners.items()
            for name, value in vars(owner).items()
            if type(value) in GENERATORS
        }


class Snapshot:
    """Buffers, plain attributes, generators, and the state of a task that has a `state_dict` of its own."""

    def __init__(self, objective: Objective) -> None:
        self.task = objective.task
        self.attributes = [(module, dict(vars(module))) for module in (self.task, *objective.modules())]
        self.buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in objective.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        self.generators = OwnGenerators(objective)
        self.generator_states = self.generators.state_dict()
        self.task_state = copy.deepcopy(self.task.state_dict()) if self.task.has_own_state() else None

    def restore(self) -> None:
        for module, attributes in self.attributes:
            vars(module).update(attributes)
        for module, name, buffer, values in self.buffers:
            if not _is_expanded(buffer):  # which nothing can write to
                buffer.detach().copy_(values)
            setattr(module, name, buffer)
        self.generators.load_state_dict(self.generator_states)
        if self.task_state:
            self.task.load_state_dict(copy.deepcopy(self.task_state))
        self.task.run_context.logged.clear()


def _is_expanded(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
