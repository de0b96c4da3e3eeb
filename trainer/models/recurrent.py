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
        directions = 2 if bidirectional else 1
        self.per_step = is_per_step(schema)
        self.embed = Embed(schema.input, width)
        input_sizes = [width] + [directions * width] * (depth - 1)
        self.layers = nn.ModuleList(
            nn.ModuleList(_Direction(cell, input_size, width, learned_state) for _ in range(directions))
            for input_size in input_sizes
        )
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(directions * width, out_features)

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        states = self.embed(inputs)
        steps = torch.arange(states.shape[1], device=states.device)
        last = steps[-1].expand(states.shape[0], 1)  # each sequence's last real step
        if mask is not None:
            last = (mask.sum(1, keepdim=True) - 1).clamp(min=0)
        # Each sequence reversed, with its padding left behind it.
        backwards = torch.where(steps <= last, last - steps, steps)
        layer: Any
        for layer in self.layers:
            as_read = [layer[0](states)]
            in_order = [as_read[0]]
            if len(layer) == 2:
                as_read.append(layer[1](_at_steps(states, backwards)))
                in_order.append(_at_steps(as_read[1], backwards))
            states = self.dropout(torch.cat(in_order, dim=2))
        if self.per_step:
            return self.head(states)
        final_states = _at_steps(torch.cat(as_read, dim=2), last)[:, 0]  # where each direction has read everything
        return self.head(self.dropout(final_states))


class _Direction(nn.Module):
    """One recurrent layer that reads forwards, from zeros or from a learnt state."""

    def __init__(self, cell: str, input_size: int, width: int, learned_state: bool) -> None:
        super().__init__()
        self.cell = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}[cell](input_size, width, batch_first=True)
        state_count = 2 if cell == "lstm" else 1  # an LSTM has a hidden state and a cell state
        self.start_bias = nn.Parameter(torch.zeros(state_count, 1, 1, width)) if learned_state else None

    def forward(self, inputs: Tensor) -> Tensor:
        if self.start_bias is None:
            return self.cell(inputs)[0]
        start = self.start_bias.repeat(1, 1, inputs.shape[0], 1).unbind()
        return self.cell(inputs, start if len(start) == 2 else start[0])[0]


def _at_steps(states: Tensor, steps: Tensor) -> Tensor:
    """Each sequence's states at its own `steps`."""
    return states.gather(1, steps[..., None].expand(-1, -1, states.shape[2]))
