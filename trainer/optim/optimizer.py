"""Any optimizer behind one interface. It may have two members, as when Muon is paired with AdamW."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.build import build, expect, parameters
from trainer.config.component import Component
from trainer.config.imports import locate
from trainer.config.settings import OptimConfig
from trainer.errors import Refused
from trainer.optim.fused import DirectAdam, lean
from trainer.optim.groups import parameter_groups

Groups = list[dict[str, Any]]
_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


class Optimizer:
    def __init__(self, model: nn.Module, config: OptimConfig) -> None:
        component, kind = config.component, locate(config.component)
        if kind is torch.optim.SparseAdam:
            raise Refused(f"{component.where('_target_')}: SparseAdam takes only sparse gradients. Use optim=adam.")
        decay = parameters(kind).get("weight_decay")
        decays = bool(component.args.get("weight_decay", decay and decay.default))
        groups = parameter_groups(model, config, decays or any(group.weight_decay for group in config.groups))
        if kind is torch.optim.Muon:
            self.members = _muon_with_adamw(model, component, groups)
        else:
            self.members = [_build(component, groups)]
        self.parameters: list[Tensor] = [each for group in self.param_groups for each in group["params"]]
        closure = inspect.signature(self.members[0].step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self._direct: dict[torch.optim.Optimizer, DirectAdam | None] = {}

    @property
    def param_groups(self) -> Groups:
        return [group for member in self.members for group in member.param_groups]

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        for member in self.members:
            if closure:
                member.step(closure)
            elif not ((direct := self._direct.get(member)) and direct.step()):
                member.step()
                if member not in self._direct:
                    self._direct[member] = DirectAdam.of(member)

    def state_dict(self) -> dict[str, Any]:
        return {"members": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._direct.clear()
        for member, saved in zip(self.members, state["members"], strict=True):
            member.load_state_dict(saved)
            # Fused kernels walk memory in order, so state must be laid out as its parameter is, channels-last too.
            for parameter, values in member.state.items():
                for name, value in values.items():
                    is_like = isinstance(value, Tensor) and value.shape == parameter.shape
                    if is_like and value.stride() != parameter.stride():
                        values[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _build(component: Component, groups: Groups) -> torch.optim.Optimizer:
    kind = locate(component)
    tensors = [each for group in groups for each in group["params"]]
    can_fuse = kind in _FUSED and all(each.is_floating_point() for each in tensors)
    if can_fuse and not {"fused", "foreach", "differentiable"} & component.args.keys():
        component = replace(component, args={**component.args, "fused": True})
    is_stock = isinstance(kind, type) and kind.__module__.startswith("torch.optim")
    only_group = len(groups) == 1 and len(groups[0]) == 1
    built = build(component, tensors if only_group else groups, instead=lean(kind) if is_stock else None)
    return expect(component, built, torch.optim.Optimizer, "a torch.optim.Optimizer")


def _muon_with_adamw(model: nn.Module, component: Component, groups: Groups) -> list[torch.optim.Optimizer]:
    """Muon takes the hidden matrices. Embeddings, the output layer and everything that is not 2-d go to AdamW."""
    linear = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    excluded = {*tables, *linear[-1:]}

    def select(for_muon: bool) -> Groups:
        parts = [[p for p in group["params"] if (p.ndim == 2 and p not in excluded) == for_muon] for group in groups]
        return [{**group, "params": part} for group, part in zip(groups, parts, strict=True) if part]

    shared = {name: value for name, value in component.args.items() if name in ("lr", "weight_decay")}
    adamw = replace(component, target="torch.optim.AdamW", args=shared)
    return [_build(each, part) for each, part in ((component, select(True)), (adamw, select(False))) if part]
