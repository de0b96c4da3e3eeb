"""A run's data, as steps for this replica."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from trainer.config.settings import DataConfig
from trainer.data.batch import Batch
from trainer.data.source import Data, Epoch, Step
from trainer.errors import Refused
from trainer.runner.group import Group
from trainer.runner.runner import Runner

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
