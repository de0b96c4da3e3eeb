"""Everything that a run carries from step to step, as the named parts of a checkpoint."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from trainer.config.component import located
from trainer.engine.build import Assembly
from trainer.engine.progress import Progress
from trainer.engine.step import Stepper
from trainer.errors import Failed, Refused, suggest
from trainer.optim.averaging import WeightAverage
from trainer.optim.scheduler import Length, build_scheduler, refuse_doubts
from trainer.store.checkpoints import Parts
from trainer.store.result import higher_is_better


class Session:
    def __init__(self, assembly: Assembly, is_new: bool = True) -> None:
        self.assembly = assembly
        self.config = config = assembly.config
        self.validates = "val" in assembly.data.splits
        self.length = _length(assembly)
        self.higher_is_better = monitor_direction(assembly, config.train.monitor, config.train.monitor_mode)
        if is_new:
            refuse_doubts(config.schedule, self.higher_is_better)
        self.stepper = Stepper(assembly)
        self.scheduler = build_scheduler(self.stepper.optimizer, config.schedule, self.length, self.higher_is_better)
        self.average = WeightAverage(assembly.model, config.train.ema) if config.train.ema else None
        self.progress = Progress()
        needs = {"train.patience": config.train.patience, "The plateau schedule": self.scheduler.needs_validation}
        for what, needs_validation in needs.items():
            if needs_validation and not self.validates:
                raise Refused(f"{located(what, config.origins)} needs a validation split, and this data has none.")

    def scored_weights(self) -> AbstractContextManager[None]:
        """The model with the weights that evaluation scores."""
        return self.average.applied() if self.average else nullcontext()

    def state(self) -> Parts:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        for name, parameter in self.assembly.model.named_parameters():
            if not _is_finite(parameter.detach()):
                when = f"after step {self.progress.step}"
                raise Failed(f"The weights of {name} are not finite {when}. Try a lower optim.lr.")
        for name, buffer in self.assembly.model.named_buffers():
            if buffer.isnan().any() or ("running_" in name and buffer.isinf().any()):
                raise Failed(f"The buffer {name} is not finite after step {self.progress.step}.")
        return parts

    def restore(self, parts: Parts) -> None:
        for name, part in self._parts().items():
            try:
                if parts.get(name):
                    part.load_state_dict(parts[name])
            except (RuntimeError, ValueError, KeyError) as error:
                raise Refused(f"The checkpoint does not fit the {name} as it is now built: {error}") from None

    def _parts(self) -> dict[str, Any]:
        parts = {
            "progress": self.progress,
            "model": self.assembly.model,
            "ema": self.average,
            "optimizer": self.stepper.optimizer,
            "schedule": self.scheduler,
            "scaler": self.assembly.runner.scaler,
            "stepper": self.stepper,
            "task": self.assembly.task,
        }
        return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}


def monitor_direction(assembly: Assembly, monitor: str, mode: str, key: str = "train.monitor") -> bool:
    """Whether higher is better for a monitored metric, which must be one that validation gives."""
    metrics, where = assembly.task.metrics, located(key, assembly.config.origins)
    known = [f"val/{name}" for name in ("loss", *metrics)]
    if monitor not in known:
        raise Refused(f"{where}: {monitor} is not among the validation metrics. {suggest(monitor, known)}")
    if mode != "auto":
        return mode == "max"
    declared = getattr(metrics.get(monitor.removeprefix("val/")), "higher_is_better", None)
    direction = higher_is_better(monitor) if declared is None else declared
    if direction is None:
        raise Refused(f"{where}: is a higher {monitor} better? Set train.monitor_mode to max or min.")
    return direction


def _is_finite(tensor: torch.Tensor) -> bool:
    """A sum is many times faster to look at, and if that is finite then so is each value."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def _length(assembly: Assembly) -> Length:
    train, size = assembly.config.train, assembly.data.splits["train"].size
    if size is None:
        return Length(train.steps, train.epochs)
    per_epoch = math.ceil(size / assembly.config.data.batch_size)
    steps = train.steps or (train.epochs or 0) * per_epoch
    return Length(steps, math.ceil(steps / per_epoch))
