"""Where a run stands: its position, its best evaluation so far, and the losses not yet logged."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from trainer.data.source import Step
from trainer.errors import Failed


@dataclass
class Progress:
    step: int = 0  # steps taken
    epoch: int = 0  # epochs completed
    position: int = 0  # samples consumed in the current epoch, over all replicas
    cursor: Any = None
    best_step: int | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    evaluations_since_best: int = 0
    unlogged_loss: float = 0.0
    unlogged_count: float = 0.0
    log_length: int = 0  # bytes of metrics.jsonl
    time: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("train", "data", "evaluate", "save"), 0.0))

    def __post_init__(self) -> None:
        self._unread: list[tuple[Tensor, Tensor | float]] = []

    def advance(self, step: Step, loss: Tensor, count: Tensor | float) -> None:
        self.step += 1
        self._unread.append((loss, count))  # left on the device, which is only read to log or to save
        if step.last:
            self.epoch, self.position, self.cursor = self.epoch + 1, 0, None
        else:
            self.position, self.cursor = self.position + step.size, step.cursor

    def read_losses(self) -> None:
        """Add up the losses since the last call, and fail at the first that is not finite."""
        unread, self._unread = self._unread, []
        for number, (loss, count) in enumerate(unread, start=self.step - len(unread) + 1):
            if not math.isfinite(value := float(loss)):
                raise Failed(f"The loss became {value} at step {number}. Try a lower optim.lr, or train.clip_norm=1.")
            self.unlogged_loss += value
            self.unlogged_count += float(count)

    def take_mean_loss(self) -> float:
        """The mean training loss since this was last called."""
        self.read_losses()
        mean = self.unlogged_loss / (self.unlogged_count or 1)
        self.unlogged_loss = self.unlogged_count = 0.0
        return mean

    def judge(self, metrics: dict[str, float], monitor: str, higher_is_better: bool) -> bool:
        """Note an evaluation, and return whether it is the best so far. NaN never is."""
        value, best = metrics[monitor], self.best_metrics.get(monitor)
        improved = math.isfinite(value) and (best is None or (value > best if higher_is_better else value < best))
        if improved:
            self.best_step, self.best_metrics = self.step, metrics
        self.evaluations_since_best = 0 if improved else self.evaluations_since_best + 1
        return improved

    def state_dict(self) -> dict[str, Any]:
        self.read_losses()
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
