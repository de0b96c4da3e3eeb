"""Set the optimizer's rates for each step, from a schedule of ours, a user's function or a torch scheduler."""

import copy
import math
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainer.config.build import build, build_function, expect, parameters
from trainer.config.imports import locate
from trainer.config.settings import ScheduleConfig
from trainer.errors import Refused
from trainer.optim.optimizer import Optimizer
from trainer.optim.schedules import Plateau

_SET_BY_USER = "rates_set_by_user"  # in a checkpoint
_BY_STEP = ("OneCycleLR", "CyclicLR")  # torch documents its other schedulers as stepping once an epoch


@dataclass(frozen=True)
class Length:
    """How long the run is, as far as that can be known."""

    steps: int | None
    epochs: int | None

    def required(self, interval: str | None, by: str) -> int:
        total = self.epochs if interval == "epoch" else self.steps
        if total is None:
            raise Refused(
                f"{by} needs the length of the run, but the data is a stream with no length. Set train.steps."
            )
        return total


class Scheduler(ABC):
    needs_length: bool
    needs_validation: bool

    @abstractmethod
    def before_step(self, step: int, epoch: int) -> float:
        """Set the rates for the step with this number from zero, and return the first group's."""

    @abstractmethod
    def after_step(self, ends_epoch: bool) -> None: ...

    @abstractmethod
    def after_evaluation(self, value: float, improved: bool) -> None:
        """`value` is that of `train.monitor`."""

    @abstractmethod
    def show_base_rates(self) -> None:
        """Put the rates that the schedule scales in the optimizer, where a callback may change them at the start."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class FunctionScheduler(Scheduler):
    """Drives a schedule that is a function of the step, so that nothing but a plateau's count needs saving."""

    def __init__(self, optimizer: Optimizer, config: ScheduleConfig, length: Length) -> None:
        self.optimizer = optimizer
        self.by_epoch = config.interval == "epoch"
        self.configured_rates = [group.get("lr") or 0.0 for group in optimizer.param_groups]  # some find their own
        self.base_rates = list(self.configured_rates)
        self._last_set: list[float] = []
        self._factor = 1.0
        is_share = 0 < config.warmup < 1
        self.warmup = round(config.warmup * (length.required("step", "schedule.warmup") if is_share else 1))
        self.schedule = build_function(config.component)
        self.needs_length = getattr(self.schedule, "needs_length", True)
        self.needs_validation = isinstance(self.schedule, Plateau)
        total = length.required(config.interval, f"The {config.component.name} schedule") if self.needs_length else 0
        self.total = max(1, total if self.by_epoch else total - self.warmup)

    def before_step(self, step: int, epoch: int) -> float:
        factor = self.schedule(epoch if self.by_epoch else max(0, step - self.warmup), self.total)
        if step < self.warmup:
            factor *= (step + 1) / self.warmup
        groups = self.optimizer.param_groups
        self._adopt_changed_rates(groups)
        self._set_rates(groups, factor)
        return self._last_set[0]

    def show_base_rates(self) -> None:
        self._set_rates(self.optimizer.param_groups, 1.0)

    def after_step(self, ends_epoch: bool) -> None:
        pass

    def after_evaluation(self, value: float, improved: bool) -> None:
        if isinstance(self.schedule, Plateau):
            self.schedule.observe(improved)

    def state_dict(self) -> dict[str, Any]:
        self._adopt_changed_rates(self.optimizer.param_groups)
        state = self.schedule.state_dict() if hasattr(self.schedule, "state_dict") else {}
        pairs = enumerate(zip(self.configured_rates, self.base_rates, strict=True))
        changed = {index: (configured, rate) for index, (configured, rate) in pairs if rate != configured}
        return state | ({_SET_BY_USER: changed} if changed else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, (configured, rate) in state.pop(_SET_BY_USER, {}).items():
            if configured == self.configured_rates[index]:  # or else this resume overrides the rate, which outranks it
                self.base_rates[index] = rate
        if state:
            self.schedule.load_state_dict(state)

    def _set_rates(self, groups: list[dict[str, Any]], factor: float) -> None:
        self._factor, self._last_set = factor, [rate * factor for rate in self.base_rates]
        for group, rate in zip(groups, self._last_set, strict=True):
            group["lr"] = rate

    def _adopt_changed_rates(self, groups: list[dict[str, Any]]) -> None:
        """A rate that a callback or hook has set stands, and the schedule goes on from it."""
        for index, rate in enumerate(self._last_set):
            if groups[index]["lr"] != rate:
                self.base_rates[index] = groups[index]["lr"] / (self._factor or 1)


class TorchScheduler(Scheduler):
    """Drives a `torch.optim.lr_scheduler`, which keeps its own count and writes the rates itself."""

    def __init__(self, optimizer: Optimizer, config: ScheduleConfig, length: Length, higher_is_better: bool) -> None:
        component = config.component
        if config.warmup:
            raise Refused(f"{component.where('warmup')}: {component.name} sets the rate alone, so it takes no warm-up.")
        self.optimizer = optimizer
        self.by_epoch = config.interval == "epoch"
        offered: dict[str, Any] = {"mode": "max" if higher_is_better else "min"} if "Plateau" in component.name else {}
        unset = _unset_lengths(config)
        self.needs_length = bool(unset)
        self.length = length.required(config.interval, component.name) if unset else None
        offered |= dict.fromkeys(unset, self.length)
        built = [build(component, member, offered=offered) for member in optimizer.members]
        self.members = [expect(component, member, LRScheduler, "a torch LRScheduler") for member in built]
        self.needs_validation = isinstance(self.members[0], ReduceLROnPlateau)
        self.as_built = [copy.deepcopy(member.state_dict()) for member in self.members]
        self.first_rates = [group["lr"] for group in optimizer.param_groups]
        # A resumed scheduler steps before this process's optimizer has, which torch takes for a mistake.
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")

    def before_step(self, step: int, epoch: int) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def show_base_rates(self) -> None:
        pass

    def after_step(self, ends_epoch: bool) -> None:
        if not self.needs_validation and (ends_epoch or not self.by_epoch):
            for member in self.members:
                member.step()

    def after_evaluation(self, value: float, improved: bool) -> None:
        if self.needs_validation and math.isfinite(value):
            for member in self.members:
                member.step(value)

    def state_dict(self) -> dict[str, Any]:
        """Only what stepping has changed, so that a run made longer keeps the length that it is built with."""
        changed = [
            {name: value for name, value in member.state_dict().items() if value != built.get(name)}
            for member, built in zip(self.members, self.as_built, strict=True)
        ]
        return {"members": changed, "length": self.length}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.length and state.get("length", self.length) != self.length:
            self._replay(min(state["members"][0].get("last_epoch", 0), self.length))
            return
        for member, changed in zip(self.members, state["members"], strict=True):
            member.load_state_dict(member.state_dict() | changed)

    def _replay(self, steps: int) -> None:
        """Step from the start. Each rate follows from the one before, so one that had fallen to 0 would stay there."""
        for group, rate in zip(self.optimizer.param_groups, self.first_rates, strict=True):
            group["lr"] = rate
        for member in self.members:
            for _ in range(steps):
                member.step()


def refuse_doubts(config: ScheduleConfig, higher_is_better: bool) -> None:
    """What a torch scheduler's arguments leave open or contradict, and would quietly ruin a run."""
    component = config.component
    if not takes_optimizer(config):
        return
    if "Plateau" in component.name:
        if component.args.get("mode") == ("min" if higher_is_better else "max"):
            raise Refused(f"{component.where('mode')} goes against the direction of train.monitor. Change one of them.")
    elif component.name not in _BY_STEP and config.interval is None and not _unset_lengths(config):
        raise Refused(f"Does {component.name} count epochs or steps here? Set schedule.interval=epoch or step.")


def _unset_lengths(config: ScheduleConfig) -> set[str]:
    return {"T_max", "total_steps"} & parameters(locate(config.component)).keys() - config.component.args.keys()


def takes_optimizer(config: ScheduleConfig) -> bool:
    return "optimizer" in parameters(locate(config.component))


def build_scheduler(optimizer: Optimizer, config: ScheduleConfig, length: Length, higher_is_better: bool) -> Scheduler:
    if takes_optimizer(config):
        return TorchScheduler(optimizer, config, length, higher_is_better)
    return FunctionScheduler(optimizer, config, length)
