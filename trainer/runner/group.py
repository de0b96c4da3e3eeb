"""The replicas of a run and what passes between them. One replica is a group in which nothing has to travel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainer.data.batch import concatenate, leaves, map_tensors, shares, take_rows
from trainer.data.source import Replicas
from trainer.errors import Refused, TrainerError, portable


class Group(Replicas):
    local_rank = 0
    local_size = 1
    leader = 0  # the rank that holds the run's folder and speaks to the user

    @property
    def is_leader(self) -> bool:
        return self.rank == self.leader

    def scatter(self, batch: Any) -> Any:
        """This replica's share of rank 0's nested batch. Shares are consecutive, near equal, and may be empty."""
        if self.size == 1:
            return batch
        parts = None
        if self.rank == 0:
            size = len(next(leaves(batch)))
            # Cloned, since a slice would take its whole storage along.
            parts = [map_tensors(Tensor.clone, take_rows(batch, *share, size)) for share in shares(size, self.size)]
        return self._deal(parts)

    def gather(self, share: Any) -> Any:
        """Every replica's nested share, joined in order of rank, on the CPU of each. A share of None is left out."""
        parts = [part for part in self.all_gather_object(map_tensors(Tensor.cpu, share)) if part is not None]
        return concatenate(parts) if parts else None

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace the tensor with its sum over the replicas."""

    def copy_from_leader(self, tensor: Tensor) -> None:
        """Overwrite the tensor with the leader's."""

    def close(self) -> None:
        pass

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """A block, free of communication, whose failure on any replica is raised on all, and told once."""
        if self.size == 1:
            yield
            return
        failure: TrainerError | None = None
        try:
            yield
        except Exception as error:
            failure = portable(error)
        failures = self.all_gather_object(failure)
        for rank, first in enumerate(failures):
            if first:
                if not (all(failures) or rank == self.leader or isinstance(first, Refused)):
                    first.args = (f"Replica {rank}: {first}",)
                first.told_elsewhere = not self.is_leader
                raise first

    def any(self, wish: bool) -> bool:
        """Whether any replica has this wish."""
        if self.size == 1:
            return wish
        votes = torch.tensor([float(wish)])
        self.all_reduce(votes)
        return bool(votes)

    def _deal(self, parts: list[Any] | None) -> Any:
        raise NotImplementedError
