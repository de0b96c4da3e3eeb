"""`runner.deterministic`: on CUDA, kernels that give the same bits every time, as an exact resume needs."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic

from trainer.errors import Refused

_NO_SUCH_KERNEL = re.compile(r"(.+?) does not have a deterministic implementation")
_HAS_ONE_IF_STRICT = "defaults to a non-deterministic algorithm"


@contextmanager
def keeping_kernel_choices() -> Iterator[None]:
    """Afterwards, put back the settings that `settling_determinism` changes."""
    mode = torch.get_deterministic_debug_mode()
    benchmarks = torch.backends.cudnn.benchmark
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    try:
        yield
    finally:
        if torch.get_deterministic_debug_mode() != mode:  # in newer torch, setting it imports the compiler
            torch.set_deterministic_debug_mode(mode)
        torch.backends.cudnn.benchmark = benchmarks
        torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


@contextmanager
def settling_determinism(is_required: bool, notice: Callable[[str], None]) -> Iterator[None]:
    """Wraps the dry run. If all of its operations have deterministic kernels, torch is made to insist on them.

    Merely preferring them is not enough, since attention then keeps its faster backward pass.
    """
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False  # it picks kernels by a timing
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]  # a costly debugging aid
    torch.set_deterministic_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _NO_SUCH_KERNEL.pattern)
        yield
    lacking = set()
    for warning in caught:
        if match := _NO_SUCH_KERNEL.match(str(warning.message)):
            lacking.add(match[1])
        elif _HAS_ONE_IF_STRICT not in str(warning.message):
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    if not lacking:
        torch.set_deterministic_debug_mode("error")
        return
    reason = f"torch has no deterministic kernel for {', '.join(sorted(lacking))}"
    if is_required:
        raise Refused(f"runner.deterministic is true, but {reason}.")
    # An exact repeat is out of reach, so the other operations may as well take their fastest kernels.
    torch.set_deterministic_debug_mode("default")
    notice(f"{reason}, so a repeated or resumed run will differ by rounding.")
