"""Sort a model's parameters into optimizer groups, and freeze those that are not to train."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from trainer.config.settings import OptimConfig
from trainer.errors import Refused, abridge

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def freeze(model: nn.Module, config: OptimConfig) -> None:
    for pattern in config.freeze:
        for parameter in _matching(model, pattern, config.component.where("freeze")):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise Refused("The model has no parameters to train" + (": optim.freeze covers all." if config.freeze else "."))


def frozen_modules(model: nn.Module) -> list[nn.Module]:
    """Modules with parameters of which none trains. They run in eval mode, so their statistics stay put as well."""
    trains = {module: [each.requires_grad for each in module.parameters()] for module in model.modules()}
    return [module for module, flags in trains.items() if flags and not any(flags)]


def parameter_groups(model: nn.Module, config: OptimConfig, decays: bool) -> list[dict[str, Any]]:
    """The first of `optim.groups` that matches a parameter sets its options. Norms and biases never decay."""
    chosen: dict[nn.Parameter, dict[str, float]] = {}
    for group in config.groups:
        options = {name: value for name in ("lr", "weight_decay") if (value := getattr(group, name)) is not None}
        for parameter in _matching(model, group.match, config.component.where("groups")):
            chosen.setdefault(parameter, options)
    in_norms = {each for module in model.modules() if isinstance(module, _NORMS) for each in module.parameters()}
    groups: dict[tuple[tuple[str, float], ...], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            exempt = decays and (parameter.ndim < 2 or parameter in in_norms or name.endswith("bias"))
            options = chosen.get(parameter, {}) | ({"weight_decay": 0.0} if exempt else {})
            groups.setdefault(tuple(options.items()), []).append(parameter)
    # The group at the optimizer's own rate comes first, since that is the rate that is logged.
    ordered = sorted(groups.items(), key=lambda item: "lr" in dict(item[0]))
    return [{"params": parameters, **dict(options)} for options, parameters in ordered]


def _matching(model: nn.Module, pattern: str, where: str) -> list[nn.Parameter]:
    """The parameters whose name, or whose module's name, fits the pattern."""
    named = dict(model.named_parameters(remove_duplicate=False))
    found = [each for name, each in named.items() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
    if not found:
        raise Refused(f"{where}: {pattern!r} matches no parameter. The model has {abridge(named, 20)}.")
    return found
