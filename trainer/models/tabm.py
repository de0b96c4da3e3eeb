from itertools import pairwise

import torch
from torch import Tensor, nn

from trainer.schema import Members, Schema


class TabM(nn.Module):
    """An ensemble of MLPs that share their weights but for a scale and bias each, on piecewise-linear numbers.

    It follows the idea of TabM, by Gorishniy, Kotelnikov and Babenko.
    """

    lefts: Tensor
    widths: Tensor
    owners: Tensor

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
        bins = [
            (owner, left, right - left) for owner, edges in enumerate(vector.bins) for left, right in pairwise(edges)
        ]
        for index, name in enumerate(("owners", "lefts", "widths")):
            self.register_buffer(
                name, torch.tensor([each[index] for each in bins], dtype=torch.float32 if index else torch.int64)
            )
        # The members part ways only after the first layer, whose input may be thousands wide.
        self.first = nn.Linear(vector.numel + len(bins), width)
        self.signs = nn.Parameter(torch.randint(2, (members, 1, width)) * 2.0 - 1)
        self.first_bias = nn.Parameter(0.1 * torch.randn(members, 1, width))
        self.hidden = nn.ModuleList(_SharedLinear(width, members) for _ in range(depth - 1))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Parameter(torch.randn(members, width, out_features) / width)
        self.head_bias = nn.Parameter(torch.zeros(members, 1, out_features))

    def forward(self, vectors: Tensor) -> Tensor | Members:
        filled = ((vectors[:, self.owners] - self.lefts) / self.widths).clamp(0, 1) - 0.5
        states = self.dropout((self.first(torch.cat([vectors, filled], dim=1)) * self.signs + self.first_bias).relu())
        for layer in self.hidden:
            states = self.dropout(layer(states).relu())
        outputs = torch.baddbmm(self.head_bias, states, self.head)
        if self.training:
            return Members(outputs)
        return outputs.log_softmax(2).logsumexp(0) if self.is_classifier and outputs.shape[2] > 1 else outputs.mean(0)


class _SharedLinear(nn.Module):
    def __init__(self, width: int, members: int) -> None:
        super().__init__()
        self.shared = nn.Linear(width, width, bias=False)
        self.signs = nn.Parameter(torch.randint(2, (members, 1, width)) * 2.0 - 1)
        self.bias = nn.Parameter(torch.zeros(members, 1, width))

    def forward(self, states: Tensor) -> Tensor:
        return self.shared(states * self.signs) + self.bias
