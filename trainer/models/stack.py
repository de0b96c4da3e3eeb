"""Small MLPs of several temperaments, blended as their predictions on rows that they never trained on call for.

No one setting suits every table. Where the target is noisy, a network must stop early, and where it is not, it must
learn every step of every number. So all are trained at once, as one batched product, and the data chooses.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainer.schema import Field, Members


class Style(NamedTuple):
    speed: float  # times the learning rate; a slow network is one that stops early
    sharpness: float  # how fast it learns each bin of a number, against a straight line
    dropout: float  # times the model's
    noise: float  # added to each number in training, in standard deviations


STYLES = (
    Style(0.03, 4, 0, 0),
    Style(0.05, 0, 0, 0),
    Style(0.12, 10, 3, 0.15),
    Style(1, 10, 0, 0),
    Style(1, 1, 1, 0.1),
)
_EMBEDDING = 4  # values for each number
_HASHES = 6  # a group is kept from one row in this many, or more if there are more groups
_INPUT_SPEED, _BLEND_SPEED = 2, 3


class Stack(nn.Module):
    """Each of `groups` has a network of every style, and is kept from the rows of one hash.

    On those rows its networks get no gradient. The blend gets one there and nowhere else, so it follows how the styles
    do on new rows. That takes nothing from the loop, and holds at any number of replicas.
    """

    speed: Tensor
    sharpness: Tensor
    dropout: Tensor
    noise: Tensor
    multipliers: Tensor

    def __init__(
        self, vector: Field, outputs: int, width: int, depth: int, groups: int, dropout: float, is_classifier: bool
    ) -> None:
        super().__init__()
        self.groups, self.is_classifier, self.category_dropout = groups, is_classifier, dropout
        self.numbers = len(vector.columns) or vector.numel or 0
        inputs, networks = vector.numel or 0, groups * len(STYLES)
        speed, sharpness, times_dropout, noise = torch.tensor(STYLES * groups, dtype=torch.float32).T[:, :, None, None]
        buffers = {
            "speed": speed,
            "sharpness": sharpness,
            "dropout": (dropout * times_dropout).clamp(max=0.5),
            "noise": noise,
        }
        for name, values in buffers.items():
            self.register_buffer(name, values.clone())
        self.register_buffer("multipliers", torch.randint(1, 2**15, (inputs,)))

        self.bins = _Bins(vector, networks * _EMBEDDING) if any(vector.bins) else None
        self.slopes = nn.Parameter(torch.randn(networks, 1, self.numbers, _EMBEDDING) / 2)
        self.input_scales = nn.Parameter(torch.zeros(networks, 1, inputs))
        sizes = [inputs + self.numbers * _EMBEDDING, *[width] * depth, outputs]
        self.layers = nn.ModuleList(_Linears(*pair, speed) for pair in pairwise(sizes))
        with torch.no_grad():
            for parameter in self.layers[-1].parameters():
                parameter.div_(10)  # so that every network starts near the mean
        self.blend = nn.Parameter(torch.zeros(len(STYLES)))
        self.log_confidence = nn.Parameter(torch.zeros(())) if is_classifier else None

    def forward(self, vectors: Tensor) -> Tensor | Members:
        states = self._embedded(vectors)
        *hidden, head = self.layers
        for layer in hidden:
            states = (layer(states) * self.speed).relu()
            if self.training:
                states = states * ((torch.rand_like(states[0]) >= self.dropout) / (1 - self.dropout))
        outputs = (head(states) * self.speed).unflatten(0, (self.groups, len(STYLES)))  # [group, style, row, output]
        if self.training:
            is_kept_from = self._hashes(vectors) == torch.arange(self.groups, device=vectors.device)[:, None]
            blended = self._blended(outputs.detach())
            return Members(torch.where(is_kept_from[:, None, :, None], blended[:, None], outputs).flatten(0, 1))
        blended = self._blended(outputs)
        return blended.log_softmax(2).logsumexp(0) if self.is_classifier and blended.shape[2] > 1 else blended.mean(0)

    def _embedded(self, vectors: Tensor) -> Tensor:
        """Each network's input: the vector, and a few learnt functions of each number in it."""
        numbers, rest = vectors[:, : self.numbers], vectors[:, self.numbers :]
        networks = len(self.speed)
        noisy = numbers + self.noise * torch.randn_like(numbers) if self.training else numbers.expand(networks, -1, -1)
        # A category can be absent, so dropping one makes a plausible row. A number cannot.
        rest = nn.functional.dropout(rest, self.category_dropout, self.training)
        embedded = noisy[..., None] * self.slopes
        if self.bins:
            by_network = self.bins(numbers).unflatten(2, (networks, _EMBEDDING)).permute(2, 1, 0, 3)
            embedded = embedded + by_network * (self.sharpness * self.speed)[..., None]
        scales = 1 + _INPUT_SPEED * self.speed * self.input_scales
        plain = torch.cat([noisy, rest.expand(networks, -1, -1)], dim=2) * scales
        return torch.cat([plain, (embedded * scales[..., : self.numbers, None]).flatten(2)], dim=2)

    def _blended(self, outputs: Tensor) -> Tensor:
        shares = (_BLEND_SPEED * self.blend).softmax(0)
        if self.log_confidence is not None:
            shares = shares * self.log_confidence.exp()
        return (outputs * shares[:, None, None]).sum(1)

    def _hashes(self, vectors: Tensor) -> Tensor:
        """From each row's bits, in whole numbers, so that no batch size rounds them otherwise."""
        bits = vectors.float().contiguous().view(torch.int32)
        return (bits * self.multipliers).sum(1) % 65_521 % max(_HASHES, self.groups)


class _Bins(nn.Module):
    """For each number, learnt functions of it that are linear within each of its bins."""

    lefts: Tensor
    steepness: Tensor

    def __init__(self, vector: Field, functions: int) -> None:
        super().__init__()
        most = max(map(len, vector.bins)) - 1
        lefts, steepness = torch.zeros(2, len(vector.bins), 1, most)
        for number, edges in enumerate(map(torch.tensor, vector.bins)):
            if len(edges):
                lefts[number, 0, : len(edges) - 1] = edges[:-1]
                steepness[number, 0, : len(edges) - 1] = 1 / edges.diff()
        self.register_buffer("lefts", lefts.clone())
        self.register_buffer("steepness", steepness.clone())
        self.rises = nn.Parameter(torch.zeros(len(vector.bins), most, functions))

    def forward(self, numbers: Tensor) -> Tensor:
        """From [row, number] to [number, row, function]."""
        filled = ((numbers.T[..., None] - self.lefts) * self.steepness).clamp(0, 1) - 0.5 * self.steepness.sign()
        return filled @ self.rises


class _Linears(nn.Module):
    """A linear layer for each network. Its output is to be multiplied by `speed`, for which the start makes up."""

    def __init__(self, inputs: int, outputs: int, speed: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(len(speed), inputs, outputs).uniform_(-1, 1) / inputs**0.5 / speed)
        self.bias = nn.Parameter(0.1 * torch.randn(len(speed), 1, outputs) / speed)

    def forward(self, states: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, states, self.weight)
