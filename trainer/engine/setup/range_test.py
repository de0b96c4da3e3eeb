"""`optim.lr=auto`: train a second model at an ever higher rate, and see where the loss stops falling."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace

from trainer.config.component import Component
from trainer.config.saved import with_values
from trainer.config.settings import Config, ScheduleConfig
from trainer.data.loading.streamed import unaware_of_ranks
from trainer.data.source import Data, Step
from trainer.engine.events import Observer
from trainer.engine.loader import Loader
from trainer.engine.setup.build import build
from trainer.engine.setup.prepare import wants_range_test
from trainer.engine.state import TrainState
from trainer.engine.step import Stepper
from trainer.errors import Refused
from trainer.runner.choices import Choices
from trainer.runner.group import Group
from trainer.runner.runner import Runner

_LOWEST, _HIGHEST, _STEPS = 1e-6, 10.0, 100
_SMOOTHING = 0.8
# At the lowest loss the rate is already at the edge of what is stable.
_MARGIN = 10


def settle_rate(config: Config, data: Data, choices: Choices, notice: Callable[[str], None]) -> Config:
    """The config with a number for its rate. One replica does this alone."""
    if not wants_range_test(config):
        return config
    if config.optim.phases:
        raise Refused("optim.lr=auto follows one loss, and optim.phases has several. Give a rate.")
    if choices.replicas > 1 and choices.strategy == "fsdp":
        raise Refused("optim.lr=auto trains a whole model on one replica, which fsdp is meant to avoid. Give a rate.")
    constant = ScheduleConfig(Component("trainer.optim.schedules.Constant", key="schedule"))
    at_lowest = with_values(replace(config, callbacks=None, schedule=constant), {"optim.lr": _LOWEST})
    with unaware_of_ranks():
        losses = _losses_by_rate(build(at_lowest, data, Runner(replace(choices, compile=False), Group()), Observer()))
    if not losses:
        raise Refused("optim.lr=auto: the loss is not finite even before the first step.")
    rate = float(f"{min(losses, key=losses.__getitem__) / _MARGIN:.1e}")
    notice(f"The range test chose optim.lr={rate:g}.")
    return with_values(config, {"optim.lr": rate})


def _losses_by_rate(state: TrainState) -> dict[float, float]:
    stepper = Stepper(state)
    state.modes.train()
    # Groups that have a rate of their own keep it.
    groups = [group for group in state.phases[0].optimizer.param_groups if group["lr"] == _LOWEST]
    losses: dict[float, float] = {}
    average = 0.0
    with closing(_epoch_after_epoch(state.loader)) as steps:
        for number, step in zip(range(_STEPS), steps, strict=False):
            rate = _LOWEST * (_HIGHEST / _LOWEST) ** (number / (_STEPS - 1))
            for group in groups:
                group["lr"] = rate
            stepper(step)
            state.progress.advance(step)
            state.means.read()
            average = _SMOOTHING * average + (1 - _SMOOTHING) * state.means.take(if_uncounted=0.0)["loss"]
            loss, lowest = average / (1 - _SMOOTHING ** (number + 1)), min(losses.values(), default=math.inf)
            if not math.isfinite(loss) or (number > _STEPS // 4 and loss > lowest + 3 * abs(lowest)):
                break
            if number == _STEPS // 4:
                losses.clear()  # the first values are the noise of a few batches, at rates too low to matter
            losses[rate] = loss
    return losses


def _epoch_after_epoch(loader: Loader) -> Generator[Step, None, None]:
    for number in range(_STEPS):
        yield from loader.training_steps(number)
