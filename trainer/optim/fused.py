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
    plain_step = inspect.unwrap(kind.step)

    @torch.no_grad()
    @functools.wraps(plain_step)
    def bare_step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if optimizer.defaults.get("fused") and optimizer.param_groups[0]["params"][0].is_cpu:  # a GPU's kernel checks
            match_layouts(optimizer)
        return plain_step(optimizer, *args, **kwargs)

    hooked_step = kind.profile_hook_step(bare_step)

    @functools.wraps(bare_step)
    def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        return (hooked_step if has_step_hooks(optimizer) else bare_step)(optimizer, *args, **kwargs)

    step.hooked = True  # type: ignore[attr-defined]  # tells Optimizer.__init__ not to wrap it again
    return type(kind.__name__, (kind,), {**methods, "step": step})


def match_layouts(optimizer: torch.optim.Optimizer) -> None:
    """Lay each gradient and state out in memory as its parameter is.

    Fused kernels walk memory in order, and would pair the wrong values. A checkpoint's state is contiguous where the
    parameter may be channels-last, and a user's code may put a transposed tensor in place of any of them.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and not _is_laid_out_as(parameter, parameter.grad):
                parameter.grad = _laid_out_as(parameter, parameter.grad)
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                is_per_weight = isinstance(value, Tensor) and value.shape == parameter.shape and not value.is_sparse
                if is_per_weight and not _is_laid_out_as(parameter, value):
                    state[name] = _laid_out_as(parameter, value)


def make_dense(parameter: Tensor) -> None:
    """Copy a parameter that is a slice of something larger. A fused kernel would update the gaps in it instead."""
    if parameter.layout == torch.strided and not parameter.is_contiguous():
        parameter.data = parameter.data.clone()  # which keeps the layout only of one that has no gaps


def _is_laid_out_as(parameter: Tensor, tensor: Tensor) -> bool:
    if tensor.is_sparse:
        return False
    return (tensor.is_contiguous() and parameter.is_contiguous()) or tensor.stride() == parameter.stride()


def _laid_out_as(parameter: Tensor, tensor: Tensor) -> Tensor:
    make_dense(parameter)
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor.to_dense())


class DirectAdam:
    """Repeats the step that a fused Adam has just taken, without gathering its lists of tensors anew."""

    def __init__(self, adam: torch.optim.Optimizer, trained: list[Tensor], is_private: bool) -> None:
        self.adam = adam
        self.is_private = is_private
        self.parameters = [parameter for group in adam.param_groups for parameter in group["params"]]
        steps = torch.stack([adam.state[parameter]["step"] for parameter in trained])
        for parameter, step in zip(trained, steps, strict=True):
            adam.state[parameter]["step"] = step
        self.steps = steps.numpy()  # all of them, to count up at once
        self.groups = []
        for group in adam.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                states = [adam.state[parameter] for parameter in parameters]
                lists = [[state[name] for state in states if name in state] for name in _ADAM_STATES]
                self.groups.append((group, parameters, lists))
        self.assumptions = self._assumptions()

    @classmethod
    def after_step_of(cls, optimizer: torch.optim.Optimizer, is_private: bool) -> "DirectAdam | None":
        """None unless it is a fused Adam on the CPU. `is_private` says that no user's code can reach it."""
        is_adam = type(optimizer) in (undecorated(torch.optim.Adam), undecorated(torch.optim.AdamW))
        if not (is_adam and fused_adam_ and fused_adamw_ and optimizer.defaults["fused"]):
            return None
        if _is_intercepted(optimizer, is_private):
            return None
        trained = [parameter for parameter in optimizer.state if parameter.grad is not None]
        is_plain = all(type(parameter) is torch.nn.Parameter and parameter.is_cpu for parameter in trained)
        has_one_dtype = len({parameter.dtype for parameter in trained}) == 1
        return cls(optimizer, trained, is_private) if is_plain and has_one_dtype else None

    def step(self) -> bool:
        """False, with nothing done, if the optimizer now has hooks, or its tensors are not as they were."""
        if _is_intercepted(self.adam, self.is_private) or self._assumptions() != self.assumptions:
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

    def _assumptions(self) -> list[Any]:
        """Which parameters have gradients, and in what layout. A callback may also replace any group or state."""
        gradients = [parameter.grad for parameter in self.parameters]
        found: list[Any] = [None if gradient is None else gradient.stride() for gradient in gradients]
        if not self.is_private:
            state = self.adam.state
            for group in self.adam.param_groups:
                found.append(id(group))
                found += [(weight.stride(), *map(id, state.get(weight, {}).values())) for weight in group["params"]]
        return found


def _is_intercepted(optimizer: torch.optim.Optimizer, is_private: bool) -> bool:
    """Whether a user's code is to run when it steps: a hook, or a wrapper that a callback has put around `step`."""
    return has_step_hooks(optimizer) or (not is_private and "step" in vars(optimizer))
