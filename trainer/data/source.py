"""What every kind of data offers the loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch

from trainer.config.settings import DataConfig
from trainer.data.batch import Batch
from trainer.schema import Schema

# "infer" decides between the first two from the values. "raw" leaves the target as it is, for a user's own task.
TargetKind = Literal["classes", "values", "infer", "raw"]


class Replicas(Protocol):
    """The part of the runner that loaders use."""

    rank: int
    size: int

    def scatter(self, batch: Any) -> Any: ...
    def broadcast(self, value: Any, source: int | None = None) -> Any: ...
    def exchange(self, value: Any) -> list[Any]: ...


@dataclass(frozen=True)
class Epoch:
    """One pass over a split, from some position on. Nothing else may decide its order or its random draws."""

    schema: Schema
    replicas: Replicas
    batch_size: int
    seed: int = 0
    number: int = 0
    training: bool = False  # shuffled and augmented
    position: int = 0  # samples already consumed, over all replicas
    cursor: Any = None  # where a stream stood after those samples
    workers: int | Literal["auto"] = 0
    dtype: torch.dtype = torch.float32
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))


@dataclass(slots=True)
class Step:
    """This replica's share of one global batch."""

    batch: Batch
    sizes: list[int]  # of each replica's share
    last: bool
    cursor: Any = None

    @property
    def size(self) -> int:
        return sum(self.sizes)


class Split(ABC):
    size: int | None  # None for a stream of unknown length

    @abstractmethod
    def steps(self, epoch: Epoch) -> Generator[Step, None, None]: ...


@dataclass
class Data:
    schema: Schema
    splits: dict[str, Split]  # "train" and, where they exist, "val" and "test"
    fingerprints: dict[str, dict[str, str]]  # config key -> the `name` and `digest` of what it held
    other_reading: Schema | None = None  # a second way to present the same data, for a model that rejects the first


@dataclass(frozen=True)
class Request:
    config: DataConfig
    seed: int
    target_kind: TargetKind
    needs_classes: bool = False  # the model is sized from them, so none may be missed
    notice: Callable[[str], None] = lambda text: None


class Source(ABC):
    """A kind of data. Its constructor's arguments are its keys under `data`."""

    @abstractmethod
    def load(self, request: Request) -> Data: ...
