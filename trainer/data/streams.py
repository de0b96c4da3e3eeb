"""Small functions over iterables that compose into loaders.

Each keeps its items in a fixed order, looks ahead a bounded distance, raises an error where its item would have been,
and stops its workers when the stream is closed.
"""

import random
import reprlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import cycle, islice
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np
import torch

from trainer.data.batch import Padded, like
from trainer.data.loading import workers as worker_processes

T = TypeVar("T")
U = TypeVar("U")
Stream = Generator[T, None, None]

# Handing an item to another thread takes tens of microseconds, and so does each contest for the GIL.
_QUICK_SECONDS, _QUICK_BATCHES = 2e-4, 32

__all__ = ["buffered_collate", "collate", "interleave", "pmap", "prefetch", "shuffle"]


def pmap(
    function: Callable[[T], U], items: Iterable[T], workers: int, ahead: int | None = None, processes: bool = False
) -> Stream[U]:
    """`map` on a pool, with results in order and at most `ahead` items (twice the workers) taken early.

    Threads suit work that releases the GIL; `processes=True` suits the rest. With no workers it runs inline.
    """

    def apply(numbered: tuple[int, T]) -> U:
        try:
            return function(numbered[1])
        except Exception as error:
            error.add_note(f"while processing item {numbered[0]}: {reprlib.repr(numbered[1])}")
            raise

    failures: list[Exception] = []

    def numbered_until_failure(source: Iterator[T]) -> Iterator[tuple[int, T]]:
        try:
            yield from enumerate(source)
        except Exception as error:  # held back until the items before it are out
            failures.append(error)

    with _opened(items) as source:
        numbered = numbered_until_failure(source)
        if workers == 0:
            yield from map(apply, numbered)
        else:
            on_pool = worker_processes.mapped if processes else _on_threads
            yield from on_pool(apply, numbered, workers, ahead or 2 * workers)
    if failures:
        raise failures[0]


def prefetch(stream: Iterable[T], ahead: int = 2, process: bool = False) -> Stream[T]:
    """Run a lazy stream, and every stage behind it, up to `ahead` items early on a thread or in a process."""
    if ahead == 0:
        yield from stream
    elif process:
        yield from worker_processes.streamed(stream, ahead)
    else:
        yield from _on_one_thread(stream, ahead)


def collate(samples: Sequence[Any]) -> Any:
    """Stack samples into one nested batch. A field whose first dimension varies becomes a `Padded`."""
    first = samples[0]
    if isinstance(first, torch.Tensor):
        with suppress(RuntimeError, TypeError):  # from shapes or types that differ
            return torch.stack(list(samples))
    if isinstance(first, tuple):
        return like(first, [collate(column) for column in zip(*samples, strict=True)])
    if isinstance(first, int | float | np.number | np.bool_):
        return _collate_numbers(samples)
    if isinstance(first, Mapping):
        if any(sample.keys() != first.keys() for sample in samples):
            raise ValueError(f"the samples do not all have the keys {list(first)}")
        return {name: collate([sample[name] for sample in samples]) for name in first}
    if not isinstance(first, torch.Tensor | np.ndarray | list) or _holds_text(first):
        return list(samples)
    if isinstance(first, np.ndarray) and all(getattr(sample, "shape", None) == first.shape for sample in samples):
        return torch.from_numpy(np.array(samples))
    tensors = [sample if isinstance(sample, torch.Tensor) else _to_tensor(sample) for sample in samples]
    shapes = {tensor.shape for tensor in tensors}
    if len(shapes) == 1:
        return torch.stack(tensors)
    if len({(len(shape), shape[1:]) for shape in shapes}) > 1:
        raise ValueError(f"only the first dimension may vary, but the shapes are {sorted(map(list, shapes))[:4]}")
    dtype = next(tensor.dtype for tensor in tensors if len(tensor))  # an empty list has no type of its own
    return Padded.of([tensor.to(dtype) for tensor in tensors])


def buffered_collate(
    samples: Iterable[T], batch_size: int, ahead: int | None = None, collate: Callable[[list[T]], Any] = collate
) -> Stream[Any]:
    """Batches of `batch_size`, the last one short, collated up to `ahead` batches early.

    By default that is two. Batches that take next to no time are made 32 at once, which is cheaper than one by one.
    """

    def groups() -> Stream[list[T]]:
        with _opened(samples) as source:
            while group := list(islice(source, batch_size)):
                yield group

    batches = pmap(collate, groups(), workers=0)
    return _on_one_thread(batches, 2, _QUICK_BATCHES) if ahead is None else prefetch(batches, ahead)


