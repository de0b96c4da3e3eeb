"""Where a run stands: its position in the data, and its best evaluation so far."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from trainer.data.source import Step


@dataclass
class Progress:
    step: int = 0  # steps taken
    epoch: int = 0  # epochs completed
    position: int = 0  # samples consumed in the current epoch, over all replicas
    cursor: Any = None
    best_step: int | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    evaluations_since_best: int = 0
    pending_row: dict[str, float] | None = None  # this step's row of the log, if its evaluation was cut short
    stop_requested: bool = False  # by a callback
    micro_batch_size: int | None = None  # what `train.micro_batch_size=auto` has come down to
    log_length: int = 0  # bytes of metrics.jsonl
    time: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("train", "data", "evaluate", "save"), 0.0))

    def advance(self, step: Step) -> None:
        self.step += 1
        if step.last:
            self.epoch += 1
            self.position, self.cursor = 0, None
        else:
            self.position += step.size
            self.cursor = step.cursor

    def note_evaluation(self, metrics: dict[str, float], monitor: str, higher_is_better: bool) -> bool:
        """Return whether this evaluation is the best so far. NaN never is."""
        value, best = metrics.get(monitor, math.nan), self.best_metrics.get(monitor)
        improved = math.isfinite(value) and (best is None or (value > best if higher_is_better else value < best))
        if improved:
            self.best_step, self.best_metrics = self.step, metrics
        self.evaluations_since_best = 0 if improved else self.evaluations_since_best + 1
        return improved

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
