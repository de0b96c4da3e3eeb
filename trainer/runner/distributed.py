"""A group of processes over torch.distributed: NCCL for tensors on a GPU, gloo for everything else."""

import itertools
import math
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.errors import Failed, Refused
from trainer.runner.group import Group

# A peer that dies is noticed at once. This only bounds the wait for a slow one, such as one preparing large data.
_PATIENCE = timedelta(hours=2)
_MOST_SHARED_BYTES = 64 << 20
_FROM_TRANSPORT = re.compile(r"gloo/transport|Connection (closed|reset) by peer")


class LostContact(Failed):
    """Another replica is gone, and its own error is the one worth reading."""


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"))


class Distributed(Group):
    def __init__(self, store: dist.Store, rank: int, size: int, local_rank: int, local_size: int) -> None:
        self.rank, self.size, self.local_rank, self.local_size = rank, size, local_rank, local_size
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.device_count() and dist.is_nccl_available() else "gloo"
        with noticing_lost_contact():
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)

    @classmethod
    def from_torchrun(cls) -> "Distributed":
        store, rank, size = next(dist.rendezvous("env://", timeout=_PATIENCE))
        local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return cls(_for_this_attempt(store, rank, size), rank, size, local_rank, local_size)

    def broadcast(self, value: Any, source: int | None = None) -> Any:
        box = [value]
        _call(dist.broadcast_object_list, box, self.leader if source is None else source)
        return box[0]

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [None] * self.size
        _call(dist.all_gather_object, values, value)
        return values

    def all_reduce(self, tensor: Tensor) -> None:
        _call(dist.all_reduce, tensor)

    def copy_from_leader(self, tensor: Tensor) -> None:
        dense = tensor.contiguous()
        _call(dist.broadcast, dense.reshape(-1).view(torch.uint8), self.leader)  # as bytes, which every backend takes
        tensor.copy_(dense)

    def close(self) -> None:
        """Leave the group. After an error that is left to the end of the process.

        The others may be inside a collective that this replica will never join, and NCCL would wait for that to end.
        """
        error = sys.exception()
        if error is None or isinstance(error, Refused):  # a refusal is raised on all replicas at the same point
            dist.destroy_process_group()

    def _deal(self, parts: list[Any] | None) -> Any:
        box = [None]
        _call(dist.scatter_object_list, box, parts, 0)
        return box[0]


class Local(Distributed):
    """Replicas that our own launcher started on this machine."""

    def __init__(self, scratch: Path, barrier: Barrier, rank: int, size: int) -> None:
        # Meet through a file and talk over loopback: a TCP store would listen on every interface.
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        super().__init__(dist.FileStore(str(scratch / "store"), size), rank, size, rank, size)
        self.scratch, self.barrier = scratch, barrier
        self._boards: dict[tuple[int, torch.dtype], Iterator[Tensor]] = {}

    def all_reduce(self, tensor: Tensor) -> None:
        """Through shared memory where it fits, since gloo's sockets take longer than a small model's whole step."""
        if not tensor.is_cpu or tensor.nbytes * self.size > _MOST_SHARED_BYTES:
            super().all_reduce(tensor)
            return
        kind = (len(tensor), tensor.dtype)
        if kind not in self._boards:
            # Two boards in turn, so that a fast replica does not write over what a slow one still reads.
            self._boards[kind] = itertools.cycle(self._shared_tensor((2, self.size, len(tensor)), tensor.dtype))
        board = next(self._boards[kind])
        board[self.rank] = tensor
        self.barrier.wait()  # needs no timeout: when a replica dies, the launcher ends the rest
        torch.add(board[0], board[1], out=tensor)
        for row in board[2:]:
            tensor += row

    def _shared_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """One tensor that all replicas have mapped. Its file is removed at once, so that a kill cannot leave it."""
        file = self.scratch / f"sums-{len(self._boards)}"
        shared = torch.from_file(str(file), shared=True, size=math.prod(shape), dtype=dtype)
        self.barrier.wait()
        file.unlink(missing_ok=True)
        return shared.view(shape)


@contextmanager
def noticing_lost_contact() -> Iterator[None]:
    """For a block that communicates among other things, in which a lost peer must not be taken for a fault here."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or _FROM_TRANSPORT.search(str(error)):
            raise _lost_contact(error) from None
        raise


def _lost_contact(error: RuntimeError) -> LostContact:
    return LostContact(f"Lost contact with another replica: {str(error).splitlines()[0]}")


def _call(collective: Callable[..., Any], *arguments: Any) -> None:
    try:
        collective(*arguments)
    except RuntimeError as error:
        raise _lost_contact(error) from None


def _for_this_attempt(store: dist.Store, rank: int, size: int) -> dist.Store:
    """torchrun keeps one store across restarts, where the addresses of dead workers linger. Use a fresh part of it.

    Its restart count differs between machines, so each rank asks rank 0 for the name, under a key that is new.
    """
    token = os.urandom(8).hex()
    if rank > 0:
        store.set(f"trainer/asking/{rank}", token)
        name = store.get(f"trainer/answer/{token}").decode()
        store.set(f"trainer/{name}/heard/{rank}", "")
        return dist.PrefixStore(f"trainer/{name}", store)
    for other in range(1, size):
        while not store.check([f"trainer/{token}/heard/{other}"]):
            store.set(f"trainer/answer/{store.get(f'trainer/asking/{other}').decode()}", token)
            time.sleep(0.005)
    return dist.PrefixStore(f"trainer/{token}", store)
