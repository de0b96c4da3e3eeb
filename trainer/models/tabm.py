from itertools import pairwise

import torch
from torch import Tensor, nn

from trainer.schema import Field, Members, Schema

_EMBEDDING = 8  # values for each number
_GAIN = 10  # lets the bins, which start at zero, learn as fast as the layers above them
_WIDEST_OWN_INPUT = 1_024  # past this, the members share the first layer's product, which would dwarf the rest


class TabM(nn.Module):
    """An ensemble of MLPs that share their weights but for a scale and bias each, on piecewise-linear numbers.

    It follows the idea of TabM, by Gorishniy, Kotelnikov and Babenko.
    """

    def __init__(
        self,
        schema: Schema,
        out_features: int,
        width: int = 128,
        depth: int = 2,
        members: int = 8,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        vector = schema.input
        if len(vector.shape) != 1 or not vector.numel:
            raise ValueError(f"it takes one vector for each sample, but the input is {vector}")
        if min(width, depth, members) < 1:
            raise ValueError("each size must be at least 1")
        self.is_classifier = bool(schema.target and schema.target.classes and not schema.target.multi_label)
        self.numbers = len(vector.columns) or vector.numel
        self.embed = _Piecewise(vector) if any(vector.bins) else None
        inputs = vector.numel + (self.embed.slopes.numel() if self.embed else 0)
        self.input_scales = nn.Parameter(torch.randn(members, 1, inputs)) if inputs <= _WIDEST_OWN_INPUT else None
        self.layers = nn.ModuleList(_SharedLinear(width if index else inputs, width, members) for index in range(depth))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Parameter(torch.randn(members, width, out_features) / width)
        self.head_bias = nn.Parameter(torch.zeros(members, 1, out_features))

    def forward(self, vectors: Tensor) -> Tensor | Members:
        # A category or word can be absent, so dropping one makes a plausible row. A number cannot.
        parts = [vectors[:, : self.numbers], self.dropout(vectors[:, self.numbers :])]
        states = torch.cat([*parts, self.embed(vectors)] if self.embed else parts, dim=1)
        states = states if self.input_scales is None else states * self.input_scales
        for layer in self.layers:
            states = layer(states).relu()
        outputs = torch.baddbmm(self.head_bias, states, self.head)
        if self.training:
            return Members(outputs)
        return outputs.log_softmax(2).logsumexp(0) if self.is_classifier and outputs.shape[2] > 1 else outputs.mean(0)


class _Piecewise(nn.Module):
    """For each number, a few learnt functions of it that are linear within each of its bins."""

    lefts: Tensor
    widths: Tensor
    owners: Tensor
    owned: Tensor

    def __init__(self, vector: Field) -> None:
        super().__init__()
        bins = [
            (owner, left, right - left) for owner, edges in enumerate(vector.bins) for left, right in pairwise(edges)
        ]
        for name, values in zip(("owners", "lefts", "widths"), zip(*bins, strict=True), strict=True):
            self.register_buffer(name, torch.tensor(values))
        self.register_buffer("owned", nn.functional.one_hot(self.owners, len(vector.bins)).float(), persistent=False)
        self.rises = nn.Parameter(torch.zeros(len(bins), _EMBEDDING))
        self.slopes = nn.Parameter(torch.randn(len(vector.bins), _EMBEDDING) / 2)

    def forward(self, vectors: Tensor) -> Tensor:
        filled = ((vectors[:, self.owners] - self.lefts) / self.widths).clamp(0, 1) - 0.5
        weights = _GAIN * (self.owned[:, :, None] * self.rises[:, None]).flatten(1)
        return filled @ weights + (vectors[:, : len(self.slopes), None] * self.slopes).flatten(1)


class _SharedLinear(nn.Module):
    def __init__(self, inputs: int, width: int, members: int) -> None:
        super().__init__()
        self.shared = nn.Linear(inputs, width, bias=False)
        self.signs = nn.Parameter(torch.randint(2, (members, 1, width)) * 2.0 - 1)
        self.bias = nn.Parameter(0.1 * torch.randn(members, 1, width))

    def forward(self, states: Tensor) -> Tensor:
        return self.shared(states) * self.signs + self.bias
