"""Batch norm where a batch's own statistics will not do."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


@contextmanager
def running_statistics(model: nn.Module, needed: bool) -> Iterator[None]:
    """If `needed`, run every batch norm on its running statistics."""
    norms = [each for each in model.modules() if isinstance(each, _BatchNorm) and each.training] if needed else []
    for norm in norms:
        norm.eval()
    try:
        yield
    finally:
        for norm in norms:
            norm.train()
