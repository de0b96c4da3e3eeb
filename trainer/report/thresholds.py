"""What a classifier's probabilities are worth: ROC, precision and recall at each threshold, and calibration."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
_CALIBRATION_BINS, _LEAST_PER_BIN = 10, 15


@dataclass(frozen=True)
class Ranking:
    """For each distinct probability from the highest down, the counts if it were the threshold."""

    thresholds: Floats
    true_positives: NDArray[np.int64]
    false_positives: NDArray[np.int64]

    @classmethod
    def of(cls, probabilities: Floats, is_positive: NDArray[np.bool_]) -> "Ranking":
        order = np.argsort(-probabilities, kind="stable")
        last_of_ties = np.flatnonzero(np.append(np.diff(probabilities[order]) != 0, True))
        true_positives = np.cumsum(is_positive[order].astype(np.int64))[last_of_ties]
        return cls(probabilities[order][last_of_ties], true_positives, 1 + last_of_ties - true_positives)

    @property
    def has_both_outcomes(self) -> bool:
        return bool(self.true_positives[-1] and self.false_positives[-1])

    @property
    def recall(self) -> Floats:
        return self.true_positives / self.true_positives[-1]

    @property
    def precision(self) -> Floats:
        return self.true_positives / (self.true_positives + self.false_positives)

    def roc(self) -> tuple[Floats, Floats]:
        """The false and the true positive rates."""
        return np.append(0, self.false_positives / self.false_positives[-1]), np.append(0, self.recall)

    def area_under_roc(self) -> float:
        false_rate, true_rate = self.roc()
        return float(np.diff(false_rate) @ (true_rate[1:] + true_rate[:-1]) / 2)

    def average_precision(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ self.precision)

    def counts_at(self, threshold: float) -> tuple[int, int]:
        """The true and the false positives among the probabilities that reach the threshold."""
        reached = int((self.thresholds >= threshold).sum())
        return (int(self.true_positives[reached - 1]), int(self.false_positives[reached - 1])) if reached else (0, 0)


def calibration(probabilities: Floats, is_positive: NDArray[np.bool_]) -> tuple[list[float], list[float]]:
    """The mean probability and the share of positives, in bins that hold about equally many samples."""
    count = int(np.clip(len(probabilities) // _LEAST_PER_BIN, 1, _CALIBRATION_BINS))
    edges = np.quantile(probabilities, np.linspace(0, 1, count + 1)[1:-1])
    bins = np.searchsorted(edges, probabilities)
    by_bin = [bins == index for index in np.unique(bins)]
    return [probabilities[rows].mean() for rows in by_bin], [is_positive[rows].mean() for rows in by_bin]
