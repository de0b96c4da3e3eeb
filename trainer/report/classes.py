"""The sections about a classifier: which classes it confuses, and what its probabilities are worth."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.report.section import Section
from trainer.report.thresholds import Floats, Ranking, calibration

Classes = Sequence[int | str]
_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
_MOST_CURVES, _MOST_LISTED = 8, 30


def confusion(section: Section, classes: Classes, actual: NDArray[Any], predicted: NDArray[Any]) -> None:
    """Add the confusion matrix, and the precision and recall of the commonest classes."""
    section.plots.confusion(classes, actual, predicted)
    counts, guesses, hits = (
        np.bincount(labels, minlength=len(classes)) for labels in (actual, predicted, actual[actual == predicted])
    )
    section.rows = [
        {
            "class": classes[index],
            "samples": f"{counts[index]:,}",
            "precision": _share(hits[index], guesses[index]),
            "recall": _share(hits[index], counts[index]),
        }
        for index in _commonest(counts[: len(classes)], _MOST_LISTED)
    ]


def probabilities(classes: Classes, given: Floats, holds: NDArray[np.bool_], is_multi_label: bool) -> Section:
    """`given` and `holds` have a row for each sample and a column for each class."""
    is_binary = len(classes) == 2 and not is_multi_label
    shown = [1] if is_binary else _commonest(holds.sum(0), _MOST_CURVES)
    rankings = {classes[index]: Ranking.of(given[:, index], holds[:, index]) for index in shown}
    rankings = {name: ranking for name, ranking in rankings.items() if ranking.has_both_outcomes}
    section = Section("Probabilities and thresholds")
    if rankings:
        rocs = {f"{name}: area {ranking.area_under_roc():.3f}": ranking.roc() for name, ranking in rankings.items()}
        section.plots.shares("ROC", rocs, "false positive rate", "true positive rate", diagonal=True)
        curves = {
            f"{name}: average {ranking.average_precision():.3f}": (ranking.recall, ranking.precision)
            for name, ranking in rankings.items()
        }
        section.plots.shares("Precision and recall", curves, "recall", "precision")

    if is_binary:
        label, scores, is_right = str(classes[1]), given[:, 1], holds[:, 1]
        section.text = f"A sample is flagged as {label} if its probability of that reaches the threshold."
    elif is_multi_label:
        label, scores, is_right = "all labels", given.ravel(), holds.ravel()
        section.text = "A label is flagged if its probability reaches the threshold. The table counts all labels."
    else:
        label, scores, is_right = "the likeliest class", given.max(1), holds[np.arange(len(given)), given.argmax(1)]
        section.text = "A sample is flagged as its likeliest class if that reaches the threshold. Each ROC and "
        section.text += "precision curve is of one class against the rest."
    section.text += " Where calibration follows the diagonal, a probability can be taken at its word."
    calibrated = {label: calibration(scores, is_right)}
    section.plots.shares("Calibration", calibrated, "predicted probability", "share that was right", diagonal=True)

    ranking, positives = Ranking.of(scores, is_right), holds[:, 1].sum() if is_binary else holds.sum()
    for threshold in _THRESHOLDS:
        hits, false_alarms = ranking.counts_at(threshold)
        section.rows.append(
            {
                "threshold": threshold,
                "flagged": f"{hits + false_alarms:,}",
                "wrongly": f"{false_alarms:,}",
                "precision": _share(hits, hits + false_alarms),
                "recall": _share(hits, positives),
            }
        )
    return section


def _commonest(counts: NDArray[Any], most: int) -> list[int]:
    return sorted(np.argsort(-counts, kind="stable")[:most].tolist())


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"
