"""Faster CPU kernels for a few of torch's operators, registered with its dispatcher for the length of a run.

Gradients of any order, hooks and every kind of module work as they always do. A kernel is called with torch's own
(`plain`), the dispatcher's `keys`, and the operator's arguments. It takes only the shapes and types that it is known
to be faster on, and hands the rest to `plain`.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer import torch_internals
from trainer.engine.shortcuts import convolution_kernels
from trainer.engine.shortcuts.gru import gru
from trainer.runner.precision import in_fp32
from trainer.runner.runner import Runner

LEAST_PRODUCTS = 2**21  # multiplications in one matrix product; below this, the call costs more than it saves
_LEAST_DRAWS = 2**15
_SHORT_SEQUENCE = 192

Kernel = Callable[..., Any]


@contextmanager
def fast_cpu_kernels(runner: Runner, model: nn.Module) -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        if runner.device.type == "cpu" and not runner.choices.compile:
            for operator, kernel in _kernels_for(model, runner.choices.precision).items():
                _register(library, operator, kernel, "CPU")
            _register(library, "gru.input", gru, "AutogradCPU")  # the others sit below autograd
        yield
    finally:
        del library  # which unregisters them


def _kernels_for(model: nn.Module, precision: str) -> dict[str, Kernel]:
    """By operator, those that are faster on this processor."""
    cpu = torch_internals.cpu_capabilities()
    kernels: dict[str, Kernel] = {}
    if cpu.get("avx512_f"):
        kernels |= convolution_kernels.kernels_for(model, precision)
        # On AMD's processors MKL leaves AVX-512 unused, and oneDNN does not.
        is_mkl_slow = "AMD" in cpu.get("cpu_name", "") and torch.backends.mkl.is_available()
        if precision == "fp32" and is_mkl_slow and torch_internals.has_onednn_linear():
            kernels |= {"mm": _mm, "addmm": _addmm}
    if precision == "bf16":
        kernels["bernoulli_.float"] = _bernoulli
        if not cpu.get("amx_bf16"):
            kernels[torch_internals.CPU_ATTENTION_BACKWARD] = _attention_backward
    return kernels


def _register(library: torch.library.Library, operator: str, kernel: Kernel, dispatch_key: str) -> None:
    # If this torch lacks the operator, its own kernels stay.
    with suppress(RuntimeError, AttributeError), warnings.catch_warnings(action="ignore"):
        plain = torch.library.get_kernel(f"aten::{operator}", dispatch_key).call_boxed
        library.impl(operator, partial(kernel, plain), dispatch_key, with_keyset=True)


def _mm(plain: Kernel, keys: Any, left: Tensor, right: Tensor) -> Tensor:
    if _suits_onednn(left, right):
        return torch_internals.linear_by_onednn(left, right.t(), None)
    return plain(keys, left, right)


def _addmm(plain: Kernel, keys: Any, bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    is_linear_layer = not factors and bias.shape == right.shape[1:] and bias.dtype == torch.float32
    if is_linear_layer and _suits_onednn(left, right):
        return torch_internals.linear_by_onednn(left, right.t(), bias.contiguous())
    return plain(keys, bias, left, right, **factors)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if left.ndim != 2 or right.ndim != 2 or len(left) * right.numel() < LEAST_PRODUCTS:
        return False
    is_dense = right.is_contiguous() or right.t().is_contiguous()
    return left.dtype == right.dtype == torch.float32 and left.shape[1] == len(right) and is_dense


def _bernoulli(plain: Kernel, keys: Any, mask: Tensor, p: float = 0.5, *, generator: Any = None) -> Tensor:
    """Dropout's mask. torch draws it one value at a time, which is a third of a transformer's step in bf16."""
    if generator is not None or mask.numel() < _LEAST_DRAWS or not 0 < p < 1:
        return plain(keys, mask, p, generator=generator)
    # Seeded from torch's generator, so that whatever reseeds or restores that one governs these draws too.
    draws = np.random.Generator(np.random.SFC64(int(torch.randint(2**62, ()))))
    # A byte settles nearly every value. Only one that equals the whole part of the threshold needs another draw.
    octets = draws.bit_generator.random_raw(math.ceil(mask.numel() / 8)).view(np.uint8)[: mask.numel()]
    whole, fraction = divmod(256 * p, 1)
    kept = octets < int(whole)
    ties = np.flatnonzero(octets == int(whole))
    kept[ties] = draws.random(len(ties)) < fraction
    return mask.copy_(torch.from_numpy(kept.view(np.uint8)).view(mask.shape))


def _attention_backward(plain: Kernel, keys: Any, gradient: Tensor, *inputs: Any, **options: Any) -> Any:
    """On short sequences, torch's bf16 kernel takes up to five times as long as its fp32 one."""
    if gradient.dtype != torch.bfloat16 or gradient.shape[-2] >= _SHORT_SEQUENCE:
        return plain(keys, gradient, *inputs, **options)
    wide_inputs, wide_options = in_fp32(((gradient, *inputs), options))
    return tuple(result.bfloat16() for result in plain(keys, *wide_inputs, **wide_options))
