"""`optim.lr=auto`: train a copy of the model at an ever higher rate, and see where the loss stops falling."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace

from trainer.config.saved import with_values
from trainer.config.settings import Config
from trainer.data.loading.streamed import unaware_of_ranks
from trainer.data.source import Step
from trainer.engine.build import Assembly, bind_task, build_model, wants_range_test
from trainer.engine.dry_run import disposable_copy
from trainer.engine.step import Stepper
from trainer.errors import Refused
from trainer.runner.group import Group
from trainer.runner.runner import Runner

_LOWEST, _HIGHEST, _STEPS = 1e-6, 10.0, 100
_SMOOTHING = 0.8
# At the lowest loss the rate is already at the edge of what is stable.
_MARGIN = 10


def settle_rate(assembly: Assembly, notice: Callable[[str], None]) -> Config:
    """The config with a number for its rate. The model itself is left untouched."""
    if not wants_range_test(assembly.config):
        return assembly.config
    with unaware_of_ranks():
        losses = _losses_by_rate(assembly)
    if not losses:
        raise Refused("optim.lr=auto: the loss is not finite even before the first step.")
    rate = float(f"{min(losses, key=losses.__getitem__) / _MARGIN:.1e}")
    notice(f"The range test chose optim.lr={rate:g}.")
    return with_values(assembly.config, {"optim.lr": rate})


def _losses_by_rate(assembly: Assembly) -> dict[float, float]:
    config, schema = with_values(assembly.config, {"optim.lr": _LOWEST}), assembly.data.schema
    runner = Runner(assembly.runner.choices, Group())
    model = disposable_copy(assembly.model, lambda: build_model(config, schema, runner))
    trial = replace(assembly, config=config, runner=runner, model=model, task=bind_task(config, schema, model, runner))
    stepper = Stepper(trial)
    stepper.train_mode()
    # Groups that have a rate of their own keep it.
    groups = [group for group in stepper.optimizer.param_groups if group["lr"] == _LOWEST]
    losses: dict[float, float] = {}
    average = 0.0
    with closing(_epoch_after_epoch(trial)) as steps:
        for number, step in zip(range(_STEPS), steps, strict=False):
            rate = _LOWEST * (_HIGHEST / _LOWEST) ** (number / (_STEPS - 1))
            for group in groups:
                group["lr"] = rate
            totals = stepper(step, number, attention=False)
            average = _SMOOTHING * average + (1 - _SMOOTHING) * float(totals.loss) / (float(totals.count) or 1)
            loss, lowest = average / (1 - _SMOOTHING ** (number + 1)), min(losses.values(), default=math.inf)
            if not math.isfinite(loss) or (number > _STEPS // 4 and loss > lowest + 3 * abs(lowest)):
                break
            if number == _STEPS // 4:
                losses.clear()  # the first values are the noise of a few batches, at rates too low to matter
            losses[rate] = loss
    return losses


def _epoch_after_epoch(assembly: Assembly) -> Generator[Step, None, None]:
    for number in range(_STEPS):
        yield from assembly.steps("train", training=True, number=number, workers=0)
