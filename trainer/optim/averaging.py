"""An exponential moving average of a model's weights and floating-point buffers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainer.shards import is_sharded, local_shard
from trainer.torch_internals import foreach_copy_, foreach_lerp_


class WeightAverage:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = model
        self.decay = decay
        self.average = {name: tensor.clone() for name, tensor in model.state_dict().items() if _can_average(tensor)}
        self._own = [local_shard(tensor) for tensor in self.average.values()]

    def update(self, step: int) -> None:
        """Take in the weights after this step, counted from one. The first replaces the random start outright."""
        foreach_lerp_(self._own, self._live(), 1.0 if step == 1 else 1 - self.decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model with the averaged weights in place of its own."""
        live = self._live()
        own = [tensor.clone() for tensor in live]
        foreach_copy_(live, self._own)
        try:
            yield
        finally:
            foreach_copy_(live, own)

    def state_dict(self) -> dict[str, Tensor]:
        return self.average

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.average.items():
            tensor.copy_(state[name])

    def _live(self) -> list[Tensor]:
        state = self.model.state_dict()  # afresh each time, since a module may replace a buffer
        return [local_shard(state[name]) for name in self.average]


def _can_average(value: object) -> bool:
    """Counters cannot be averaged, nor can infinite constants such as attention masks."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return (value.is_floating_point() or value.is_complex()) and (is_sharded(value) or bool(value.isfinite().all()))
