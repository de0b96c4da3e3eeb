from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.models.sequence_ends import Embed, is_per_step, mean_over_steps
from trainer.schema import Schema

_LONGEST_LEARNED = 2048  # positions, where the data sets no length


class Transformer(nn.Module):
    """A causal language model on running text, and otherwise an encoder, unless `causal` says which."""

    def __init__(
        self,
        schema: Schema,
        out_features: int,
        width: int = 128,
        depth: int = 4,
        heads: int = 4,
        positions: Literal["rotary", "learned", "sinusoidal"] = "rotary",
        dropout: float = 0.0,
        causal: bool | None = None,
    ) -> None:
        super().__init__()
        is_language = bool(schema.target and schema.target.vocab_size)
        if min(width, depth, heads) < 1 or width % (2 * heads):
            raise ValueError("the sizes must be at least 1, and width a multiple of twice the heads")
        if is_language and causal is False:
            raise ValueError("a language model must be causal, or it would see the token that it is to predict")
        self.positions, self.width, self.heads = positions, width, heads
        self.per_step = is_per_step(schema)
        self.embed = Embed(schema.input, width)
        if positions == "learned":
            self.learned = nn.Embedding(self.embed.length or _LONGEST_LEARNED, width)
        self.blocks = nn.ModuleList(_Block(width, heads, dropout, is_language or bool(causal)) for _ in range(depth))
        self.dropout, self.norm, self.head = nn.Dropout(dropout), nn.LayerNorm(width), nn.Linear(width, out_features)

    def forward(self, inputs: Tensor, mask: Tensor | None = None, cache: list[Tensor] | None = None) -> Tensor:
        """`cache` holds each block's keys and values for the steps before these, and is brought up to date."""
        states = self.embed(inputs)
        steps = torch.arange(states.shape[1], device=states.device) + (cache[0].shape[3] if cache else 0)
        exact = torch.promote_types(states.dtype, torch.float32)  # 16 bits cannot hold an angle of many turns
        rotation = None
        if self.positions == "rotary":
            angles = _angles(steps, self.width // self.heads).to(exact).repeat(1, 2)
            signs = torch.linspace(-1, 1, angles.shape[1], device=states.device).sign()
            rotation = angles.cos().to(states.dtype), (angles.sin() * signs).to(states.dtype)
        elif self.positions == "learned":
            states = states + self.learned(steps)
        else:
            angles = _angles(steps, self.width).to(exact)
            states = states + torch.cat([angles.sin(), angles.cos()], dim=1).to(states.dtype)
        states, remembered = self.dropout(states), []
        for index, block in enumerate(self.blocks):
            states, keys_and_values = block(states, mask, rotation, cache[index] if cache else None, cache is not None)
            remembered.append(keys_and_values)
        if cache is not None:
            cache[:] = remembered
        states = self.norm(states)
        return self.head(states if self.per_step else mean_over_steps(states, mask))


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.attention_norm, self.feed_norm = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.project, self.merge = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.expand, self.contract = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        states: Tensor,
        mask: Tensor | None,
        rotation: tuple[Tensor, Tensor] | None,
        past: Tensor | None,
        remember: bool,
    ) -> tuple[Tensor, Tensor | None]:
        projected = self.project(self.attention_norm(states)).unflatten(2, (3, self.heads, -1))
        queries, keys, values = (part.transpose(1, 2) for part in projected.unbind(2))
        if rotation:
            queries, keys = _rotate(queries, *rotation), _rotate(keys, *rotation)
        # Padding comes last, so a causal model never sees it.
        allowed = None if mask is None or self.causal else mask[:, None, None, :]
        if past is not None:
            keys, values = torch.cat([past[0], keys], dim=2), torch.cat([past[1], values], dim=2)
            allowed = states.new_ones(queries.shape[2], keys.shape[2], dtype=torch.bool).tril(past.shape[3])
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, allowed, is_causal=self.causal and past is None
        )
        states = states + self.dropout(self.merge(attended.transpose(1, 2).flatten(2)))
        states = states + self.dropout(self.contract(functional.gelu(self.expand(self.feed_norm(states)))))
        return states, torch.stack([keys, values]) if remember else None


def _rotate(vectors: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Rotary positions: turn each pair of values, one from each half of a vector, by its step's angle."""
    return vectors * cos + vectors.roll(vectors.shape[-1] // 2, -1) * signed_sin


def _angles(steps: Tensor, size: int) -> Tensor:
    """For each step, size / 2 angles that turn at speeds from one radian a step downwards."""
    return steps[:, None] * 10_000 ** (-torch.arange(0, size, 2, device=steps.device) / size)
