"""Forked worker processes, for the stream operators and for looking at a user's dataset.

Work and results pass through files in memory that have no name. Unlike the shared memory of torch's DataLoader, those
do not count against `/dev/shm`, which has 64 MB in a Docker container.
"""

import copyreg
import fcntl
import gc
import io
import itertools
import multiprocessing
import os
import pickle
import stat
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor

from trainer import seeding
from trainer.errors import Failed, portable
from trainer.processes import describe_exit, die_with_parent
from trainer.signals import ignore_signals

T = TypeVar("T")

_MOST_SLOTS = 8  # for each worker; a slot takes a file descriptor
_SIZE_BYTES = 8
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
        self.slots = [_Slot() for _ in range(slots)]
        self.to_send, self.to_receive = itertools.cycle(self.slots), itertools.cycle(self.slots)
        # A byte in one of these pipes says that the next slot is filled.
        self.requested, self.request = os.pipe()
        self.finished, finish = os.pipe()
        seed = seeding.derive("worker", torch.initial_seed(), next(_worker_numbers))
        self.process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(function, finish, seed), daemon=True
        )
        self.process.start()
        os.close(finish)

    def send(self, item: Any) -> None:
        next(self.to_send).write(item)
        os.write(self.request, b".")

    def receive(self) -> Any:
        """The answer to the oldest item, or its error."""
        if not os.read(self.finished, 1):
            self.process.join()
            raise Failed(f"A data worker (pid {self.process.pid}) {describe_exit(self.process.exitcode)}.")
        result, error = next(self.to_receive).read()
        if error:
            raise error
        return result

    def close(self) -> None:
        self.process.join()
        for descriptor in (self.requested, self.request, self.finished):
            os.close(descriptor)
        for slot in self.slots:
            slot.file.close()

    def _serve(self, function: Callable[[Any], Any], finish: int, seed: int) -> None:
        _become_worker(seed)
        for slot in itertools.cycle(self.slots):
            os.read(self.requested, 1)
            try:
                slot.write((function(slot.read()), None))
            except Exception as error:
                slot.write((None, _picklable(error)))
            with suppress(OSError, ValueError, AttributeError):
                sys.stdout.flush()  # a worker ends by being killed
            os.write(finish, b".")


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


class _Slot:
    """A file in memory that holds one value: its pickle, and behind that the bytes of its tensors and arrays."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.file: Any = open(os.memfd_create("trainer"), "r+b", buffering=0)  # noqa: SIM115
        else:
            self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def write(self, value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        pickled = io.BytesIO()
        pickler = pickle.Pickler(pickled, protocol=5, buffer_callback=buffers.append)
        pickler.dispatch_table = {**copyreg.dispatch_table, Tensor: _reduce_tensor}
        pickler.dump(value)
        contents = [buffer.raw() for buffer in buffers]
        header = pickle.dumps((pickled.getvalue(), [len(content) for content in contents]))
        offset = 0
        for content in (memoryview(len(header).to_bytes(_SIZE_BYTES) + header), *contents):
            while content:
                written = os.pwrite(self.file.fileno(), content, offset)
                content, offset = content[written:], offset + written

    def read(self) -> Any:
        header = bytearray(int.from_bytes(os.pread(self.file.fileno(), _SIZE_BYTES, 0)))
        offset = self._fill(memoryview(header), _SIZE_BYTES)
        pickled, sizes = pickle.loads(header)
        # Allocated by torch, since its kernels may round differently on memory that is aligned differently.
        buffers = [torch.empty(size, dtype=torch.uint8, device="cpu").numpy().data for size in sizes]
        for buffer in buffers:
            offset = self._fill(buffer, offset)
        return pickle.loads(pickled, buffers=buffers)

    def _fill(self, buffer: memoryview, offset: int) -> int:
        """Read into the buffer, and return the offset behind it."""
        while buffer:
            count = os.preadv(self.file.fileno(), [buffer], offset)
            buffer, offset = buffer[count:], offset + count
        return offset


def _reduce_tensor(tensor: Tensor) -> Any:
    """Pickle a plain tensor as its own bytes. torch would copy them twice, with all the rest of their storage."""
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_plain or tensor.requires_grad or not tensor.numel():
        return tensor.__reduce_ex__(5)
    tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_contiguous():
        tensor = tensor.clone()  # which closes gaps and keeps the order in memory, such as channels last
    content = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
    return _rebuild_tensor, (pickle.PickleBuffer(content.data), tensor.dtype, tuple(tensor.shape), tensor.stride())


def _rebuild_tensor(content: memoryview, dtype: torch.dtype, shape: tuple[int], strides: tuple[int]) -> Tensor:
    return torch.frombuffer(content, dtype=dtype).as_strided(shape, strides)
