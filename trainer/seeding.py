"""Randomness as a function of where the run is. Generators are reseeded, so no checkpoint has to hold their state."""

import hashlib
import random

import numpy as np
import torch


def derive(*place: int | str) -> int:
    """A seed for one place in a run, such as (seed, "sample", epoch, index)."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest())


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed would walk the stack for each accelerator that is not in use, a hundred times this cost.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    elif _HAS_MPS:
        torch.mps.manual_seed(seed)


_HAS_MPS = torch.backends.mps.is_available()
