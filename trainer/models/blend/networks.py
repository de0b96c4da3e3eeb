"""Several MLPs that share nothing, computed as one batched product."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from trainer.schema import Field

_EMBEDDING = 4  # learnt functions of each number
# These let the bins and the input scales, which start at zero, learn as fast as the layers above them.
_BINS_GAIN, _SCALES_GAIN = 6, 3

# `nn.Parameter` for networks that train, or `nn.Buffer` for a copy of them.
Holder = Callable[[Tensor], Tensor]


class Networks(nn.Module):
    """Every tensor in the `state_dict` has the members as its first dimension."""

    def __init__(self, vector: Field, sizes: list[int], members: int, dropout: float, hold: Holder) -> None:
        """`sizes` are those of the hidden layers and of the output."""
        super().__init__()
        inputs = vector.numel or 0
        self.dropout = dropout
        self.input_scales = hold(torch.zeros(members, 1, inputs))
        self.embed = _Piecewise(vector, members, hold) if any(vector.bins) else None
        embedded = len(self.embed.binned) * _EMBEDDING if self.embed else 0
        *hidden, last = pairwise([inputs + embedded, *sizes])
        self.layers = nn.ModuleList(_Linears(*pair, members, hold, gain=1.5) for pair in hidden)
        self.head = _Linears(*last, members, hold, gain=0.1)  # so that each starts near the mean

    def forward(self, vectors: Tensor) -> Tensor:
        """From [row, input] to [member, row, output]."""
        scales = 1 + _SCALES_GAIN * self.input_scales
        states = vectors * scales
        if self.embed:
            states = torch.cat([states, self.embed(vectors, scales)], dim=2)
        for layer in self.layers:
            states = layer(states).relu()
            if self.training and self.dropout:  # one mask for all the members, since drawing it is most of the cost
                states = states * nn.functional.dropout(torch.ones_like(states[0]), self.dropout)
        return self.head(states)


class _Piecewise(nn.Module):
    """For each member and each number that has bins, a few learnt functions that are linear within each bin."""

    def __init__(self, vector: Field, members: int, hold: Holder) -> None:
        super().__init__()
        binned = [number for number, edges in enumerate(vector.bins) if len(edges) > 1]
        most = max(map(len, vector.bins)) - 1
        lefts, steepness = torch.zeros(len(binned), 1, most), torch.zeros(len(binned), 1, most)
        for place, number in enumerate(binned):
            edges = torch.tensor(vector.bins[number])
            lefts[place, 0, : len(edges) - 1] = edges[:-1]
            steepness[place, 0, : len(edges) - 1] = 1 / edges.diff()
        self.binned = nn.Buffer(torch.tensor(binned), persistent=False)
        self.lefts = nn.Buffer(lefts, persistent=False)
        self.steepness = nn.Buffer(steepness, persistent=False)
        self.gain = _BINS_GAIN / most**0.5
        self.rises = hold(torch.zeros(members, len(binned), most, _EMBEDDING))
        self.slopes = hold(torch.randn(members, 1, len(binned), _EMBEDDING) / 2)

    def forward(self, vectors: Tensor, scales: Tensor) -> Tensor:
        numbers = vectors.index_select(1, self.binned)
        filled = ((numbers.T[..., None] - self.lefts) * self.steepness).clamp(0, 1) - 0.5 * self.steepness.sign()
        by_number = filled @ (self.gain * self.rises).permute(1, 2, 0, 3).flatten(2)  # [number, row, each curve]
        curves = by_number.unflatten(2, (-1, _EMBEDDING)).permute(2, 1, 0, 3)
        return ((numbers[..., None] * self.slopes + curves) * scales.index_select(2, self.binned)[..., None]).flatten(2)


class _Linears(nn.Module):
    def __init__(self, inputs: int, outputs: int, members: int, hold: Holder, gain: float) -> None:
        super().__init__()
        self.weight = hold(torch.empty(members, inputs, outputs).uniform_(-1, 1) * gain / inputs**0.5)
        self.bias = hold(torch.zeros(members, 1, outputs))

    def forward(self, states: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, states, self.weight)
