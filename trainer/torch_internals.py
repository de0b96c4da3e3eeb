"""Every name that torch keeps private and this package uses. After an upgrade of torch, read this file first.

A shortcut here is None, or says no, if the installed torch lacks what it needs. Its caller then takes the public route.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable, forward_ad
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree
from torch.utils.data._utils import worker as torch_worker

BatchNorm = _BatchNorm  # the base of every batch norm, lazy and synchronised ones too

# Nested outputs of any registered type, such as those of transformers.
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only

# One call for a list of tensors.
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_

fused_adam_: Callable[..., None] | None = getattr(torch, "_fused_adam_", None)
fused_adamw_: Callable[..., None] | None = getattr(torch, "_fused_adamw_", None)

CPU_ATTENTION_BACKWARD = "_scaled_dot_product_flash_attention_for_cpu_backward"

_torch_optimizer = importlib.import_module("torch.optim.optimizer")  # which torch.optim hides
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_TENSORS = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_GLOBAL_STEP_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook, of its own or a global one, may run when this module is called."""
    return any(getattr(module, name, True) or getattr(torch_module, f"_global{name}", True) for name in _MODULE_HOOKS)


def has_gradient_hooks(parameter: Tensor) -> bool:
    return any(getattr(parameter, name, None) for name in ("_backward_hooks", "_post_accumulate_grad_hooks"))


def is_trained_view(tensor: Tensor) -> bool:
    """Whether the tensor has a gradient, and is a view of another."""
    return tensor.requires_grad and tensor._base is not None


def is_transforming() -> bool:
    """Whether forward-mode differentiation, or one of `torch.func`'s transforms, is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_forked_after_cuda_began() -> bool:
    return torch.cuda._is_in_bad_fork()


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook, of its own or a global one, may run when this optimizer steps."""
    for own, shared in zip(_STEP_HOOKS, _GLOBAL_STEP_HOOKS, strict=True):
        if getattr(optimizer, own, True) or getattr(_torch_optimizer, shared, True):
            return True
    return False


def plain_view(module: nn.Module) -> nn.Module:
    """A bare `nn.Module` that shares this one's parameters, buffers and children, but none of its methods."""
    view = nn.Module()
    vars(view).update({name: vars(module)[name] for name in _MODULE_TENSORS})
    return view


def cpu_capabilities() -> Mapping[str, Any]:
    """The processor's name and instruction sets; nothing, from a torch that does not tell."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


def linear_by_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def has_onednn_linear() -> bool:
    inputs, weight, bias = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(3, 4).t(), torch.ones(4)
    try:
        return torch.equal(linear_by_onednn(inputs, weight, bias), nn.functional.linear(inputs, weight, bias))
    except Exception:
        return False


def _run_engine(loss: Tensor, scale: float) -> None:
    start = torch.scalar_tensor(scale, dtype=loss.dtype)
    engine: Any = Variable._execution_engine
    engine.run_backward((loss,), (start,), False, False, (), True, accumulate_grad=True)


def direct_backward() -> Callable[[Tensor, float], None] | None:
    """`(loss * scale).backward()` for a CPU scalar, without the checks that are a twentieth of a small step."""
    try:
        with torch.enable_grad():
            leaf = torch.ones((), requires_grad=True)
            _run_engine(leaf * 3, 0.5)
    except Exception:
        return None
    return _run_engine if leaf.grad is not None and leaf.grad.item() == 1.5 else None


@contextmanager
def without_process_group() -> Iterator[None]:
    """Make `torch.distributed.is_initialized()` say no."""
    world = torch.distributed.group.WORLD
    torch.distributed.group.WORLD = None
    try:
        yield
    finally:
        torch.distributed.group.WORLD = world


@contextmanager
def as_worker(number: int, workers: int, seed: int, dataset: Any) -> Iterator[None]:
    """Decide what `get_worker_info()` tells a dataset: None if there are no workers."""
    info = torch_worker.WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=dataset) if workers else None
    before, torch_worker._worker_info = torch_worker._worker_info, info
    try:
        yield
    finally:
        torch_worker._worker_info = before
