"""Train once more on all the data, for a source whose held-out rows are its latest and so its most telling."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.config.component import Component
from trainer.config.settings import Config, ScheduleConfig
from trainer.engine.events import Observer
from trainer.engine.loop import Loop
from trainer.engine.setup.build import build
from trainer.engine.state import TrainState
from trainer.signals import StopRequest
from trainer.store.checkpoints import Checkpoints
from trainer.store.metrics_log import MetricsLog


class _Progress(Observer):
    """Shows the refit's steps as a preparation, since the run's own curves and loggers are done."""

    def __init__(self, observer: Observer, steps: int) -> None:
        self.observer, self.steps = observer, steps

    def advanced(self, step: int, epoch: int, samples_per_second: float) -> None:
        self.observer.preparing("Refitting on all the data", step, self.steps)


def refit(
    scored: TrainState, test_rows: list[Any], folder: Path, observer: Observer, stop: StopRequest, began: float
) -> bool:
    """Train new weights for as many epochs as the best checkpoint had, and store them beside it.

    Returns False if it was paused. It has checkpoints of its own meanwhile, from which a resumed run goes on.
    """
    data, group, checkpoints = scored.loader.data, scored.runner.group, Checkpoints(folder)
    assert data.refit_split
    best_step = scored.progress.best_step or scored.progress.step
    if group.broadcast(checkpoints.refit_path(best_step).exists()):
        return True
    everything = data.refit_split()
    steps = math.ceil(best_step * (everything.size or 1) / (data.splits["train"].size or 1))
    scratch = checkpoints.folder / f".refit-{best_step:08d}"
    with group.sharing_errors():
        stored = Checkpoints(scratch).load_newest(observer.notice) if group.is_leader else None
    data = replace(data, splits={"train": everything})
    config = _without_validation(scored, steps)
    state = build(config, data, scored.runner, Observer(), group.broadcast(stored))
    with group.sharing_errors():
        if group.is_leader:
            scratch.mkdir(exist_ok=True)
            MetricsLog(scratch).rewind(state.progress.log_length)
    if Loop(state, scratch, _Progress(observer, steps), stop, began).run() == "paused":
        return False
    for rows in test_rows:  # The new weights get no score, so they may be calibrated on the latest errors too.
        scored.task.calibrate(rows, share=0.5)
    with group.sharing_errors():
        if group.is_leader:
            parts = Checkpoints(scratch).load_scored(state.progress.step)
            calibration = dict(scored.task.named_buffers()).keys() & scored.objective.task_tensors.state_dict().keys()
            task = parts.get("task_tensors", {}) | {name: scored.task.get_buffer(name) for name in calibration}
            checkpoints.save_refit(best_step, {"model": parts["model"], "task_tensors": task})
            for unneeded in checkpoints.folder.glob(".refit-*"):
                shutil.rmtree(unneeded)
    return True


def _without_validation(scored: TrainState, steps: int) -> Config:
    config = scored.config
    length: dict[str, Any] = {"steps": steps, "epochs": None, "eval_every": steps, "patience": None, "stop_at": None}
    train = replace(config.train, **length, monitor="val/loss", profile=False)
    config = replace(config, train=train, callbacks=None)
    if any(phase.scheduler.needs_validation for phase in scored.phases):
        config = replace(config, schedule=ScheduleConfig(Component("trainer.optim.schedules.Cosine", key="schedule")))
    return config
