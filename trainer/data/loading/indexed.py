"""A user's map-style Dataset as a split."""

import copy
import functools
import random
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch

from trainer.data.batch import EMPTY
from trainer.data.loading.order import Keys, Rows, keys_in_order
from trainer.data.loading.samples import Collator
from trainer.data.source import Epoch, Split, Step
from trainer.data.streams import pmap
from trainer.errors import portable
from trainer.processes import cores
from trainer.seeding import derive, seed_everything

# Handing a batch from one process to another costs about a millisecond, and starting the workers about fifty.
_SLOW_BATCH_SECONDS, _SLOW_EPOCH_SECONDS = 0.004, 0.5
_MOST_AUTO_WORKERS = 8


class IndexedSplit(Split):
    size: int

    def __init__(self, dataset: Any, collator: Collator) -> None:
        self.dataset = dataset
        self.collator = collator
        self.rows: Rows = np.arange(len(dataset))
        self.size = len(self.rows)
        self.draws = False  # whether the dataset has been seen to use a global generator
        self.fetched, self.seconds = 0, 0.0  # in all, since any one batch may have been held up

    def part(self, rows: Rows) -> "IndexedSplit":
        part = copy.copy(self)
        part.rows, part.size = rows, len(rows)
        return part

    def steps(self, epoch: Epoch) -> Generator[Step, None, None]:
        def load(keys: Keys) -> Step:
            indices = self.rows[keys.own].tolist()
            if not indices:
                return Step(EMPTY, keys.sizes, keys.last)
            samples = self.fetch(indices, epoch.seed, epoch.number)
            seed_everything(derive(epoch.seed, "collate", epoch.number, indices[0]))
            return Step(self.collator.conform(samples, indices, epoch.schema, epoch.dtype), keys.sizes, keys.last)

        with closing(pmap(load, keys_in_order(self.size, epoch), self._workers(epoch), processes=True)) as steps:
            yield from steps

    def fetch(self, indices: Sequence[int], seed: int, epoch: int) -> list[Any]:
        """The samples, each with random draws that depend on the seed, the epoch and its index alone.

        Seeding for each sample costs more than fetching a simple one, so it starts once the dataset is seen to draw.
        """
        started = time.perf_counter()
        if not self.draws:
            untouched = _first_draws()
            seed_everything(0)
            samples = [self._sample(index) for index in indices]
            self.draws = _next_draws() != untouched
        if self.draws:
            samples = [self._sample(index, derive(seed, self.collator.key, epoch, index)) for index in indices]
        self.fetched, self.seconds = self.fetched + len(indices), self.seconds + time.perf_counter() - started
        return samples

    def _sample(self, index: int, seed: int | None = None) -> Any:
        if seed is not None:
            seed_everything(seed)
        try:
            return self.dataset[index]
        except Exception as error:
            raise portable(error, f"Sample {index} of {self.collator.key} failed: ") from None

    def _workers(self, epoch: Epoch) -> int:
        if epoch.workers != "auto":
            return epoch.workers
        seconds = self.seconds / max(1, self.fetched) / epoch.replicas.size
        if seconds * epoch.batch_size < _SLOW_BATCH_SECONDS or seconds * self.size < _SLOW_EPOCH_SECONDS:
            return 0
        return max(1, min(_MOST_AUTO_WORKERS, cores() // epoch.replicas.size))


@functools.cache
def _first_draws() -> tuple[float, float, float]:
    seed_everything(0)
    return _next_draws()


def _next_draws() -> tuple[float, float, float]:
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()
