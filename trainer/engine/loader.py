"""A run's data, as steps for this replica."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch

from trainer.config.settings import DataConfig
from trainer.data.batch import Batch
from trainer.data.source import Data, Epoch, Step
from trainer.errors import Refused
from trainer.runner.group import Group
from trainer.runner.runner import Runner

DROP_LAST_ADVICE = "If the model needs every batch full, set data.drop_last=true."
_READY_BATCHES_TRIED = 8  # since the first may hold too few samples to show how the model treats several


@dataclass(frozen=True)
class Loader:
    data: Data
    config: DataConfig
    seed: int
    runner: Runner

    @property
    def validation_splits(self) -> list[str]:
        """`val`, or `val/NAME` for each of several sets."""
        return [name for name in self.data.splits if name.partition("/")[0] == "val"]

    @property
    def has_ready_batches(self) -> bool:
        """Whether the dataset makes its own batches, so that `data.batch_size` says nothing of them."""
        return bool(self.config.component.args.get("batched"))

    @property
    def short_batch_size(self) -> int:
        """The samples in the short batch that ends a training epoch; 0 if none is known to."""
        return 0 if self.config.drop_last else (self.data.splits["train"].size or 0) % self.config.batch_size

    def training_steps(self, number: int, position: int = 0, **fields: Any) -> Generator[Step, None, None]:
        """The steps of an epoch, from the sample at `position` on."""
        steps = self.steps("train", training=True, number=number, position=position, **fields)
        if not self.config.drop_last:
            return steps
        return _full_batches(steps, (self.data.splits["train"].size or 0) - position, self.config.batch_size)

    def steps(self, split: str, **position: Any) -> Generator[Step, None, None]:
        """One pass over a split. `position` gives the fields of `Epoch` that differ from a plain evaluation's."""
        config, runner = self.config, self.runner
        usual: Any = {"batch_size": config.batch_size, "workers": config.workers, "memory_limit": config.memory_limit}
        place = {"replicas": runner.group, "dtype": runner.dtype, "device": runner.device}
        epoch = Epoch(self.data.schema, seed=self.seed, **(usual | place | position))
        return self.data.splits[split].steps(epoch)

    def first_batch(self, split: str, size: int) -> Batch:
        """At most `size` samples from the start of a split, on the device, read by this replica alone."""
        augmented = split == "train" and self.data.splits[split].augments
        alone: Any = {"replicas": Group(), "workers": 0, "device": torch.device("cpu")}

        def read() -> Batch | None:
            with closing(self.steps(split, batch_size=size, training=augmented, **alone)) as steps:
                batches = []
                for step in islice(steps, _READY_BATCHES_TRIED):
                    batches.append(step.batch.head(size))
                    if step.size >= size:
                        break
                return max(batches, key=lambda batch: batch.size, default=None)

        batch = self.data.splits[split].without_trace(read)
        if batch is None:
            raise Refused(f"data.{split} has no samples the second time it is read. Its __iter__ must start afresh.")
        return self.runner.place(batch)


def steps_per_epoch(data: Data, config: DataConfig) -> int | None:
    """How many steps a training epoch has; None where the length is unknown."""
    train = data.splits["train"]
    if not config.drop_last:
        return train.steps_per_epoch(config.batch_size)
    if train.size is None:
        raise Refused("data.drop_last needs a count of the samples. Ready batches and streams can drop their own.")
    if train.size < config.batch_size:
        raise Refused(f"data.drop_last leaves none of the {train.size:,} training samples. Lower data.batch_size.")
    return train.size // config.batch_size


def _full_batches(steps: Generator[Step, None, None], samples: int, batch_size: int) -> Generator[Step, None, None]:
    """The steps up to the last full batch of this many samples."""
    with closing(steps):
        for step in steps:
            samples -= step.size
            if samples < batch_size:
                yield replace(step, last=True)
                return
            yield step
