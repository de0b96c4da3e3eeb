"""A model's answers on held-out samples, beside the right ones."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional

from trainer.data.batch import Batch, concatenate, leaves, map_tensors
from trainer.data.source import Data
from trainer.engine.inference_loop import infer
from trainer.inference.predictor import Predictor
from trainer.tasks.classification import Classification
from trainer.tasks.multi_label import MultiLabel
from trainer.tasks.regression import Regression
from trainer.tasks.task import Task

WORST = 12
_MOST_VALUES = 20_000_000  # of the model's output that are kept. A larger split is judged by its start.


@dataclass
class Diagnosis:
    split: str
    predicted: Tensor  # logits, or values in the target's units; a row for each sample, or each token or pixel
    actual: Tensor
    samples: int
    worst: dict[int, Any]  # the input of the samples with the largest errors, by their place in the split, worst first


def can_diagnose(task: Task) -> bool:
    return isinstance(task, Classification | MultiLabel | Regression)


def held_out_split(data: Data) -> str | None:
    """The first validation split, or else the test split."""
    names = [name for name in data.splits if name.partition("/")[0] == "val"]
    return next(iter(names), "test" if "test" in data.splits else None)


def errors(task: Task, predicted: Tensor, actual: Tensor) -> Tensor:
    """For each row: the log loss of classes or labels, or the squared error of values."""
    if isinstance(task, Classification):
        return functional.cross_entropy(predicted, actual, reduction="none")
    if isinstance(task, MultiLabel):
        return functional.binary_cross_entropy_with_logits(predicted, actual, reduction="none").mean(1)
    return (predicted - actual).square().reshape(len(actual), -1).mean(1)


def diagnose(trained: Predictor, data: Data, split: str, most_values: float = _MOST_VALUES) -> Diagnosis:
    def compare(batch: Batch) -> tuple[Batch, Any]:
        compared = trained.task.compared(trained.objective.output(batch), batch)
        return batch, map_tensors(lambda tensor: tensor.detach().cpu(), compared)

    pairs, samples, values = [], 0, 0
    worst: list[tuple[float, int, Any]] = []
    has_row_for_each_sample = True
    with closing(trained.evaluator(data).loader.steps(split, batch_size=trained.batch_size)) as steps:
        for parts in infer(trained.objective, (step.batch for step in steps), compare, trained.micro_batch_size):
            for batch, (predicted, actual) in parts:
                has_row_for_each_sample &= len(actual) == batch.size
                if has_row_for_each_sample:
                    worst += _worst_of(batch, errors(trained.task, predicted, actual), samples)
                    worst = sorted(worst, key=lambda found: -found[0])[:WORST]
                pairs.append((predicted, actual))
                samples, values = samples + batch.size, values + predicted.numel()
            if values > most_values:
                break
    inputs = {place: sample for _, place, sample in worst} if has_row_for_each_sample else {}
    predicted, actual = concatenate(pairs)
    return Diagnosis(split, predicted, actual, samples, inputs)


def _worst_of(batch: Batch, row_errors: Tensor, first_place: int) -> list[tuple[float, int, Any]]:
    """The error, place and first input of a batch's worst samples."""
    largest, rows = row_errors.topk(min(WORST, batch.size))
    first_input = next(leaves(batch.input))
    samples = [map_tensors(lambda tensor: tensor.to("cpu", copy=True), first_input[row]) for row in rows.tolist()]
    return list(zip(largest.tolist(), (first_place + rows).tolist(), samples, strict=True))
