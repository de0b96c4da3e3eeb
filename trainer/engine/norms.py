"""Batch norm where a batch's own statistics will not do."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def running_statistics(model: nn.Module, needed: bool) -> AbstractContextManager[None]:
    """If `needed`, run every batch norm on its running statistics."""
    return _norms_in_eval_mode(model) if needed else nullcontext()


@contextmanager
def _norms_in_eval_mode(model: nn.Module) -> Iterator[None]:
    norms = [each for each in model.modules() if isinstance(each, _BatchNorm) and each.training]
    for norm in norms:
        norm.eval()
    try:
        yield
    finally:
        for norm in norms:
            norm.train()
