"""torch's own optimizers, less the Python around them that costs a small model more than the update does."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from trainer.torch_internals import fused_adam_, fused_adamw_, has_step_hooks

_ADAM_STATES = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
_ADAM_OPTIONS = ("lr", "weight_decay", "eps", "amsgrad", "maximize")


@functools.cache
def undecorated(kind: Any) -> type:
    """A subclass without the decorators that keep `torch.compile` out. Those import it, which takes over a second."""
    names = ("add_param_group", "state_dict", "load_state_dict")
    methods = {name: inspect.unwrap(getattr(kind, name)) for name in names}
    bare_step = torch.no_grad()(inspect.unwrap(kind.step))
    hooked_step = kind.profile_hook_step(bare_step)

    @functools.wraps(bare_step)
    def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        return (hooked_step if has_step_hooks(optimizer) else bare_step)(optimizer, *args, **kwargs)

    step.hooked = True  # type: ignore[attr-defined]  # tells Optimizer.__init__ not to wrap it again
    return type(kind.__name__, (kind,), {**methods, "step": step})


class DirectAdam:
    """Calls the fused kernel as Adam would, with the lists of tensors that Adam would gather anew for each step."""

    def __init__(self, adam: torch.optim.Optimizer) -> None:
        self.adam = adam
        self.groups = []
        self.trained: list[Tensor] = []
        self.untrained: list[Tensor] = []  # these have had no gradient yet
        for group in adam.param_groups:
            self.trained += [parameter for parameter in group["params"] if adam.state.get(parameter)]
            self.untrained += [parameter for parameter in group["params"] if not adam.state.get(parameter)]
        steps = torch.stack([adam.state[parameter]["step"] for parameter in self.trained])
        for parameter, step in zip(self.trained, steps, strict=True):
            adam.state[parameter]["step"] = step
        self.steps = steps.numpy()  # all of them, to count up at once
        for group in adam.param_groups:
            if parameters := [parameter for parameter in group["params"] if adam.state.get(parameter)]:
                states = [adam.state[parameter] for parameter in parameters]
                lists = [[state[name] for state in states if name in state] for name in _ADAM_STATES]
                self.groups.append((group, parameters, lists))

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> "DirectAdam | None":
        """For a fused Adam on the CPU that has taken a step."""
        is_adam = type(optimizer) in (undecorated(torch.optim.Adam), undecorated(torch.optim.AdamW))
        if not (is_adam and fused_adam_ and fused_adamw_ and optimizer.defaults["fused"]):
            return None
        trained = [parameter for parameter, state in optimizer.state.items() if state]
        is_plain = all(type(parameter) is torch.nn.Parameter and parameter.is_cpu for parameter in trained)
        return cls(optimizer) if is_plain and len({parameter.dtype for parameter in trained}) == 1 else None

    def step(self) -> bool:
        """False, with nothing done, if the optimizer has hooks, or other parameters have gradients than before."""
        if has_step_hooks(self.adam) or any(parameter.grad is None for parameter in self.trained):
            return False
        if self.untrained and any(parameter.grad is not None for parameter in self.untrained):
            return False
        self.steps += 1
        with torch.no_grad():
            for group, parameters, states in self.groups:
                kernel: Any = fused_adamw_ if group["decoupled_weight_decay"] else fused_adam_
                options = {name: group[name] for name in _ADAM_OPTIONS}
                beta1, beta2 = group["betas"]
                gradients = [parameter.grad for parameter in parameters]
                kernel(parameters, gradients, *states, beta1=beta1, beta2=beta2, **options)
        return True
