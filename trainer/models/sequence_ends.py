"""The two ends that the sequence models share: inputs as a sequence of vectors, and states as an output."""

import math

from torch import Tensor, nn

from trainer.schema import Field, Schema


class Embed(nn.Module):
    """Tokens, rows of features, or an image row by row, as [batch, length, width]."""

    def __init__(self, field: Field, width: int) -> None:
        super().__init__()
        self.is_tokens = field.dtype == "int64" and len(field.shape) == 1
        self.step_axis = field.dims.index("height") if "height" in field.dims else 0
        self.length = field.shape[self.step_axis]
        if self.is_tokens and not field.vocab_size:
            raise ValueError("it needs the number of different tokens, which this data does not tell")
        features = math.prod(size or 1 for axis, size in enumerate(field.shape) if axis != self.step_axis)
        self.layer = nn.Embedding(field.vocab_size or 0, width) if self.is_tokens else nn.Linear(features, width)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.is_tokens:
            return self.layer(inputs)
        by_step = inputs.movedim(self.step_axis + 1, 1)
        return self.layer(by_step.unsqueeze(-1).flatten(2))  # a step of one number becomes a vector too


def is_per_step(schema: Schema) -> bool:
    """Whether the target has a value or label for each step, and not one for the whole sequence."""
    target = schema.target
    if target is None or target.multi_label or not target.shape:
        return False
    return target.dims[0] == "length" or bool(target.classes)


def mean_over_steps(states: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of each sequence's states, leaving out its padding."""
    if mask is None:
        return states.mean(1)
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
