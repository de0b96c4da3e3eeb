"""Learning-rate schedules: a factor on the optimizer's rate, as a function of the step."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from trainer.config.settings import Count, Fraction, Index, NonNegative, Positive


class Schedule(ABC):
    needs_length: ClassVar[bool] = True

    @abstractmethod
    def __call__(self, step: int, total: int) -> float:
        """`step` counts from zero after the warm-up, and `total` is the number of such steps."""


@dataclass
class Constant(Schedule):
    needs_length = False

    def __call__(self, step: int, total: int) -> float:
        return 1.0


@dataclass
class Linear(Schedule):
    final: NonNegative = 0.0

    def __call__(self, step: int, total: int) -> float:
        return 1 + (self.final - 1) * step / total


@dataclass
class Cosine(Schedule):
    final: NonNegative = 0.0

    def __call__(self, step: int, total: int) -> float:
        return _half_cosine(1, self.final, step / total)


@dataclass
class OneCycle(Schedule):
    """From `start` up to the full rate over the share `rise` of the run, then down to `final`."""

    rise: Fraction = 0.3
    start: NonNegative = 0.04
    final: NonNegative = 0.0

    def __call__(self, step: int, total: int) -> float:
        done = step / total
        if done < self.rise:
            return _half_cosine(self.start, 1, done / self.rise)
        return _half_cosine(1, self.final, (done - self.rise) / (1 - self.rise))


@dataclass
class Step(Schedule):
    every: Count = 10
    factor: Positive = 0.1

    needs_length = False

    def __call__(self, step: int, total: int) -> float:
        return self.factor ** (step // self.every)


@dataclass
class Plateau(Schedule):
    """Cuts the rate whenever `train.monitor` has gone more than `patience` evaluations without a new best."""

    patience: Index = 2
    factor: Positive = 0.1
    floor: NonNegative = 0.0

    needs_length = False

    def __post_init__(self) -> None:
        self.cuts = self.waited = 0

    def __call__(self, step: int, total: int) -> float:
        return max(self.factor**self.cuts, self.floor)

    def observe(self, improved: bool) -> None:
        self.waited = 0 if improved else self.waited + 1
        if self.waited > self.patience:
            self.cuts, self.waited = self.cuts + 1, 0

    def state_dict(self) -> dict[str, int]:
        return {"cuts": self.cuts, "waited": self.waited}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.cuts, self.waited = state["cuts"], state["waited"]


def _half_cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2
