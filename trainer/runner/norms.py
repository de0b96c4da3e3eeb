"""Batch norm where a batch's own statistics will not do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from trainer.torch_internals import BatchNorm


@contextmanager
def tolerating_one_sample(model: nn.Module) -> Iterator[None]:
    """Run a batch norm on its running statistics wherever it has one value for each channel, which torch refuses."""

    def choose_mode(norm: nn.Module, inputs: tuple[Any, ...]) -> None:
        norm.training = inputs[0].numel() > inputs[0].shape[1]

    norms = [module for module in model.modules() if isinstance(module, BatchNorm) and module.training]
    hooks = [norm.register_forward_pre_hook(choose_mode) for norm in norms]
    try:
        yield
    finally:
        for norm, hook in zip(norms, hooks, strict=True):
            hook.remove()
            norm.training = True
