"""Load a source's data, and apply the keys that mean the same for every source: `data.limit` and `balanced` weights."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainer.data.loading.rows import RowSplit
from trainer.data.loading.streamed import SCANNED_SAMPLES, StreamedSplit
from trainer.data.source import Data, Epoch, Request, Source, Split, Step
from trainer.errors import Refused
from trainer.schema import Schema
from trainer.seeding import derive

T = TypeVar("T")


def load_data(source: Source, request: Request) -> Data:
    """The source's data, as a run is to see it."""
    config = request.config
    if config.ignore_index is not None:
        request = replace(request, ignore_index=config.ignore_index)
    data = source.load(replace(request, needs_classes=request.needs_classes or config.weights == "balanced"))
    splits = dict(data.splits)
    if any(name.startswith("val/") for name in splits):
        splits.pop("val", None)  # a validation set among the training files gives way to the named ones
    if config.limit:
        splits = {name: _limited(split, name, config.limit) for name, split in splits.items()}
    if config.weights == "balanced":
        splits["train"] = BalancedSplit(splits["train"], _class_weights(splits["train"], data.schema, request.seed))
    elif config.weights and getattr(splits["train"], "weights", None) is None:
        raise Refused(f"data.weights: this kind of data takes only `balanced`, not {config.weights!r}.")
    return replace(data, splits=splits)


def _limited(split: Split, name: str, limit: float) -> Split:
    """A fixed random part of the split, since files are often sorted by label. Of a stream, its start."""
    if isinstance(split, RowSplit):
        count = int(limit) if limit >= 1 else max(1, round(limit * len(split.rows)))
        if count >= len(split.rows):
            return split
        places = np.random.default_rng(derive("limit", name)).choice(len(split.rows), count, replace=False)
        return split.part(split.rows[np.sort(places)])
    if not isinstance(split, StreamedSplit):
        raise Refused(f"data.limit: a {type(split).__name__} cannot be cut short.")
    if limit >= 1:
        return split.limited(int(limit))
    if split.length is None:
        raise Refused(f"data.limit={limit} is a share, but {split.collator.key} has no length. Give a count.")
    return split.limited(max(1, round(limit * split.length)))


class BalancedSplit(Split):
    """A training split whose samples are weighted by their class."""

    def __init__(self, split: Split, class_weights: Tensor) -> None:
        self.split, self.class_weights = split, class_weights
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
        with closing(train.steps(Epoch(schema, _Alone(), batch_size=256, seed=seed))) as steps:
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


class _Alone:
    """The replicas of a pass that each makes by itself."""

    rank, size = 0, 1

    def scatter(self, batch: Any) -> Any:
        return batch

    def broadcast(self, value: Any, source: int | None = None) -> Any:
        return value

    def all_gather_object(self, value: Any) -> list[Any]:
        return [value]
