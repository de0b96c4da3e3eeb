"""Batch norm where a batch's own statistics will not do."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainer.runner.group import Group
from trainer.torch_internals import BatchNorm


@contextmanager
def tolerating_one_sample(model: nn.Module, but_for: Sequence[nn.Module] = ()) -> Iterator[None]:
    """Run a batch norm on its running statistics wherever it has one value for each channel, which torch refuses."""

    def choose_mode(norm: nn.Module, inputs: tuple[Any, ...]) -> None:
        norm.training = inputs[0].numel() > inputs[0].shape[1]

    norms = [module for module in model.modules() if isinstance(module, BatchNorm) and module.training]
    norms = [norm for norm in norms if norm not in but_for]
    hooks = [norm.register_forward_pre_hook(choose_mode) for norm in norms]
    try:
        yield
    finally:
        for norm, hook in zip(norms, hooks, strict=True):
            hook.remove()
            norm.training = True


@contextmanager
def synchronised(norms: Sequence[nn.Module], group: Group) -> Iterator[None]:
    """These norms take their statistics over all replicas, every one of which must call them in the same order.

    torch's SyncBatchNorm would replace each module, and lose a subclass's `forward`. It also makes the host wait.
    """
    mode = _SharedStatistics(group)

    def enter(*_: Any) -> None:
        mode.__enter__()

    def leave(*_: Any) -> None:
        mode.__exit__(None, None, None)

    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(enter))
            hooks.enter_context(norm.register_forward_hook(leave, prepend=True, always_call=True))
        yield


class _SharedStatistics(TorchFunctionMode):
    """Stands in for `functional.batch_norm`, wherever in its `forward` a norm calls that."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.batch_norm and kwargs["training"]:
            return _batch_norm(self.group, *args, **{name: kwargs[name] for name in _NORM_OPTIONS})
        return function(*args, **kwargs or {})


_NORM_OPTIONS = ("weight", "bias", "momentum", "eps")


def _batch_norm(
    group: Group,
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    wide = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    mean, variance, count = _statistics(group, wide)
    if running_mean is not None and running_var is not None:
        unbiased = variance * count / (count - 1).clamp(min=1)
        running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.lerp_(unbiased.detach().to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    by_channel = (-1, *[1] * (inputs.ndim - 2))
    outputs = torch.addcmul(shift.to(wide.dtype).view(by_channel), wide, scale.to(wide.dtype).view(by_channel))
    return outputs.to(inputs.dtype)


def _statistics(group: Group, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean, variance and count over all replicas. In fp64, where the sum of squares loses nothing."""
    axes = [0, *range(2, inputs.ndim)]
    own_count = inputs.numel() // inputs.shape[1]
    variance, mean = torch.var_mean(inputs, axes, correction=0) if own_count else (inputs.sum(axes),) * 2
    variance, mean = variance.double(), mean.double()
    own_sums = own_count * torch.cat([mean, variance + mean.square(), torch.ones_like(mean)])
    total, squares, count = _SumOverReplicas.apply(own_sums, group).chunk(3)
    mean = total / count.clamp(min=1)
    return mean, (squares / count.clamp(min=1) - mean.square()).clamp(min=0), count


class _SumOverReplicas(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, group: Group) -> Tensor:
        context.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        group.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverReplicas.apply(gradient, context.group), None
