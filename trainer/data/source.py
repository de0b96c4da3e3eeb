"""What every kind of data offers the loop, and `eval` and `predict` afterwards."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import torch

from trainer.config.settings import DataConfig
from trainer.data.batch import Batch
from trainer.data.encoders.encoder import Encoder
from trainer.data.seen_rows import SeenRows
from trainer.errors import Refused
from trainer.processes import available_memory, cores
from trainer.schema import Schema

T = TypeVar("T")

# What the task wants of the target. "infer" decides between the first two by the values; "raw" changes nothing.
TargetKind = Literal["classes", "values", "tokens", "infer", "raw", "unused"]


class Replicas:
    """What loaders need of the replicas. This is one alone, and the runner's `Group` builds on it."""

    rank: int = 0
    size: int = 1

    def scatter(self, batch: Any) -> Any:
        return batch

    def broadcast(self, value: Any, source: int | None = None) -> Any:
        """The leader's value, or that of the rank `source`."""
        return value

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every replica's value, in order of rank."""
        return [value]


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
    memory_limit: int | None = None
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
    augments = False

    @abstractmethod
    def steps(self, epoch: Epoch) -> Generator[Step, None, None]: ...

    def steps_per_epoch(self, batch_size: int) -> int | None:
        """How many batches one pass gives; None where the length is unknown."""
        return None if self.size is None else -(-self.size // batch_size)

    def without_trace(self, read: Callable[[], T]) -> T:
        """The result of `read`, which looks at this split. A user's dataset is left as it was."""
        return read()


@dataclass
class Data:
    schema: Schema
    splits: dict[str, Split]  # "train" and, where they exist, "val" (or several "val/NAME") and "test"
    fingerprints: dict[str, dict[str, str]]  # config key -> the `name` and `digest` of what it held
    other_reading: Schema | None = None  # a second way to present the same data, for a model that rejects the first
    encoder: Encoder | None = None  # what was fitted on the training split
    # For training once more when the scores are taken: "train" has every row, and "val" some of them to calibrate on.
    refit_splits: Callable[[], dict[str, Split]] | None = None
    details: list[dict[str, str]] = field(default_factory=list)  # a table to show the user
    seen: SeenRows | None = None  # which rows train, where the source can tell its rows by their content


@dataclass
class Inputs:
    """Some samples to predict, and the columns to write beside their predictions."""

    batch: Batch
    beside: dict[str, Any]


@dataclass(frozen=True)
class Request:
    config: DataConfig
    seed: int
    target_kind: TargetKind
    notice: Callable[[str], None]
    progress: Callable[[str, int, int | None], None]  # what is being done, how many so far, and of how many
    needs_classes: bool = False  # the model is sized from them, so none may be missed
    encoder: Encoder | None = None  # an earlier one, to be used in place of fitting anew
    earlier_rows: Path | None = None  # the record of the rows that `model.weights` have seen
    pretrained: str | None = None  # a model whose preprocessing is to be used
    wants_terms: bool = False  # labelled documents are to be bags of terms, and not tokens
    keep: Sequence[str] = ()  # columns to carry over into predictions
    model_arguments: Sequence[str] = ()  # the names that the model's `forward` takes
    ignore_index: int = -100  # the label that the loss skips, which is therefore no class

    @property
    def workers(self) -> int:
        return cores() if self.config.workers == "auto" else self.config.workers

    @property
    def memory_limit(self) -> int:
        return self.config.memory_limit or usual_memory_limit()


def usual_memory_limit() -> int:
    return available_memory() // 2


class Source(ABC):
    """A kind of data. Its constructor's arguments are its keys under `data`."""

    reads_paths: ClassVar[bool] = True  # whether data.path and its like are where its splits come from
    has_columns: ClassVar[bool] = False  # which predictions can carry over

    @abstractmethod
    def load(self, request: Request) -> Data: ...

    def labelled(self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request) -> Split:
        """Other files with targets, read as the training data was."""
        raise Refused(f"{type(self).__name__} cannot score files.")

    def unlabelled(
        self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request
    ) -> Iterator[Inputs]:
        """Files to predict, a piece at a time."""
        raise Refused(f"{type(self).__name__} cannot predict files.")

    def from_dataset(self, dataset: Any, schema: Schema, request: Request, dtype: torch.dtype) -> Iterator[Any]:
        """The inputs of a torch Dataset, a batch at a time."""
        raise Refused("Only a run that was trained with data=custom takes a Dataset.")