def shuffle(items: Iterable[T], buffer: int, seed: int) -> Stream[T]:
    """Shuffle through a buffer of this many items. The same seed gives the same order."""
    generator = random.Random(seed)
    with _opened(items) as source:
        held = list(islice(source, max(buffer, 1)))
        for item in source:
            slot = generator.randrange(len(held))
            yield held[slot]
            held[slot] = item
    generator.shuffle(held)
    yield from held


def interleave(shards: Iterable[Iterable[T]]) -> Stream[T]:
    """One item from each shard in turn, until all are spent."""
    with ExitStack() as stack:
        turns: Iterator[Iterator[T]] = iter(opened := [stack.enter_context(_opened(shard)) for shard in shards])
        for left in range(len(opened), 0, -1):
            turns = cycle(islice(turns, left))  # all but the shard that ended the last round
            yield from map(next, turns)


@contextmanager
def _opened(items: Iterable[T]) -> Iterator[Iterator[T]]:
    """An iterator that is closed on the way out if it is a stream, so that stopping one stage stops those behind it."""
    source = iter(items)
    try:
        yield source
    finally:
        if isinstance(source, Generator):
            source.close()


def _on_threads(function: Callable[[T], U], items: Iterator[T], workers: int, ahead: int) -> Stream[U]:
    pool = ThreadPoolExecutor(workers, thread_name_prefix="trainer-stream")
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _on_one_thread(items: Iterable[T], ahead: int, burst: int = 0) -> Stream[T]:
    """With a `burst`, the two threads take turns of that many items for as long as those are quick to make."""
    with _opened(items) as source, closing(_Producer(source)) as producer:
        producer.allow(ahead)
        while True:
            item, error, seconds = producer.take()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            if not burst or seconds > _QUICK_SECONDS:
                producer.allow(ahead)
            elif producer.results.empty():
                producer.allow(burst)
                producer.is_idle.wait(burst * _QUICK_SECONDS)
            yield item


class _Producer:
    """A thread that takes items from a source as it is allowed to. Plain queues cost less than a future for each."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.permits: SimpleQueue[bool] = SimpleQueue()
        self.results: SimpleQueue[tuple[Any, BaseException | None, float]] = SimpleQueue()
        self.allowed = 0  # items that are permitted or made, and not yet taken
        self.is_idle = threading.Event()
        self.is_closed = False
        self.thread = threading.Thread(target=self._produce, args=[source], name="trainer-stream", daemon=True)
        self.thread.start()

    def allow(self, ahead: int) -> None:
        self.is_idle.clear()
        while self.allowed < ahead:
            self.allowed += 1
            self.permits.put(True)

    def take(self) -> tuple[Any, BaseException | None, float]:
        """The next item or the error in its place, and the seconds that it took."""
        self.allowed -= 1
        return self.results.get()

    def close(self) -> None:
        self.is_closed = True
        self.permits.put(False)
        if not sys.is_finalizing():  # when the thread would never run again
            self.thread.join()

    def _produce(self, source: Iterator[Any]) -> None:
        try:
            while self.permits.get() and not self.is_closed:
                began = time.perf_counter()
                self.results.put((next(source), None, time.perf_counter() - began))
                if self.permits.empty():
                    self.is_idle.set()
        except BaseException as error:  # StopIteration too
            self.results.put((None, error, 0))
            self.is_idle.set()


def _collate_numbers(samples: Sequence[Any]) -> torch.Tensor:
    if isinstance(samples[0], np.generic):
        return torch.from_numpy(np.array(samples))
    if type(samples[0]) is int and (array := np.array(samples)).dtype == np.int64:
        return torch.from_numpy(array)  # in half the time that torch takes
    return torch.tensor(samples)


def _holds_text(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "OSU"
    return isinstance(value, list) and bool(value) and isinstance(value[0], str | dict)


def _to_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(np.require(value, requirements=["C", "W"]))
    return torch.stack(value) if value and isinstance(value[0], torch.Tensor) else torch.tensor(value)
