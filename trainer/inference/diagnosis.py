"""Where a trained model goes wrong, sample by sample."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy

from trainer.data.batch import leaves
from trainer.engine.loader import Loader
from trainer.engine.objective import Objective
from trainer.tasks.classification import Classification
from trainer.tasks.regression import Regression

_WORST = 12


@dataclass
class Example:
    position: int  # within the split
    actual: Any
    predicted: Any
    badness: float  # the loss for a class, the absolute error for a value
    input: Any


@dataclass
class Diagnosis:
    split: str
    classes: tuple[int | str, ...] | None
    actual: NDArray[Any]
    predicted: NDArray[Any]
    worst: list[Example]


@torch.no_grad()
def diagnose(objective: Objective, loader: Loader) -> Diagnosis | None:
    """On the validation split, or else the test split. None for a task whose errors are not classes or values."""
    task, split = objective.task, next((name for name in ("val", "test") if name in loader.data.splits), None)
    if split is None or not isinstance(task, Classification | Regression):
        return None
    classes = task.classes if isinstance(task, Classification) else None
    actual, predicted, worst, position = [], [], [], 0
    with closing(loader.steps(split)) as steps:
        for step in steps:
            batch = step.batch
            output, target = task.compared(objective.output(batch), batch)
            guess = output.argmax(1) if classes else output
            badness = cross_entropy(output, target, reduction="none") if classes else (output - target).abs()
            actual.append(target.flatten())
            predicted.append(guess.flatten())
            if len(target) == batch.size:  # and not one row for each token or pixel
                first_input = next(leaves(batch.input))
                scores, rows = badness.reshape(batch.size, -1).mean(1).topk(min(_WORST, batch.size))
                for score, row in zip(scores.tolist(), rows.tolist(), strict=True):
                    outcome = target[row].tolist(), guess[row].tolist()
                    worst.append(Example(position + row, *outcome, score, first_input[row]))
                worst = sorted(worst, key=lambda each: -each.badness)[:_WORST]
            position += batch.size
    return Diagnosis(split, classes, np.concatenate(actual), np.concatenate(predicted), worst)
