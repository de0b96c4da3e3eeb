"""`runner.recompute`: keep a module's inputs in place of its activations, and run it again in the backward pass."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatchcase
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer.errors import Refused, abridge
from trainer.runner.blocks import repeated_blocks


def recompute_activations(model: nn.Module, patterns: tuple[str, ...] | str) -> None:
    """The modules stay where they are, so the `state_dict` keeps its keys."""
    for module in _chosen_modules(model, patterns) if patterns else ():
        module.forward = update_wrapper(partial(_forward, module, module.forward), module.forward)


def _chosen_modules(model: nn.Module, patterns: tuple[str, ...] | str) -> list[nn.Module]:
    modules = {
        name: module for name, module in model.named_modules() if name and type(module).forward is not nn.Module.forward
    }
    if patterns == "auto":
        # A single layer keeps little but its input anyway.
        blocks = [block for family in repeated_blocks(model) for block in family.values() if [*block.children()]]
        if not blocks:
            raise Refused(f"runner.recompute=auto found no repeated blocks. Name any of {abridge(modules, 20)}.")
        return blocks
    names = set()
    for pattern in patterns:
        matched = [name for name in modules if fnmatchcase(name, pattern)]
        if not matched:
            raise Refused(f"runner.recompute: {pattern!r} matches no module. The model has {abridge(modules, 20)}.")
        names.update(matched)
    return [modules[name] for name in names if not any(name.startswith(f"{outer}.") for outer in names)]


def _forward(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    from torch.utils.checkpoint import checkpoint, noop_context_fn

    # The compiler recomputes from its graph, and runs no Python again.
    contexts = noop_context_fn if torch.compiler.is_compiling() else partial(_contexts, module)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=contexts)


def _contexts(module: nn.Module) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    """One for the forward pass, and one for its repeat."""
    return nullcontext(), _Replay(module)


class _ModuleState:
    """What a forward pass reads and changes, besides torch's generators: buffers, and the other global generators."""

    def __init__(self, module: nn.Module, copy: bool) -> None:
        self.buffers = [
            (owner, name, buffer.detach().clone() if copy else buffer)
            for owner in module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
        ]
        self.python_state, self.numpy_state = random.getstate(), np.random.get_state()

    def install(self, copy: bool) -> None:
        for owner, name, buffer in self.buffers:
            setattr(owner, name, buffer.clone() if copy else buffer)
        random.setstate(self.python_state)
        np.random.set_state(self.numpy_state)


class _Replay(AbstractContextManager[None]):
    """Within this, the module starts as its forward pass did, and leaves no trace.

    torch replays only its own generators, and would update a batch norm's running statistics twice.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.before_forward = _ModuleState(module, copy=True)

    def __enter__(self) -> None:
        self.current = _ModuleState(self.module, copy=False)
        self.before_forward.install(copy=True)  # a gradient penalty has the pass repeated more than once

    def __exit__(self, *error: object) -> None:
        self.current.install(copy=False)
