"""Any optimizer behind one interface. It may have two members, as when Muon is paired with AdamW."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.build import build, expect, parameters
from trainer.config.component import Component
from trainer.config.imports import locate
from trainer.config.settings import OptimConfig
from trainer.errors import Refused
from trainer.optim.fused import DirectAdam, match_layouts, undecorated
from trainer.optim.groups import Groups, NamedParameters, parameter_groups
from trainer.shards import is_sharded


class Optimizer:
    def __init__(
        self, config: OptimConfig, named: NamedParameters, chosen: Collection[nn.Parameter], is_private: bool = True
    ) -> None:
        """`is_private` says that no user's code can reach the optimizer, which spares each step some checks."""
        component, kind = config.component, locate(config.component)
        if kind is torch.optim.SparseAdam:
            raise Refused(f"{component.where('_target_')}: SparseAdam takes only sparse gradients. Use optim=adam.")
        self.decays = _has_weight_decay(config)
        trainable = {parameter for parameter in chosen if parameter.requires_grad}
        groups = parameter_groups(named, trainable, config, self.decays)
        if kind is not torch.optim.LBFGS:  # which takes a single group
            # They may be unfrozen later. Until then they have no gradient, and optimizers pass over them.
            frozen = {
                parameter for parameter in chosen if not parameter.requires_grad and _is_differentiable(parameter)
            }
            groups += parameter_groups(named, frozen, config, self.decays)
        if kind is torch.optim.Muon:
            self.members = _muon_with_adamw(named.model, component, groups)
        else:
            self.members = [_build(component, groups)]
        self.parameters: list[Tensor] = [parameter for group in self.param_groups for parameter in group["params"]]
        closure = inspect.signature(self.members[0].step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        # Schedule-free optimizers train at one point and are scored at another.
        self.has_modes = all(callable(getattr(self.members[0], name, None)) for name in ("train", "eval"))
        if self.has_modes:
            self.members[0].train()  # type: ignore[attr-defined]
        self._is_private = is_private
        self._direct: dict[torch.optim.Optimizer, DirectAdam | None] = {}
        # A fused optimizer skips a step that overflowed in fp16 by itself, so the host need not wait to find out.
        skips_by_itself = self.members[0].defaults.get("fused") and not any(map(is_sharded, self.parameters))
        self.for_scaler: Any = self.members[0] if skips_by_itself and len(self.members) == 1 else self

    @property
    def param_groups(self) -> Groups:
        return [group for member in self.members for group in member.param_groups]

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self.parameters)

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        for member in self.members:
            direct = self._direct.get(member)
            if closure:
                member.step(closure)
            elif not (direct and direct.step()):
                member.step()
                self._direct[member] = DirectAdam.after_step_of(member, self._is_private)

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Put an optimizer that `has_modes` in eval mode. Its own way back would round, so the weights are copied."""
        member: Any = self.members[0]
        own = [(parameter, parameter.detach().clone()) for parameter in self.parameters if parameter in member.state]
        member.eval()
        try:
            yield
        finally:
            member.train()
            for parameter, values in own:
                parameter.detach().copy_(values)

    def state_dict(self) -> dict[str, Any]:
        return {"members": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._direct.clear()
        for member, saved in zip(self.members, state["members"], strict=True):
            # The groups of frozen parameters come last, and a checkpoint need not have them.
            unsaved = member.state_dict()["param_groups"][len(saved["param_groups"]) :]
            groups = saved["param_groups"] + unsaved
            for group, as_built in zip(groups, member.param_groups, strict=False):
                if "fused" in as_built:  # which depends on the strategy, and that may have changed
                    group["fused"] = as_built["fused"]
            member.load_state_dict(saved | {"param_groups": groups})
            match_layouts(member)


def _has_weight_decay(config: OptimConfig) -> bool:
    declared = parameters(locate(config.component)).get("weight_decay")
    decay = config.component.args.get("weight_decay", declared and declared.default)
    return bool(decay) or any(group.weight_decay for group in config.groups)


def _is_differentiable(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def _build(component: Component, groups: Groups) -> torch.optim.Optimizer:
    kind = locate(component)
    tensors = [parameter for group in groups for parameter in group["params"]]
    if _can_fuse(component, tensors):
        component = replace(component, args={**component.args, "fused": True})
    is_stock = isinstance(kind, type) and kind.__module__.startswith("torch.optim")
    is_one_plain_group = len(groups) == 1 and len(groups[0]) == 1
    built = build(component, tensors if is_one_plain_group else groups, instead=undecorated(kind) if is_stock else None)
    return expect(component, built, torch.optim.Optimizer, "a torch.optim.Optimizer")


def _can_fuse(component: Component, tensors: list[Tensor]) -> bool:
    kind = locate(component)
    # Fused SGD cannot start a parameter's momentum after the others', as one that is unfrozen or seldom used needs.
    takes_fused_sgd = not component.args.get("momentum") and not any(map(is_sharded, tensors))
    has_kernel = kind in (torch.optim.Adam, torch.optim.AdamW) or (kind is torch.optim.SGD and takes_fused_sgd)
    is_chosen_by_user = bool({"fused", "foreach", "differentiable"} & component.args.keys())
    return has_kernel and not is_chosen_by_user and all(tensor.is_floating_point() for tensor in tensors)


def _muon_with_adamw(model: nn.Module, component: Component, groups: Groups) -> list[torch.optim.Optimizer]:
    """Muon takes the hidden matrices. Embeddings, the output layer and everything that is not 2-d go to AdamW."""
    linear = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    hidden = {parameter for parameter in model.parameters() if parameter.ndim == 2} - {*tables, *linear[-1:]}
    if not any(parameter.requires_grad for parameter in hidden):
        hidden = set()

    def select(for_muon: bool) -> Groups:
        parts = [[weight for weight in group["params"] if (weight in hidden) == for_muon] for group in groups]
        return [{**group, "params": part} for group, part in zip(groups, parts, strict=True) if part]

    shared = {name: value for name, value in component.args.items() if name in ("lr", "weight_decay")}
    adamw = replace(component, target="torch.optim.AdamW", args=shared)
    return [_build(kind, part) for kind, part in ((component, select(True)), (adamw, select(False))) if part]
