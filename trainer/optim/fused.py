"""torch's own optimizers, less the Python around them that costs a small model more than the update does."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor


@functools.cache
def lean(kind: Any) -> type:
    """A subclass without the decorators that keep `torch.compile` out. Those import it, which takes over a second."""
    names = ("add_param_group", "state_dict", "load_state_dict")
    methods = {name: inspect.unwrap(getattr(kind, name)) for name in names}
    step: Any = torch.no_grad()(inspect.unwrap(kind.step))
    step.hooked = True  # tells Optimizer.__init__ not to wrap it again
    return type(kind.__name__, (kind,), {**methods, "step": step})


class DirectAdam:
    """Calls the fused kernel as Adam would, with the lists of tensors that Adam would gather anew for each step."""

    def __init__(self, adam: torch.optim.Optimizer) -> None:
        groups, state = adam.param_groups, adam.state
        self.parameters: list[Tensor] = [each for group in groups for each in group["params"]]
        steps = torch.stack([state[each]["step"] for each in self.parameters])
        for parameter, step in zip(self.parameters, steps, strict=True):
            state[parameter]["step"] = step
        self.steps = steps.numpy()  # all of them, to count up at once

        def gathered(group: dict[str, Any], name: str) -> list[Tensor]:
            return [state[each][name] for each in group["params"] if name in state[each]]

        names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
        self.groups = [(group, [gathered(group, name) for name in names]) for group in groups]

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> "DirectAdam | None":
        """For a fused Adam on the CPU, once each of its parameters has a state."""
        is_adam = type(optimizer) in (lean(torch.optim.Adam), lean(torch.optim.AdamW))
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        is_alike = all(each.is_cpu and each.dtype == parameters[0].dtype for each in parameters)
        is_ready = is_adam and is_alike and optimizer.defaults["fused"] and all(map(optimizer.state.get, parameters))
        return cls(optimizer) if is_ready else None

    def step(self) -> bool:
        """False, with nothing done, if some parameter has no gradient."""
        if any(each.grad is None for each in self.parameters):
            return False
        self.steps += 1
        with torch.no_grad():
            for group, states in self.groups:
                kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
                options = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
                parameters, (beta1, beta2) = group["params"], group["betas"]
                kernel(parameters, [each.grad for each in parameters], *states, beta1=beta1, beta2=beta2, **options)
        return True
