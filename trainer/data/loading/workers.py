"""Forked worker processes, for the stream operators and for looking at a user's dataset."""

import fcntl
import gc
import itertools
import multiprocessing
import os
import pickle
import stat
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any, TypeVar

import psutil
import torch

from trainer import seeding
from trainer.data.loading.slots import Slot
from trainer.errors import Failed, portable
from trainer.processes import describe_exit, die_with_parent, start_child
from trainer.signals import ignore_signals

T = TypeVar("T")

_MOST_SLOTS = 8  # for each worker; a slot takes a file descriptor
_MOST_LENT = 2  # further slots of each worker, for the large results that the caller still holds
_worker_numbers = itertools.count()


def mapped(function: Callable[[Any], T], items: Iterable[Any], workers: int, ahead: int) -> Generator[T, None, None]:
    """`function` of each item, in order. The workers take the items in turn, up to `ahead` of them early."""
    workers = min(workers, ahead)
    slots = min(ahead // workers, _MOST_SLOTS)
    busy: deque[_Worker] = deque()  # the worker of each item that is under way
    with _pool() as pool:
        for number, item in enumerate(items):
            if number < workers:
                pool.append(_Worker(function, slots))
            worker = pool[number % workers]
            if len(busy) < workers * slots:
                worker.send(item)
                busy.append(worker)
                continue
            result = busy.popleft().receive()
            worker.send(item)  # before the caller gets busy with the result
            busy.append(worker)
            yield result
        while busy:
            yield busy.popleft().receive()


def streamed(stream: Iterable[T], ahead: int) -> Generator[T, None, None]:
    """The items of a stream that runs in one worker."""
    source = itertools.chain(stream)  # which the worker is the first to start
    results = mapped(lambda _: list(itertools.islice(source, 1)), itertools.repeat(None), 1, ahead)
    try:
        while found := next(results):
            yield found[0]
    finally:
        results.close()


def in_subprocess(function: Callable[[], T], patience: float | None = None) -> T:
    """The result of `function`, from a process that is thrown away with whatever else the call did.

    A process that shows no sign of life for `patience` seconds is given up. It waits for a thread that the fork lost.
    """
    with _pool() as pool:
        pool.append(worker := _Worker(lambda _: function(), slots=1))
        worker.send(None)
        activity = None
        while patience and not wait([worker.finished], patience / 2):
            before, activity = activity, _activity(worker.process.pid)
            if activity == before:
                raise Failed(f"A data worker (pid {worker.process.pid}) hangs.")
        result: T = worker.receive()
        return result


def _activity(pid: int | None) -> Any:
    process = psutil.Process(pid)
    return process.cpu_times(), process.num_ctx_switches()


@contextmanager
def _pool() -> Iterator["list[_Worker]"]:
    """A list of workers, all of which are ended on the way out, in the middle of their work if need be."""
    pool: list[_Worker] = []
    owner = os.getpid()
    try:
        yield pool
    finally:
        if os.getpid() == owner:  # and not a later fork, which has dropped its copy of the stream
            for worker in pool:
                worker.process.kill()
            for worker in pool:
                worker.close()


class _Worker:
    """A process that answers items in order. Each answer takes its item's slot, so neither side waits to write."""

    def __init__(self, function: Callable[[Any], Any], slots: int) -> None:
        self.slots = [Slot() for _ in range(slots + _MOST_LENT)]
        self.pending: deque[Slot] = deque()
        # Each pipe carries the number of a slot that has been filled.
        self.requested, self.request = os.pipe()
        self.finished, finish = os.pipe()
        seed = seeding.derive("worker", torch.initial_seed(), next(_worker_numbers))
        self.process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(function, finish, seed), daemon=True
        )
        start_child(self.process)
        os.close(finish)

    def send(self, item: Any) -> None:
        slot = next(slot for slot in self.slots if not (slot.is_lent or slot in self.pending))
        slot.write(item)
        self.pending.append(slot)
        os.write(self.request, bytes([self.slots.index(slot)]))

    def receive(self) -> Any:
        """The answer to the oldest item, or its error."""
        if not os.read(self.finished, 1):
            self.process.join()
            raise Failed(f"A data worker (pid {self.process.pid}) {describe_exit(self.process.exitcode)}.")
        may_lend = sum(slot.is_lent for slot in self.slots) < _MOST_LENT
        result, error = self.pending.popleft().read(may_lend)
        if error:
            raise error
        return result

    def close(self) -> None:
        self.process.join()
        for descriptor in (self.requested, self.request, self.finished):
            os.close(descriptor)
        for slot in self.slots:
            slot.close()

    def _serve(self, function: Callable[[Any], Any], finish: int, seed: int) -> None:
        _become_worker(seed)
        while number := os.read(self.requested, 1):
            slot = self.slots[number[0]]
            try:
                slot.write((function(slot.read()), None))
            except Exception as error:
                slot.write((None, _picklable(error)))
            with suppress(OSError, ValueError, AttributeError):
                sys.stdout.flush()  # a worker ends by being killed
            os.write(finish, number)


def _become_worker(seed: int) -> None:
    ignore_signals()
    die_with_parent()
    gc.freeze()  # or each collection would copy the pages of the parent's objects
    multiprocessing.current_process().daemon = False  # the user's code may start processes too
    torch.set_num_threads(1)
    seeding.leave_accelerators_alone()
    seeding.seed_everything(seed)
    _reopen_files()


def _reopen_files() -> None:
    """Give this process a position of its own in each file that is open for reading. Only Linux has the means.

    After a fork, a seek in one process moves all the others, which then read the wrong bytes without an error.
    """
    folder = "/proc/self/fd"
    for descriptor in map(int, os.listdir(folder)) if os.path.isdir(folder) else ():
        with suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG(os.fstat(descriptor).st_mode):
                position = os.lseek(descriptor, 0, os.SEEK_CUR)
                own = os.open(f"{folder}/{descriptor}", flags & ~os.O_NOFOLLOW)
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)


def _picklable(error: Exception) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return portable(error)
    return copy
