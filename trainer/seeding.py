"""Randomness as a function of where the run is. Generators are reseeded, so no checkpoint has to hold their state."""

import functools
import hashlib
import random
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)

_seeds_accelerators = True


def derive(*place: int | str) -> int:
    """A seed for one place in a run, such as (seed, "sample", epoch, index)."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest())


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed would walk the stack for each accelerator that is not in use, a hundred times this cost.
    torch.default_generator.manual_seed(seed)
    if not _seeds_accelerators:
        return
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    elif _has_mps():
        torch.mps.manual_seed(seed)


def leave_accelerators_alone() -> None:
    """For a forked data worker, which would crash on touching its parent's GPU."""
    global _seeds_accelerators
    _seeds_accelerators = False


@functools.cache
def _has_mps() -> bool:
    return torch.backends.mps.is_available()  # starts Metal, so it is not asked on import


def get_state(generator: Any) -> Any:
    """The state of any of `GENERATORS`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
