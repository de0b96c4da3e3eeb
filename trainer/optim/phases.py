"""`optim.phases`: several updates on each batch, each of its own parameters by its own optimizer."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from trainer.config.coerce import Mismatch, coerce, complaint
from trainer.config.component import Component
from trainer.config.settings import Count, OptimConfig
from trainer.errors import Refused, abridge
from trainer.optim.groups import NamedParameters
from trainer.optim.optimizer import Optimizer
from trainer.optim.scheduler import Scheduler

_NOTHING = nullcontext()


@dataclass(frozen=True)
class PhasePlan:
    """What the config says of one phase. A run without `optim.phases` has one, which has no name."""

    name: str | None
    config: OptimConfig
    repeat: int
    parameters: frozenset[nn.Parameter]


@dataclass
class Phase:
    name: str | None
    repeat: int
    optimizer: Optimizer
    scheduler: Scheduler
    spared: list[nn.Parameter]  # those of other phases, for which this one need compute no gradient


def temporarily_frozen(parameters: Collection[nn.Parameter]) -> AbstractContextManager[None]:
    """Freeze these for a while, to spare the backward pass the gradients that a phase has no use for."""
    return _frozen(parameters) if parameters else _NOTHING  # which costs a small step less


@contextmanager
def _frozen(parameters: Collection[nn.Parameter]) -> Iterator[None]:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trained:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad = True


def plan_phases(config: OptimConfig, named: NamedParameters) -> list[PhasePlan]:
    if not config.phases:
        return [PhasePlan(None, config, 1, frozenset(named.names))]
    plans = [_plan(name, given, config, named) for name, given in config.phases.items()]
    matched = frozenset().union(*(plan.parameters for plan in plans))
    left = [name for parameter, name in named.names.items() if parameter.requires_grad and parameter not in matched]
    if left:
        raise Refused(
            f"{config.component.where('phases')}: no phase would train {abridge(left, 6)}. "
            "Add a pattern to a phase's `match`, or to optim.freeze."
        )
    return plans


def _plan(name: str, given: Component | dict[str, Any], config: OptimConfig, named: NamedParameters) -> PhasePlan:
    shared = config.component
    if isinstance(given, Component):  # another optimizer, whose arguments may mean other things but for the rate
        rate = {"lr": shared.args["lr"]} if "lr" in shared.args else {}
        component = replace(given, args=rate | given.args)
    else:
        component = replace(shared, args=shared.args | given, key=f"{shared.key}.phases.{name}")
    arguments = dict(component.args)

    def own_key(key: str, annotation: Any, default: Any) -> Any:
        value = arguments.pop(key, default)
        try:
            return coerce(value, annotation)
        except Mismatch:
            raise Refused(f"{component.where(key)}: {complaint(value, annotation)}") from None

    patterns, repeat = own_key("match", tuple[str, ...], None), own_key("repeat", Count, 1)
    matched = [parameter for pattern in patterns for parameter in named.matching(pattern, component.where("match"))]
    if not any(parameter.requires_grad for parameter in matched):
        raise Refused(f"{component.where('match')}: all that it matches is frozen.")
    component = replace(component, args=arguments, siblings=("match", "repeat"))
    return PhasePlan(name, replace(config, component=component), repeat, frozenset(matched))
