"""Make the first import of torch and other large libraries cheaper."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """For a block of imports, before any of the user's code has run."""
    # Torch's threads spin while they wait for each other, by default for so long that a busy core slows a run badly.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Imports make a great many lasting objects, which the collector need not visit, then or later.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
