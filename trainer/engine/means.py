"""Named means over steps or batches, and over the replicas: losses, their terms, and whatever users log."""

import math
from typing import Any

from torch import Tensor

from trainer.runner.group import Group


class RunningMeans:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.sums: dict[str, list[float]] = {}  # a total and a count for each name
        self._unread: list[tuple[int, str, Any, Any]] = []

    def add(self, step: int, name: str, total: Tensor | float, count: Tensor | float) -> None:
        """Note this replica's part. Values on a GPU stay there until they are read, so that the host never waits."""
        self._unread.append((step, name, _held(total), _held(count)))

    def read(self) -> tuple[int, float] | None:
        """Add up what all replicas have noted, and return the step and value of the first loss that is not finite."""
        own = [(step, name, float(total), float(count)) for step, name, total, count in self._unread]
        self._unread = []
        noted = [entry for entries in self.group.all_gather_object(own) for entry in entries]
        first_bad = None
        # In order of step, so that the rounding does not depend on when a run was saved.
        for step, name, total, count in sorted(noted, key=lambda entry: entry[0]):
            sums = self.sums.setdefault(name, [0.0, 0.0])
            sums[0] += total
            sums[1] += count
            if first_bad is None and name.rpartition("/")[2] == "loss" and not math.isfinite(total):
                first_bad = step, total
        return first_bad

    def take(self, if_uncounted: float) -> dict[str, float]:
        """The means of what has been read, after which they start afresh."""
        sums, self.sums = self.sums, {}
        return {name: total / count if count else if_uncounted for name, (total, count) in sums.items()}

    def state_dict(self) -> dict[str, list[float]]:
        return self.sums

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self.sums = state


def qualified(phase: str | None, name: str) -> str:
    return f"{phase}/{name}" if phase else name


def _held(value: Tensor | float) -> Tensor | float:
    if not isinstance(value, Tensor):
        return value
    # Many small tensors that outlive their batches would pin the freed heap around them, and it would grow.
    return value.item() if value.is_cpu else value.detach()
