import math
from collections.abc import Sequence

from torch import Tensor, nn


class Mlp(nn.Sequential):
    """Fully connected layers over any input of a fixed size."""

    def __init__(
        self, input_shape: Sequence[int], out_features: int, hidden: tuple[int, ...] = (256,), dropout: float = 0.0
    ):
        if None in input_shape:
            raise ValueError(f"it takes inputs of a fixed size, not {list(input_shape)}")
        if min(hidden, default=1) < 1 or not 0 <= dropout < 1:
            raise ValueError("each hidden size must be at least 1, and dropout at least 0 and below 1")
        width = math.prod(input_shape)
        layers: list[nn.Module] = []
        for size in hidden:
            # The place of the dropout is kept either way, so that the weights' names do not depend on it.
            layers += [nn.Linear(width, size), nn.ReLU(), nn.Dropout(dropout) if dropout else nn.Identity()]
            width = size
        super().__init__(*layers, nn.Linear(width, out_features))

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.reshape(inputs.shape[0], -1))
