"""Find parameters by name, freeze those that are not to train, and sort them into optimizer groups."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from trainer.config.settings import OptimConfig
from trainer.errors import Refused, abridge

Groups = list[dict[str, Any]]
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class NamedParameters:
    """The model's parameters under their own names, and the task's under `task.NAME`."""

    def __init__(self, model: nn.Module, task: nn.Module) -> None:
        self.model = model
        self.modules = [*model.modules(), *task.modules()]
        self.by_name = dict(model.named_parameters(remove_duplicate=False))
        self.by_name |= dict(task.named_parameters("task", remove_duplicate=False))
        self.names: dict[nn.Parameter, str] = {}  # a tied parameter goes by its first
        for name, parameter in self.by_name.items():
            self.names.setdefault(parameter, name)

    def matching(self, pattern: str, where: str) -> list[nn.Parameter]:
        """The parameters whose name, or whose module's name, fits the pattern."""
        names = [name for name in self.by_name if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not names:
            raise Refused(f"{where}: {pattern!r} matches no parameter. The model has {abridge(self.by_name, 20)}.")
        return [self.by_name[name] for name in names]

    def state_dict(self) -> dict[str, list[str]]:
        """Which are frozen, since a model or a callback may change that as the run goes on."""
        return {"frozen": [name for parameter, name in self.names.items() if not parameter.requires_grad]}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        frozen = set(state["frozen"])
        for parameter, name in self.names.items():
            parameter.requires_grad_(name not in frozen)


def freeze(parameters: NamedParameters, config: OptimConfig) -> None:
    for pattern in config.freeze:
        for parameter in parameters.matching(pattern, config.component.where("freeze")):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.names):
        raise Refused("The model has no parameters to train" + (": optim.freeze covers all." if config.freeze else "."))


def is_frozen(module: nn.Module) -> bool:
    """Whether the module has parameters, of which none trains."""
    trains = [parameter.requires_grad for parameter in module.parameters()]
    return bool(trains) and not any(trains)


def parameter_groups(
    parameters: NamedParameters, chosen: Collection[nn.Parameter], config: OptimConfig, decays: bool
) -> Groups:
    """Groups of the chosen parameters. The first of `optim.groups` to match sets the options; norms never decay."""
    own_options: dict[nn.Parameter, dict[str, float]] = {}
    for group in config.groups:
        options = {name: value for name in ("lr", "weight_decay") if (value := getattr(group, name)) is not None}
        for parameter in parameters.matching(group.match, config.component.where("groups")):
            own_options.setdefault(parameter, options)
    norms = [module for module in parameters.modules if isinstance(module, _NORMS)]
    in_norms = {parameter for norm in norms for parameter in norm.parameters()}
    groups: dict[tuple[tuple[str, float], ...], list[nn.Parameter]] = {}
    for parameter, name in parameters.names.items():
        if parameter in chosen:
            is_exempt = decays and (parameter.ndim < 2 or parameter in in_norms or name.endswith("bias"))
            options = own_options.get(parameter, {}) | ({"weight_decay": 0.0} if is_exempt else {})
            groups.setdefault(tuple(options.items()), []).append(parameter)
    # The group at the optimizer's own rate comes first, since that is the rate that is logged.
    ordered = sorted(groups.items(), key=lambda item: "lr" in dict(item[0]))
    return [{"params": members, **dict(options)} for options, members in ordered]
