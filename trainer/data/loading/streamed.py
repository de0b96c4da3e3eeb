"""A user's IterableDataset as a split: read by one reader for all replicas or, if it shards itself, by each."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

from trainer.data.batch import EMPTY, Batch, shares
from trainer.data.loading.datasets import DatasetSplit, Forking, Samples
from trainer.data.loading.owned import OwnGenerators
from trainer.data.loading.samples import Collator
from trainer.data.loading.stalls import reads
from trainer.data.source import Epoch, Step
from trainer.data.streams import Stream, interleave, prefetch
from trainer.errors import Refused, TrainerError, portable
from trainer.seeding import derive, seed_everything
from trainer.torch_internals import as_worker, without_process_group

SCANNED_SAMPLES, SCANNED_BATCHES = 10_000, 200  # how much of a stream is read to learn its labels
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")


@contextmanager
def unaware_of_ranks() -> Iterator[None]:
    """Hide the process group, so that a dataset which would shard itself gives all its samples."""
    variables = {name: os.environ.pop(name) for name in _RANK_VARIABLES if name in os.environ}
    try:
        with without_process_group():
            yield
    finally:
        os.environ.update(variables)


@dataclass
class _Read:
    """A batch from one reader, and the mark from which that reader goes on after it."""

    reader: int
    batch: Batch
    mark: dict[str, Any]  # `samples` read, the dataset's `state`, and whether the reader is `done`


class StreamedSplit(DatasetSplit):
    """`dataset` was built unaware of ranks. For one that shards itself, `build_shard` builds this replica's copy."""

    def __init__(
        self, dataset: Any, collator: Collator, forking: Forking, build_shard: Callable[[], Any] | None = None
    ) -> None:
        super().__init__(dataset, collator, forking)
        self.build_shard = build_shard
        self.sharded = build_shard is not None
        self.is_stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self.first_state = self._state(dataset)
        self.length = None if self.sharded else _length(dataset)  # in items, which are samples or ready batches
        self.limit: int | None = None
        self.size = None if collator.batched else self.length

    def limited(self, count: int) -> "StreamedSplit":
        """The first `count` items of each epoch."""
        part = copy.copy(self)
        part.limit = count
        part.length = self.length and min(count, self.length)
        part.size = self.size and part.length
        return part

    def steps_per_epoch(self, batch_size: int) -> int | None:
        return self.length if self.collator.batched else super().steps_per_epoch(batch_size)

    def read_steps(self, epoch: Epoch) -> Stream[Step]:
        if self.build_shard and epoch.replicas.size > 1:
            self.dataset, self.build_shard = self.build_shard(), None
            self.first_state = self._state(self.dataset)
        return self._sharded_steps(epoch) if self.sharded else self._scattered_steps(epoch)

    def probe(self, count: int, seed: int) -> Samples:
        return next(self._from_the_start(count, count, seed), ([], []))

    def scan(self, group_size: int, seed: int) -> Iterator[Samples]:
        return self._from_the_start(SCANNED_BATCHES if self.collator.batched else SCANNED_SAMPLES, group_size, seed)

    def _from_the_start(self, count: int, group_size: int, seed: int) -> Iterator[Samples]:
        seed_everything(seed)
        with closing(self._samples(self._fresh(self.first_state, 0), 0)) as samples:
            for start in range(0, count, group_size):
                with reads:
                    group = list(islice(samples, min(group_size, count - start)))
                if not group:
                    return
                yield group, range(start, start + len(group))

    def _scattered_steps(self, epoch: Epoch) -> Stream[Step]:
        """Rank 0 reads each batch and deals it out."""
        replicas = epoch.replicas
        ahead = 0 if epoch.workers in (0, "auto") else 2
        reader = self._read(epoch, epoch.cursor, epoch.batch_size, self.limit)
        with closing(prefetch(reader, ahead, process=True)) as batches:
            last = False
            while not last:
                read = next(batches, None) if replicas.rank == 0 else None
                size, cursor = replicas.broadcast((read.batch.size, read.mark) if read else (0, None), source=0)
                if not size:
                    return
                sizes = [stop - start for start, stop in shares(size, replicas.size)]
                last = cursor["done"]
                inputs, target = replicas.scatter(read and (read.batch.input, read.batch.target))
                yield Step(Batch(inputs, target, sizes[replicas.rank]), sizes, last, cursor)

    def _sharded_steps(self, epoch: Epoch) -> Stream[Step]:
        """Each replica takes its part of a batch from its own readers, in turn."""
        replicas = epoch.replicas
        workers = 0 if epoch.workers == "auto" else epoch.workers
        if epoch.batch_size < replicas.size and not self.collator.batched:
            raise Refused(f"With data.sharded, data.batch_size must be at least the {replicas.size} replicas.")
        cursor = _own_cursor(epoch, readers=max(1, workers))
        marks = cursor["marks"]
        batch_size = _share(epoch.batch_size, replicas.size, replicas.rank)
        streams = []
        for offset in range(len(marks)):
            reader = (cursor["turn"] + offset) % len(marks)
            shard = reader * replicas.size + replicas.rank
            limit = self.limit and _share(self.limit, replicas.size * len(marks), shard)
            stream = self._read(epoch, marks[reader], batch_size, limit, reader, workers)
            streams.append(prefetch(stream, 2 if workers else 0, process=True))
        with closing(interleave(streams)) as batches:
            upcoming, last = next(batches, None), False
            while not last:
                read, upcoming = upcoming, next(batches, None)
                if read:
                    marks = [read.mark if reader == read.reader else mark for reader, mark in enumerate(marks)]
                    cursor = {"turn": read.reader + 1, "marks": marks}
                batch = read.batch if read else EMPTY
                reports = replicas.all_gather_object((batch.size, bool(upcoming), cursor))
                sizes, have_more, cursors = zip(*reports, strict=True)
                last = not any(have_more)
                if sum(sizes):
                    yield Step(batch, list(sizes), last, list(cursors))

    def _read(
        self, epoch: Epoch, mark: Any, batch_size: int, limit: int | None, reader: int = 0, workers: int = 0
    ) -> Stream[_Read]:
        """One reader's batches after `mark`. Each is held until the next is read, to know whether it is the last."""
        mark = mark or {"samples": 0, "state": self.first_state, "done": False}
        if mark["done"]:
            return
        place = (epoch.seed, self.collator.key, epoch.number, epoch.replicas.rank, reader)
        dataset, generators, generator_states = self._start(epoch, mark)
        position = mark["samples"] if self.is_stateful else 0
        samples = islice(self._samples(dataset, position), None if limit is None else limit - position)
        held = None
        while True:
            seed_everything(derive(*place, position))
            with (
                nullcontext() if self.sharded else unaware_of_ranks(),
                as_worker(reader, workers, derive(*place), dataset),
                generators.continuing(generator_states),
            ):
                with reads:
                    group = list(islice(samples, 1 if self.collator.batched else batch_size))
                indices = range(position, position + len(group))
                is_wanted = group and position >= mark["samples"]  # and not replayed on the way to the mark
                batch = self.collator.conform(group, indices, epoch.schema, epoch.dtype) if is_wanted else None
                position += len(group)
                after = {"samples": position, "state": self._state(dataset), "done": not group}
            if held:
                yield held if group else _Read(reader, held.batch, after)
            if not group:
                return
            held = _Read(reader, batch, after) if batch else None

    def _start(self, epoch: Epoch, mark: dict[str, Any]) -> tuple[Any, OwnGenerators, list[Any]]:
        """The dataset at the mark, its own generators, and the states that they are to draw on from.

        They are seeded once for the epoch and alike for all readers, which may have to agree on how to shuffle.
        """
        generators = OwnGenerators(self.dataset)
        states = generators.states()
        with generators.continuing(states):
            seed = derive(epoch.seed, self.collator.key, epoch.number)
            is_resumed = self.is_stateful and mark["samples"]
            if is_resumed:  # before the dataset's saved state is loaded, which may hold theirs
                generators.seed_all(seed, with_state=self.sharded)
            dataset = self._fresh(mark["state"], epoch.number)
            if not is_resumed:
                generators.seed_all(seed, with_state=self.sharded)
        return dataset, generators, states

    def _samples(self, dataset: Any, position: int) -> Stream[Any]:
        key = self.collator.key
        try:
            reads.begin(key, position)
            for sample in dataset:
                yield sample
                position += 1
                reads.begin(key, position)
        except TrainerError:
            raise
        except Exception as error:
            raise portable(error, f"Sample {position} of {key} failed: ") from None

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


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except TypeError:  # also from a DataLoader over a stream
        return None


def _share(total: int, parts: int, part: int) -> int:
    start, stop = shares(total, parts)[part]
    return stop - start


def _own_cursor(epoch: Epoch, readers: int) -> dict[str, Any]:
    """Where this replica's readers stand: whose `turn` it is, and the `marks` of all."""
    if not epoch.cursor:
        return {"turn": 0, "marks": [None] * readers}
    then, now = (len(epoch.cursor), len(epoch.cursor[0]["marks"])), (epoch.replicas.size, readers)
    if then != now:
        raise Refused(
            "With data.sharded=true, an epoch must end with the runner.replicas and data.workers it began with: "
            f"{then[0]} and {then[1]}, not {now[0]} and {now[1]}."
        )
    return epoch.cursor[epoch.replicas.rank]
