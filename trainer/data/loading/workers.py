"""Worker processes for the stream operators, through torch's DataLoader, which moves tensors by shared memory."""

import multiprocessing
import os
import pickle
import signal
import warnings
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from trainer.errors import Failed, portable
from trainer.processes import describe_exit, die_with_parent


def mapped(
    function: Callable[[Any], Any], items: Iterable[Any], workers: int, ahead: int
) -> Generator[Any, None, None]:
    workers = min(workers, ahead)
    return _load(_Mapped(function), sampler=items, num_workers=workers, prefetch_factor=ahead // workers)


def streamed(stream: Iterable[Any], ahead: int) -> Generator[Any, None, None]:
    return _load(_Streamed(stream), num_workers=1, prefetch_factor=ahead)


@dataclass
class _Failure:
    """An error on its way from a worker, sent as a value so that it keeps its type and its place in the order."""

    error: Exception

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        try:
            return cls(pickle.loads(pickle.dumps(error)))
        except Exception:
            return cls(portable(error))


@dataclass
class _Mapped(Dataset[Any]):
    function: Callable[[Any], Any]

    def __getitem__(self, item: Any) -> Any:
        try:
            return self.function(item)
        except Exception as error:
            return _Failure.of(error)


@dataclass
class _Streamed(IterableDataset[Any]):
    stream: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self.stream
        except Exception as error:
            yield _Failure.of(error)


def _load(dataset: Dataset[Any], **options: Any) -> Generator[Any, None, None]:
    others = set(multiprocessing.active_children())
    with warnings.catch_warnings(action="ignore"):  # DataLoader objects to more workers than cores
        loader = DataLoader(
            dataset,
            batch_size=None,
            collate_fn=lambda result: result,
            worker_init_fn=_start_worker,
            multiprocessing_context="fork",
            generator=torch.Generator(),  # or it would draw from the global one
            **options,
        )
        results = iter(loader)
    workers = set(multiprocessing.active_children()) - others
    try:
        while True:
            try:
                result = next(results)
            except StopIteration:
                return
            except (RuntimeError, OSError, EOFError) as error:
                raise _death(workers, error) from None
            if isinstance(result, _Failure):
                raise result.error
            yield result
    finally:
        for worker in workers:
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, signal.SIGURG)
        with suppress(RuntimeError):  # raised for a worker that has died, which is being reported already
            del results
        for worker in workers:
            worker.kill()
            worker.join()


def _death(workers: Collection[BaseProcess], error: Exception) -> Failed:
    """A worker that dies with a batch half sent shows first as a broken connection."""
    with suppress(RuntimeError):  # torch raises this on learning of the death
        wait([worker.sentinel for worker in workers], timeout=1)
    for worker in workers:
        with suppress(RuntimeError):
            worker.join(0.05)
        if worker.exitcode is not None:
            return Failed(f"A data worker (pid {worker.pid}) {describe_exit(worker.exitcode)}.")
    return Failed(f"A data worker failed: {error}")


def _start_worker(_: int) -> None:
    # Ctrl-C and job schedulers signal every process, and the main one needs its workers until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # So another signal, harmless before this line, ends a worker in the middle of slow work.
    signal.signal(signal.SIGURG, lambda *_: os._exit(0))
    die_with_parent()
