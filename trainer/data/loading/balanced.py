"""`data.weights=balanced`: every class counts the same in the loss."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

import torch
from torch import Tensor

from trainer.data.loading.streamed import SCANNED_SAMPLES
from trainer.data.source import Epoch, Replicas, Split, Step
from trainer.errors import Refused
from trainer.schema import Schema

T = TypeVar("T")


class BalancedSplit(Split):
    """A training split whose samples are weighted by their class."""

    def __init__(self, split: Split, schema: Schema, seed: int) -> None:
        self.split, self.class_weights = split, _class_weights(split, schema, seed)
        self.size, self.augments = split.size, split.augments

    def steps_per_epoch(self, batch_size: int) -> int | None:
        return self.split.steps_per_epoch(batch_size)

    def without_trace(self, read: Callable[[], T]) -> T:
        return self.split.without_trace(read)

    def steps(self, epoch: Epoch) -> Generator[Step, None, None]:
        assert epoch.schema.target
        class_weights, ignored = self.class_weights.to(epoch.dtype), epoch.schema.target.ignore_index
        with closing(self.split.steps(epoch)) as steps:
            for step in steps:
                if step.batch.size:
                    target = step.batch.target
                    class_weights = class_weights.to(target.device)
                    if target.is_floating_point():  # shares of each class, after mixup
                        step.batch.weight = target @ class_weights
                    else:
                        labels = target.reshape(-1)
                        step.batch.weight = class_weights[labels.clamp(0, len(class_weights) - 1)] * (labels != ignored)
                yield step


def _class_weights(train: Split, schema: Schema, seed: int) -> Tensor:
    """The weights that give each class the same total, and the samples a mean of 1."""
    target = schema.target
    if not (target and target.classes) or target.multi_label or target.numel != 1:
        advice = " For a label at each position, give the loss a `weight`." if target and target.classes else ""
        raise Refused(f"data.weights=balanced needs one class for each sample, but the target is {target}.{advice}")
    classes, ignored = len(target.classes), target.ignore_index

    def count() -> Tensor:
        counts = torch.zeros(classes, dtype=torch.float64)
        has_end, seen = train.steps_per_epoch(1) is not None, 0
        with closing(train.steps(Epoch(schema, Replicas(), batch_size=256, seed=seed))) as steps:
            for step in steps:
                labels = step.batch.target.reshape(-1).cpu()
                counts += labels[(labels != ignored) & (labels >= 0)].bincount(minlength=classes)
                seen += step.size
                if not has_end and seen >= SCANNED_SAMPLES:
                    break
        return counts

    counts = train.without_trace(count)
    present = counts[counts > 0]
    if not len(present):
        raise Refused("data.weights=balanced: no training sample has a class.")
    # A class that turns up late in a stream is taken to be as rare as the rarest seen.
    return present.mean() / counts.clamp(min=float(present.min()))
