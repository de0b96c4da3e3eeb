"""A user's IterableDataset as a split: read by one reader for all replicas or, if it shards itself, by each."""

import copy
import os
from collections.abc import Callable, Generator, Iterator, Sized
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch.distributed as dist
from torch.utils.data._utils import worker as torch_worker

from trainer.data.batch import EMPTY, Batch, shares
from trainer.data.loading.samples import Collator
from trainer.data.source import Epoch, Split, Step
from trainer.data.streams import Stream, buffered_collate, interleave, prefetch
from trainer.errors import Refused, TrainerError, portable
from trainer.seeding import derive, seed_everything

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")


@contextmanager
def unaware_of_ranks() -> Iterator[None]:
    """Hide the process group, so that a dataset which would shard itself gives all its samples."""
    world, variables = dist.group.WORLD, {name: os.environ.pop(name) for name in _RANK_VARIABLES if name in os.environ}
    dist.group.WORLD = None
    try:
        yield
    finally:
        dist.group.WORLD = world
        os.environ.update(variables)


@contextmanager
def _as_worker(info: Any) -> Iterator[None]:
    """Decide what `get_worker_info()` tells the dataset. torch offers no public way."""
    before, torch_worker._worker_info = torch_worker._worker_info, info
    try:
        yield
    finally:
        torch_worker._worker_info = before


@dataclass
class _Read:
    """A batch from one reader, and the mark from which that reader goes on after it."""

    reader: int
    batch: Batch
    mark: dict[str, Any]  # `samples` read, the dataset's `state`, and whether the reader is `done`


class StreamedSplit(Split):
    """`dataset` was built unaware of ranks. For one that shards itself, `build_shard` builds this replica's copy."""

    def __init__(self, dataset: Any, collator: Collator, build_shard: Callable[[], Any] | None = None) -> None:
        self.dataset = dataset
        self.collator = collator
        self.build_shard = build_shard
        self.sharded = build_shard is not None
        self.is_stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self.first_state = self._state(dataset)
        self.size = len(dataset) if isinstance(dataset, Sized) and not self.sharded else None

    def steps(self, epoch: Epoch) -> Generator[Step, None, None]:
        if self.build_shard and epoch.replicas.size > 1:
            self.dataset, self.build_shard = self.build_shard(), None
            self.first_state = self._state(self.dataset)
        return self._sharded_steps(epoch) if self.sharded else self._scattered_steps(epoch)

    def first_samples(self, count: int, seed: int) -> list[Any]:
        seed_everything(seed)
        return list(islice(self._samples(self._fresh(self.first_state, 0), 0), count))

    def _scattered_steps(self, epoch: Epoch) -> Stream[Step]:
        replicas = epoch.replicas
        in_background = epoch.workers not in (0, "auto")
        reads = prefetch(self._read(epoch, epoch.cursor, epoch.batch_size), 2 * in_background, process=True)
        with closing(reads):
            last = False
            while not last:
                read = next(reads, None) if replicas.rank == 0 else None
                size, cursor = replicas.broadcast((read.batch.size, read.mark) if read else (0, None), source=0)
                if not size:
                    return
                sizes, last = [stop - start for start, stop in shares(size, replicas.size)], cursor["done"]
                inputs, target = replicas.scatter(read and (read.batch.input, read.batch.target))
                yield Step(Batch(inputs, target, sizes[replicas.rank]), sizes, last, cursor)

    def _sharded_steps(self, epoch: Epoch) -> Stream[Step]:
        replicas, workers = epoch.replicas, 0 if epoch.workers == "auto" else epoch.workers
        start, stop = shares(epoch.batch_size, replicas.size)[replicas.rank]
        if epoch.batch_size < replicas.size:
            raise Refused(f"With data.sharded, data.batch_size must be at least the {replicas.size} replicas.")
        cursor = _own_cursor(epoch, readers=max(1, workers))
        marks = cursor["marks"]
        turns = [(cursor["turn"] + offset) % len(marks) for offset in range(len(marks))]
        streams = [
            prefetch(self._read(epoch, marks[reader], stop - start, reader, workers), 2 * bool(workers), process=True)
            for reader in turns
        ]
        with closing(interleave(streams)) as reads:
            upcoming, last = next(reads, None), False
            while not last:
                read, upcoming = upcoming, next(reads, None)
                if read:
                    marks = [read.mark if reader == read.reader else mark for reader, mark in enumerate(marks)]
                    cursor = {"turn": read.reader + 1, "marks": marks}
                batch = read.batch if read else EMPTY
                sizes, more, cursors = zip(
                    *replicas.all_gather_object((batch.size, bool(upcoming), cursor)), strict=True
                )
                last = not any(more)
                if sum(sizes):
                    yield Step(batch, list(sizes), last, list(cursors))

    def _read(self, epoch: Epoch, mark: Any, batch_size: int, reader: int = 0, workers: int = 0) -> Stream[_Read]:
        """One reader's batches after `mark`. Each is held until the next is read, to know whether it is the last."""
        mark = mark or {"samples": 0, "state": self.first_state, "done": False}
        if mark["done"]:
            return
        place = (epoch.seed, self.collator.key, epoch.number, epoch.replicas.rank, reader)
        dataset = self._fresh(mark["state"], epoch.number)
        info = torch_worker.WorkerInfo(id=reader, num_workers=workers, seed=derive(*place), dataset=dataset)
        position = mark["samples"] if self.is_stateful else 0

        def collate(samples: list[Any]) -> tuple[int, Batch]:
            if position < mark["samples"]:  # replaying up to the mark
                return len(samples), EMPTY
            names = range(position, position + len(samples))
            return len(samples), self.collator.conform(samples, names, epoch.schema, epoch.dtype)

        batches = buffered_collate(self._samples(dataset, position), batch_size, ahead=0, collate=collate)
        held = None
        while True:
            seed_everything(derive(*place, position))
            with nullcontext() if self.sharded else unaware_of_ranks(), _as_worker(info if workers else None):
                count, batch = next(batches, (0, EMPTY))
                position += count
                after = {"samples": position, "state": self._state(dataset), "done": not count}
            if held:
                yield held if count else _Read(reader, held.batch, after)
            if not count:
                return
            held = _Read(reader, batch, after) if batch.size else None

    def _samples(self, dataset: Any, position: int) -> Iterator[Any]:
        try:
            for sample in dataset:
                yield sample
                position += 1
        except TrainerError:
            raise
        except Exception as error:
            raise portable(error, f"Sample {position} of {self.collator.key} failed: ") from None

    def _fresh(self, state: Any, epoch: int) -> Any:
        """A copy to iterate, as a worker would get, so that results cannot depend on whether there are workers."""
        dataset = copy.copy(self.dataset)
        if self.is_stateful:
            dataset.load_state_dict(copy.deepcopy(state))
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        return dataset

    def _state(self, dataset: Any) -> Any:
        return copy.deepcopy(dataset.state_dict()) if self.is_stateful else None


def _own_cursor(epoch: Epoch, readers: int) -> dict[str, Any]:
    if not epoch.cursor:
        return {"turn": 0, "marks": [None] * readers}
    then, now = (len(epoch.cursor), len(epoch.cursor[0]["marks"])), (epoch.replicas.size, readers)
    if then != now:
        raise Refused(
            "With data.sharded=true, an epoch must end with the runner.replicas and data.workers it began with: "
            f"{then[0]} and {then[1]}, not {now[0]} and {now[1]}."
        )
    return epoch.cursor[epoch.replicas.rank]
