"""`runner.strategy=allreduce`: one message after the backward pass. The other strategies build on this."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from trainer.data.batch import Batch
from trainer.data.loading.streamed import unaware_of_ranks
from trainer.data.source import Step
from trainer.runner.norms import synchronised, tolerating_one_sample
from trainer.runner.runner import Runner
from trainer.runner.strategies.message import Message
from trainer.runner.strategies.strategy import Strategy, Totals


class AllReduce(Strategy):
    def __init__(self, runner: Runner, module: nn.Module, norms: Sequence[nn.Module]) -> None:
        """`norms` are the batch norms that take their statistics over all replicas."""
        super().__init__(runner, module)
        runner.replicate(module)
        self.norms = norms
        self.missing_passes = 0  # how many fewer this replica makes in this step than the one with the largest share
        self._common_batches: list[Batch] = []  # those of the passes that every replica makes
        self._is_uneven = False  # whether the replicas make different numbers of passes in this step
        self._written: list[str] = []
        self._messages: dict[int, Message] = {}  # one for each optimizer's list of parameters

    def keep_alike(self, parameter_names: list[str]) -> None:
        """Treat as buffers these parameters, which a forward pass writes to, each replica from its own samples."""
        self._written = parameter_names

    def micro_batches(self, step: Step, size: int | None) -> list[Batch]:
        batches = super().micro_batches(step, size)
        passes = [len(range(0, share, size or step.size)) for share in step.sizes]
        self.missing_passes = max(passes) - len(batches)
        self._is_uneven = min(passes) < max(passes)
        self._common_batches = batches[: min(passes)] if self.norms else []
        return batches

    def passing(self, batch: Batch, is_last: bool) -> AbstractContextManager[Any]:
        if any(batch is common for common in self._common_batches):
            return self._synchronising_norms(batch)
        if self._is_uneven and self.runner.choices.strategy == "allreduce":
            return self._alone(batch, is_last)
        return super().passing(batch, is_last)

    def reduce(self, parameters: list[Tensor], totals: Totals, step: Step) -> Totals:
        if id(parameters) not in self._messages:
            unreduced = [parameter for parameter in parameters if not self.reduces_in_backward(parameter)]
            self._messages[id(parameters)] = Message(self.runner, self.module, unreduced, self._written)
        return self._messages[id(parameters)].reduce(totals, step.sizes)

    def reduces_in_backward(self, parameter: Tensor) -> bool:
        """Whether the backward pass has summed this parameter's gradient already."""
        return False

    @contextmanager
    def _alone(self, batch: Batch, is_last: bool) -> Iterator[None]:
        """A collective in the user's own code would wait for ever for a replica that makes no such pass."""
        with super().passing(batch, is_last), unaware_of_ranks():
            yield

    @contextmanager
    def _synchronising_norms(self, batch: Batch) -> Iterator[None]:
        with ExitStack() as stack:
            if batch.size == 1:
                stack.enter_context(tolerating_one_sample(self.module, but_for=self.norms))
            stack.enter_context(synchronised(self.norms, self.runner.group))
            yield
