from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainer.models.sequence_ends import Embed, is_per_step
from trainer.schema import Schema


class Recurrent(nn.Module):
    """Stacked recurrent layers. Each direction is a layer of its own, so that padding needs no packing."""

    def __init__(
        self,
        schema: Schema,
        out_features: int,
        cell: Literal["lstm", "gru", "rnn"] = "lstm",
        width: int = 128,
        depth: int = 1,
        bidirectional: bool = False,
        learned_state: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if min(width, depth) < 1:
            raise ValueError("each size must be at least 1")
        if bidirectional and schema.target and schema.target.vocab_size:
            raise ValueError(
                "a language model cannot be bidirectional, or it would see the token that it is to predict"
            )
        directions = 1 + bidirectional
        self.per_step = is_per_step(schema)
        self.embed = Embed(schema.input, width)
        sizes = [width, *[directions * width] * (depth - 1)]
        self.layers = nn.ModuleList(
            nn.ModuleList(_Direction(cell, size, width, learned_state) for _ in range(directions)) for size in sizes
        )
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(directions * width, out_features)

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        states = self.embed(inputs)
        steps = torch.arange(states.shape[1], device=states.device)
        last = steps[-1].expand(states.shape[0], 1) if mask is None else (mask.sum(1, keepdim=True) - 1).clamp(min=0)
        # Each sequence reversed, with its padding left behind it.
        backwards = torch.where(steps <= last, last - steps, steps)
        layer: Any
        for layer in self.layers:
            passes = [direction(_take(states, backwards) if index else states) for index, direction in enumerate(layer)]
            states = self.dropout(torch.cat([passes[0], *(_take(each, backwards) for each in passes[1:])], dim=2))
        return self.head(states if self.per_step else self.dropout(_take(torch.cat(passes, dim=2), last)[:, 0]))


class _Direction(nn.Module):
    def __init__(self, cell: str, size: int, width: int, learned_state: bool) -> None:
        super().__init__()
        self.cell = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}[cell](size, width, batch_first=True)
        self.start_bias = nn.Parameter(torch.zeros(2 if cell == "lstm" else 1, 1, 1, width)) if learned_state else None

    def forward(self, inputs: Tensor) -> Tensor:
        if self.start_bias is None:
            return self.cell(inputs)[0]
        start = self.start_bias.repeat(1, 1, inputs.shape[0], 1).unbind()
        return self.cell(inputs, start if len(start) == 2 else start[0])[0]


def _take(states: Tensor, steps: Tensor) -> Tensor:
    return states.gather(1, steps[..., None].expand(-1, -1, states.shape[2]))
