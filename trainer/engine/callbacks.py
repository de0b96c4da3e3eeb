"""A user's way into the loop: five moments, and a view of the run."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.build import build
from trainer.config.component import Component
from trainer.engine.means import RunningMeans
from trainer.engine.progress import Progress
from trainer.errors import Refused, abridge
from trainer.tasks.task import Task
from trainer.tasks.task_module import as_logged, refuse_taken_name

MOMENTS = ("on_start", "before_update", "after_step", "after_evaluation", "on_end")


@dataclass
class Run:
    """What a callback sees of the run."""

    model: nn.Module
    task: Task
    optimizer: torch.optim.Optimizer  # under `optim.phases`: in `before_update` the current phase's, else the first's
    dir: Path
    is_leader: bool  # true on one replica, which is the one to write files
    _progress: Progress
    _means: RunningMeans
    _taken_names: Container[str]  # those that the step logs

    @property
    def step(self) -> int:
        """The steps taken so far."""
        return self._progress.step

    @property
    def epoch(self) -> int:
        """The epochs completed so far."""
        return self._progress.epoch

    def log(self, name: str, value: Tensor | float) -> None:
        """Log a number as `train/NAME`. The next row of the log has the mean of the values given since the last."""
        refuse_taken_name("run.log", name, self._taken_names)
        self._means.add(self.step, name, as_logged(value), 1)

    def stop(self) -> None:
        """End the run after this step, as early stopping would."""
        self._progress.stop_requested = True


class Callback:
    """Override any of these, which are called on every replica. A `state_dict` and its loader are checkpointed."""

    def on_start(self, run: Run) -> None:
        """Before the first step, and again whenever the run is resumed."""

    def before_update(self, run: Run) -> None:
        """Before each update by an optimizer. The gradients are reduced and unscaled, and not yet clipped."""

    def after_step(self, run: Run) -> None:
        """After each step, before it is logged, evaluated or saved."""

    def after_evaluation(self, run: Run, metrics: dict[str, float]) -> None:
        """After each validation, with keys such as `val/loss`."""

    def on_end(self, run: Run) -> None:
        """When the run finishes or pauses."""


class Callbacks:
    """For each moment, the methods that are overridden, so that an unused moment costs nothing."""

    def __init__(self, by_name: dict[str, Any]) -> None:
        self.by_name = by_name
        self.on_start, self.before_update, self.after_step, self.after_evaluation, self.on_end = (
            _overridden(by_name.values(), moment) for moment in MOMENTS
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            name: callback.state_dict() for name, callback in self.by_name.items() if hasattr(callback, "state_dict")
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in state.items():
            self.by_name[name].load_state_dict(saved)


def build_callbacks(given: dict[str, Component | None] | tuple[Component, ...] | None) -> dict[str, Any]:
    named = given.items() if isinstance(given, dict) else enumerate(given or ())
    return {str(name): _build(component) for name, component in named if component}


def _build(component: Component) -> Any:
    callback = build(component)
    where = f"{component.where('_target_')}: {component.name}"
    never_called = [name for name in dir(callback) if name.startswith("on_") and name not in MOMENTS]
    never_called = [name for name in never_called if callable(getattr(callback, name))]
    if never_called or not any(_overridden([callback], moment) for moment in MOMENTS):
        found = f"has {abridge(never_called, 3)}, which would never be called" if never_called else "does nothing"
        raise Refused(f"{where} {found}. A trainer.Callback has any of {', '.join(MOMENTS)}.")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise Refused(f"{where} needs both state_dict and load_state_dict, or neither.")
    return callback


def _overridden(callbacks: Iterable[Any], moment: str) -> list[Callable[..., None]]:
    methods = [getattr(callback, moment) for callback in callbacks if hasattr(callback, moment)]
    return [method for method in methods if getattr(method, "__func__", None) is not getattr(Callback, moment)]
