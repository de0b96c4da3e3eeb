"""Settings of the whole process: tuned for a run, and put back for a program that called us."""

import ctypes
import platform
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from trainer.runner.determinism import keeping_kernel_choices


@contextmanager
def tuned_for_speed(threads: int) -> Iterator[None]:
    earlier_threads = torch.get_num_threads()
    flushed_denormals = torch.tensor(1e-39).mul(1).item() == 0
    # Before any thread starts, since each inherits the setting. Denormal numbers slow a CPU tenfold.
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    _keep_freed_memory()
    try:
        with keeping_generators(), keeping_kernel_choices(), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_flush_denormal(flushed_denormals)
        torch.set_num_threads(earlier_threads)


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Put the global generators of Python, NumPy and torch back as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def return_freed_memory(state_bytes: int) -> None:
    """For a sharded run, whose gathers leave holes in the heap that add up to about the size of its whole state.

    Mapping each tensor on its own avoids them, at the price of page faults, which a small state is not worth.
    """
    if state_bytes > 1 << 30:
        _set_malloc_thresholds(mapped_from=2 << 20, trimmed_from=32 << 20)


def _keep_freed_memory() -> None:
    """By default glibc hands each step's large blocks back to the kernel, and faults them in again on the next."""
    _set_malloc_thresholds(mapped_from=32 << 20, trimmed_from=256 << 20)


def _set_malloc_thresholds(mapped_from: int, trimmed_from: int) -> None:
    """The size from which a block is mapped on its own, and that of free memory from which the heap shrinks."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, mapped_from)
        libc.mallopt(trim_threshold, trimmed_from)
