"""Keep the replicas' gathers in one order. Each block of a sharded model is gathered by all of them, or by none."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trainer.errors import Failed
from trainer.runner.group import Group

_ROOT = 0


class Lockstep:
    """Before it calls a block, a replica tells the others which.

    In training they must all name the same one, or else they would mix the weights of two blocks, or hang. In
    inference, a replica joins in whatever gather another needs, so each may make any number of passes.
    """

    def __init__(self, group: Group, root: nn.Module, blocks: dict[str, nn.Module]) -> None:
        self.group = group
        self.units: list[Any] = [root, *blocks.values()]
        self.places = ["the model", *blocks, "the backward pass", "a loss that has no gradient"]
        self._done = len(self.units)
        self._is_inferring = self._has_root = False
        for index, block in enumerate(blocks.values(), 1):
            block.register_forward_pre_hook(lambda *_, index=index: self._before_block(index), prepend=True)
        in_blocks = {module for block in blocks.values() for module in block.modules()}
        for module in root.modules():
            if module not in in_blocks:
                module.register_forward_pre_hook(lambda *_: self._need_root(), prepend=True)

    def before_backward(self, has_gradient: bool) -> None:
        self._insist_on(self._done if has_gradient else self._done + 1)

    @contextmanager
    def inference(self, calls_model: bool) -> Iterator[None]:
        self._is_inferring = True
        try:
            if calls_model:  # a task may read a weight before it calls any module
                self._need_root()
            yield
            self._follow_until(self._done)
        finally:
            self._is_inferring = self._has_root = False
        # Shards the root again, and forgets these passes, from whose order the next backward pass would prefetch.
        self.units[_ROOT].reset_iter_state()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_block(self, index: int) -> None:
        if self._is_inferring:
            self._follow_until(index)
        else:
            self._insist_on(index)

    def _need_root(self) -> None:
        if self._is_inferring and not self._has_root:
            self._follow_until(_ROOT)

    def _follow_until(self, wanted: int) -> None:
        """Join in the others' gathers until it is the turn of the one that this replica wants."""
        while (turn := min(self._all_wishes(wanted))) != self._done:
            unit = self.units[turn]
            unit.reshard()  # a pass that ran out of memory may have left it whole here alone
            if turn == _ROOT:
                unit.unshard()
                self._has_root = True
            elif turn != wanted:
                unit.unshard()
                unit.reshard()
            if turn == wanted:
                return

    def _insist_on(self, wanted: int) -> None:
        wishes = self._all_wishes(wanted)
        if min(wishes) != max(wishes):
            error = Failed(
                f"One replica came to {self.places[min(wishes)]} while another came to {self.places[max(wishes)]}. "
                "runner.strategy=fsdp needs every batch to take the same way through the model's blocks, as the trial "
                "batches did. Resume with runner.strategy=ddp."
            )
            error.told_elsewhere = not self.group.is_leader
            raise error

    def _all_wishes(self, wanted: int) -> list[int]:
        wishes = torch.zeros(self.group.size, dtype=torch.int64)  # on the host, which must not wait for the device
        wishes[self.group.rank] = wanted
        self.group.all_reduce(wishes)
        return wishes.tolist()
