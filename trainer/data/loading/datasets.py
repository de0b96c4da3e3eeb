"""What the splits of a user's datasets share: where they are read, and how they are looked at."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

from trainer.concealment import conceal
from trainer.data.loading.samples import Collator
from trainer.data.loading.workers import in_subprocess
from trainer.data.readers.changes import FileWatch
from trainer.data.source import Epoch, Split, Step
from trainer.errors import Refused
from trainer.processes import cores

T = TypeVar("T")
Samples = tuple[list[Any], Sequence[int]]  # with their indices

_MOST_AUTO_WORKERS = 8
_PATIENCE_SECONDS = 16


@dataclass
class Forking:
    """Whether a run's datasets are read in forked processes.

    This is settled once for all of them. A handle that one opened in this process would be shared by later workers.
    """

    notice: Callable[[str], None]
    required: bool = False  # by a number in `data.workers`
    possible: bool = False
    worthwhile: bool = False  # reading is slow enough for `data.workers=auto` to start workers

    def without_trace(self, read: Callable[[], T]) -> T:
        """The result of `read`, from a throwaway process if the datasets work in one."""
        if self.required:
            return in_subprocess(read)
        if not self.possible:
            return read()
        try:
            return in_subprocess(read, _PATIENCE_SECONDS)
        except Refused:
            raise
        except Exception as error:
            failure = conceal(str(error)).partition("\n")[0]
        self.possible = False
        result = read()  # fails again if the fork was not to blame
        self.notice(f"The dataset is read without workers, since it failed in a forked process. {failure}")
        return result

    def workers(self, epoch: Epoch) -> int:
        if epoch.workers != "auto":
            return epoch.workers
        if not (self.possible and self.worthwhile):
            return 0
        return max(1, min(_MOST_AUTO_WORKERS, cores() // epoch.replicas.size))


class DatasetSplit(Split):
    """A split that runs the user's code for each sample."""

    watch: FileWatch | None = None  # over the files that the dataset reads as it goes

    def __init__(self, dataset: Any, collator: Collator, forking: Forking) -> None:
        self.dataset = dataset
        self.collator = collator
        self.forking = forking

    @abstractmethod
    def read_steps(self, epoch: Epoch) -> Generator[Step, None, None]: ...

    @abstractmethod
    def probe(self, count: int, seed: int) -> Samples:
        """Some samples: spread over a dataset that can be indexed, else the first."""

    @abstractmethod
    def scan(self, group_size: int, seed: int) -> Iterator[Samples]:
        """All samples in groups or, of a stream that may have no end, those at the start."""

    def without_trace(self, read: Callable[[], T]) -> T:
        return self.forking.without_trace(read)

    def steps(self, epoch: Epoch) -> Generator[Step, None, None]:
        return self._watched_steps(epoch, self.watch) if self.watch else self.read_steps(epoch)

    def _watched_steps(self, epoch: Epoch, watch: FileWatch) -> Generator[Step, None, None]:
        with closing(self.read_steps(epoch)) as steps:
            for step in steps:
                if step.last:  # an evaluation and a checkpoint usually follow
                    watch.check()
                else:
                    watch.check_if_due()
                yield step
