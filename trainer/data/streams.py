"""Small functions over iterables that compose into loaders.

Each keeps its items in a fixed order, looks ahead a bounded distance, raises an error where its item would have been,
and stops its workers when the stream is closed.
"""

import random
import reprlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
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
        with _opened(stream) as source:
            yield from _on_one_thread(source, ahead)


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
    samples: Iterable[T], batch_size: int, ahead: int = 2, collate: Callable[[list[T]], Any] = collate
) -> Stream[Any]:
    """Batches of `batch_size`, the last one short, collated up to `ahead` batches early."""

    def groups() -> Stream[list[T]]:
        with _opened(samples) as source:
            while group := list(islice(source, batch_size)):
                yield group

    return prefetch(pmap(collate, groups(), workers=0), ahead)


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


def _on_one_thread(source: Iterator[T], ahead: int) -> Stream[T]:
    """Two plain queues, since a future for each item costs more than collating a small batch."""
    permits: SimpleQueue[bool] = SimpleQueue()
    results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    stopping = False

    def produce() -> None:
        try:
            while permits.get() and not stopping:
                results.put((next(source), None))
        except BaseException as error:  # StopIteration too
            results.put((None, error))

    for _ in range(ahead):
        permits.put(True)
    thread = threading.Thread(target=produce, name="trainer-stream", daemon=True)
    thread.start()
    try:
        while True:
            item, error = results.get()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            permits.put(True)
            yield item
    finally:
        stopping = True
        permits.put(False)
        if not sys.is_finalizing():  # when the thread would never run again
            thread.join()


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
