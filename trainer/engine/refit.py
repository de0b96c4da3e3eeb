"""Train once more on all the data, for a source whose held-out rows are its latest and so its most telling."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from trainer.config.component import Component
from trainer.config.settings import Config, ScheduleConfig
from trainer.engine.events import Observer
from trainer.engine.loop import Loop
from trainer.engine.setup.build import build
from trainer.engine.state import TrainState
from trainer.signals import StopRequest
from trainer.store.checkpoints import Checkpoints
from trainer.store.metrics_log import MetricsLog
from trainer.tasks.quantiles import Quantiles
from trainer.tasks.regression import Regression

_STRETCH_BY_CHANCE = 1.2  # how much rougher than the rest one period often is


class _Progress(Observer):
    """Shows the refit's steps as a preparation, since the run's own curves and loggers are done."""

    def __init__(self, observer: Observer, steps: int) -> None:
        self.observer, self.steps = observer, steps

    def advanced(self, step: int, epoch: int, samples_per_second: float) -> None:
        self.observer.preparing("Refitting on all the data", step, self.steps)


def refit(scored: TrainState, folder: Path, observer: Observer, stop: StopRequest, began: float) -> bool:
    """Train new weights for as many epochs as the best checkpoint had, and store them beside it.

    Returns False if it was paused. It has checkpoints of its own meanwhile, from which a resumed run goes on.
    """
    data, group, checkpoints = scored.loader.data, scored.runner.group, Checkpoints(folder)
    assert data.refit_splits
    best_step = scored.progress.best_step or scored.progress.step
    if group.broadcast(checkpoints.refit_path(best_step).exists()):
        return True
    splits = data.refit_splits()
    steps = math.ceil(best_step * (splits["train"].size or 1) / (data.splits["train"].size or 1))
    if not _intervals_of(scored):
        del splits["val"]  # there is nothing to calibrate

    scratch = checkpoints.folder / f".refit-{best_step:08d}"
    with group.sharing_errors():
        stored = Checkpoints(scratch).load_newest(observer.notice) if group.is_leader else None
    config = _of_fixed_length(scored, steps)
    state = build(config, replace(data, splits=splits), scored.runner, Observer(), group.broadcast(stored))
    with group.sharing_errors():
        if group.is_leader:
            scratch.mkdir(exist_ok=True)
            MetricsLog(scratch).rewind(state.progress.log_length)
    if Loop(state, scratch, _Progress(observer, steps), stop, began).run() == "paused":
        return False

    with group.sharing_errors():
        if group.is_leader:
            parts = Checkpoints(scratch).load_scored(state.progress.step)
            task_tensors = parts.get("task_tensors", {})
            if held_out := _intervals_of(scored):
                task_tensors["intervals.stretch"] = _stretch(task_tensors["intervals.stretch"], held_out.stretch)
            checkpoints.save_refit(best_step, {"model": parts["model"], "task_tensors": task_tensors})
            for unneeded in checkpoints.folder.glob(".refit-*"):
                shutil.rmtree(unneeded)
    return True


def _intervals_of(state: TrainState) -> Quantiles | None:
    return state.task.intervals if isinstance(state.task, Regression) and state.task.quantiles else None


def _stretch(on_all_steps: Tensor, on_held_out: Tensor) -> Tensor:
    """How far to stretch the refitted quantiles.

    The held-out steps are one short period, which may be rough or calm for all series at once, so all steps are the
    better guide. But the new weights trained on those, and a held-out stretch far above theirs shows that they overfit.
    """
    return torch.maximum(on_all_steps, on_held_out.cpu() / _STRETCH_BY_CHANCE)


def _of_fixed_length(scored: TrainState, steps: int) -> Config:
    """The run's config with nothing left that goes by validation scores."""
    config = scored.config
    train = replace(config.train, steps=steps, epochs=None, eval_every=steps, patience=None, stop_at=None)
    config = replace(config, train=replace(train, monitor="val/loss", profile=False), callbacks=None)
    if any(phase.scheduler.needs_validation for phase in scored.phases):
        config = replace(config, schedule=ScheduleConfig(Component("trainer.optim.schedules.Cosine", key="schedule")))
    return config
