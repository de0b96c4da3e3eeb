"""A user's map-style Dataset as a split."""

import functools
import random
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trainer.data.batch import EMPTY, Batch, shares
from trainer.data.loading.datasets import DatasetSplit, Forking, Samples
from trainer.data.loading.order import Keys, keys_in_order
from trainer.data.loading.owned import OwnGenerators
from trainer.data.loading.rows import RowSplit
from trainer.data.loading.samples import Collator
from trainer.data.loading.stalls import reads
from trainer.data.source import Epoch, Step
from trainer.data.streams import pmap
from trainer.errors import portable
from trainer.seeding import derive, seed_everything


class IndexedSplit(DatasetSplit, RowSplit):
    """Each sample's random draws depend on the seed, the epoch and its index alone, so any process may read it.

    Seeding for each sample costs more than fetching a simple one. So a generator is seeded only once the dataset has
    been seen to draw from it, and the batch that showed this is read again.
    """

    def __init__(self, dataset: Any, collator: Collator, forking: Forking) -> None:
        super().__init__(dataset, collator, forking)
        self.rows = np.arange(len(dataset))
        self.size = None if collator.batched else len(self.rows)
        self.draws = False  # from the global generators
        self.generators = OwnGenerators()  # none until the dataset has been looked at
        self.makes_generators = False  # on its first read in a process

    def steps_per_epoch(self, batch_size: int) -> int | None:
        return len(self.rows) if self.collator.batched else super().steps_per_epoch(batch_size)

    def read_steps(self, epoch: Epoch) -> Generator[Step, None, None]:
        if self.collator.batched:  # the order is one of items, and the cursor counts those
            order = keys_in_order(len(self.rows), replace(epoch, batch_size=1, position=epoch.cursor or 0))
            load = functools.partial(self._ready_step, epoch)
        else:
            order = keys_in_order(len(self.rows), epoch)
            load = functools.partial(self._step, epoch)
        with closing(pmap(load, order, self.forking.workers(epoch), processes=True)) as steps:
            yield from steps

    def probe(self, count: int, seed: int) -> Samples:
        indices = self.spread(count)
        return self.fetch(indices, seed, 0), indices

    def spread(self, count: int) -> list[int]:
        """Up to `count` indices, evenly spaced from the first to the last."""
        places = np.linspace(0, len(self.rows) - 1, min(count, len(self.rows))).astype(int)
        return self.rows[places].tolist()

    def scan(self, group_size: int, seed: int) -> Iterator[Samples]:
        for start in range(0, len(self.rows), group_size):
            indices = self.rows[start : start + group_size].tolist()
            yield self.fetch(indices, seed, 0), indices

    def fetch(self, indices: Sequence[int], seed: int, epoch: int) -> list[Any]:
        """The samples as the dataset gives them."""
        with reads:
            if not (self.draws or self.generators.in_use):
                untouched = _first_draws()
                seed_everything(0)
                samples = [self._sample(index) for index in indices]
                if _next_draws() == untouched:
                    return samples
                self.draws = True
            return [self._sample(index, derive(seed, self.collator.key, epoch, index)) for index in indices]

    def _step(self, epoch: Epoch, keys: Keys) -> Step:
        rows = self.rows[keys.own]
        if not len(rows):
            return Step(EMPTY, keys.sizes, keys.last)
        batch = self._batch(rows.tolist(), epoch)
        batch.weight = self.weights_of(rows, epoch.dtype)
        return Step(batch, keys.sizes, keys.last)

    def _ready_step(self, epoch: Epoch, keys: Keys) -> Step:
        """Every replica reads the item, and keeps its share."""
        whole = self._batch(self.rows[keys.everyones].tolist(), epoch)
        ranges = shares(whole.size, epoch.replicas.size)
        sizes = [stop - start for start, stop in ranges]
        share = whole.rows(*ranges[epoch.replicas.rank]) if sizes[epoch.replicas.rank] else EMPTY
        return Step(share, sizes, keys.last, cursor=keys.position + 1)

    def _batch(self, indices: list[int], epoch: Epoch) -> Batch:
        if self.makes_generators:
            self.fetch(indices[:1], epoch.seed, epoch.number)
            self.generators, self.makes_generators = OwnGenerators((self.dataset, self.collator.function)), False
        while True:
            unused = self.generators.unused_states()
            samples = self.fetch(indices, epoch.seed, epoch.number)
            self._seed(derive(epoch.seed, "collate", epoch.number, indices[0]))
            batch = self.collator.conform(samples, indices, epoch.schema, epoch.dtype)
            if not self.generators.note_draws(unused):
                return batch

    def _sample(self, index: int, seed: int | None = None) -> Any:
        if seed is not None:
            self._seed(seed)
        reads.begin(self.collator.key, index)
        try:
            return self.dataset[index]
        except Exception as error:
            raise portable(error, f"Sample {index} of {self.collator.key} failed: ") from None

    def _seed(self, seed: int) -> None:
        seed_everything(seed)
        self.generators.seed_those_in_use(seed)


@functools.cache
def _first_draws() -> tuple[float, float, float]:
    seed_everything(0)
    return _next_draws()


def _next_draws() -> tuple[float, float, float]:
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()
