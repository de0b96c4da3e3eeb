"""Watch a few passes of a throwaway model, to see which of its modules replicas can call in step with each other."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.data.batch import Batch
from trainer.engine.modes import Modes
from trainer.engine.objective import Objective
from trainer.runner.blocks import repeated_blocks
from trainer.runner.norms import tolerating_one_sample
from trainer.seeding import seed_everything
from trainer.torch_internals import BatchNorm, tree_flatten

_PASSES = 8
_WRITES = ("__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


@dataclass
class CallPattern:
    """Modules and parameters go by their names in the objective."""

    blocks: list[str] = field(default_factory=list)  # that every pass calls alike, and whose weights no other code uses
    norms: list[str] = field(default_factory=list)  # batch norms that every pass calls alike
    written: list[str] = field(default_factory=list)  # parameters that a forward pass changes
    differentiates: bool = False  # the forward pass takes gradients itself
    nests_backward: bool = False  # the backward pass starts others, as a reentrant checkpoint does


def find_call_pattern(
    objective: Objective, modes: Modes, samples: Batch, phases: Iterable[str | None], passes: int = _PASSES
) -> CallPattern:
    families = repeated_blocks(objective.model, "model.")
    blocks = {name: block for family in families for name, block in family.items()}
    norms = {name: module for name, module in objective.named_modules() if isinstance(module, BatchNorm)}
    watcher = _Watcher(objective, blocks)
    called: set[str] = set()
    varying: set[str] = set()
    modes.train()
    with ExitStack() as hooks:
        for name, module in (blocks | norms).items():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: watcher.enter(name)))
            hooks.enter_context(module.register_forward_hook(lambda *_: watcher.leave(), always_call=True))
        for phase in phases:
            objective.context.phase = phase
            counts = [watcher.count_calls(samples, number) for number in range(passes)]
            called.update(*counts)
            varying |= {name for name in called if len({count[name] for count in counts}) > 1}
    # Where one block is dropped or routed past, its siblings may be too.
    steady = [name for family in families if not varying & family.keys() for name in family if name in called]
    watcher.pattern.blocks = [name for name in steady if name not in watcher.used_outside]
    watcher.pattern.norms = [name for name in norms if name in called - varying]
    return watcher.pattern


class _Watcher(TorchFunctionMode):
    """Sees each torch function that a forward pass calls, and the blocks that are running meanwhile."""

    def __init__(self, objective: Objective, blocks: dict[str, nn.Module]) -> None:
        self.objective = objective
        self.pattern = CallPattern()
        self.running: list[str] = []
        self.calls = Counter[str]()
        self.owners: dict[Tensor, str] = {weight: name for name in blocks for weight in blocks[name].parameters()}
        self.names_by_memory = {_memory(parameter): name for name, parameter in objective.named_parameters()}
        self.used_outside = {
            self.owners[parameter]
            for name, parameter in objective.named_parameters(remove_duplicate=False)
            if parameter in self.owners and not name.startswith(f"{self.owners[parameter]}.")
        }

    def enter(self, name: str) -> None:
        self.running.append(name)
        self.calls[name] += 1

    def leave(self) -> None:
        self.running.pop()

    def count_calls(self, samples: Batch, number: int) -> Counter[str]:
        """How often each module runs for two of the samples, which differ with `number`, as the draws do."""
        objective, start = self.objective, 2 * number % max(1, samples.size - 1)
        batch = samples.rows(start, start + 2) if samples.has_rows() else samples
        batch = batch.map(Tensor.clone)
        seed_everything(number)
        self.calls = Counter()
        # A loss that couples samples may not take so few. The model has run by then.
        with suppress(Exception), tolerating_one_sample(objective) if batch.size == 1 else nullcontext():
            with self:
                terms = objective(batch)
            nodes = _graph([term.total for term in terms.values()])
            self.pattern.nests_backward |= any(node.name() == "CheckpointFunctionBackward" for node in nodes)
        return self.calls

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "")
        self.pattern.differentiates |= name in ("grad", "backward")
        if name != "__get__" or isinstance(result, Tensor):  # a weight's shape or device may be read anywhere
            owners = {self.owners.get(tensor) for tensor in _tensors((args, kwargs))}
            self.used_outside |= {owner for owner in owners if owner and owner not in self.running}
        is_in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        renormalises = name.startswith("embedding") and (kwargs or {}).get("max_norm")
        for tensor in _tensors(args if renormalises else args[:1] if is_in_place else ()):
            if tensor.numel() and (written := self.names_by_memory.get(_memory(tensor))):
                self.pattern.written.append(written)
        return result


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(nested)[0] if isinstance(leaf, Tensor)]


def _memory(tensor: Tensor) -> int:
    """An address that a tensor shares with its views and its `.data`."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _graph(losses: list[Tensor]) -> Iterator[Any]:
    """Every node of the backward pass from these losses."""
    waiting, seen = [loss.grad_fn for loss in losses], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node
