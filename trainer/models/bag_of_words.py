"""The default model for labelled documents."""

import torch
from torch import Tensor, nn

from trainer.schema import Schema

# A document's weights have a norm of one, spread over many terms. With this factor the usual learning rates suit.
_INPUT_SCALE = 10


class BagOfWords(nn.Module):
    """A linear model of a document's weighted terms: for classes, logistic regression."""

    takes_terms = True  # data=text gives it bags of terms, and not tokens

    def __init__(self, schema: Schema, out_features: int) -> None:
        super().__init__()
        if list(schema.inputs) != ["terms", "weights"]:
            raise ValueError("it takes labelled documents, from data=text")
        self.head = _SparseLinear(schema.input.vocab_size or 0, out_features)

    def forward(self, terms: Tensor, weights: Tensor, mask: Tensor | None = None) -> Tensor:
        """Padding has a weight of zero, so the mask has nothing to add."""
        return self.head(terms, _INPUT_SCALE * weights)


class _SparseLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(in_features, out_features))
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, indices: Tensor, values: Tensor) -> Tensor:
        values = values.to(self.weight.dtype)
        offsets = None
        if self.training and values.is_cpu:  # the backward pass would spend most of its time on the padding
            is_real = values != 0
            lengths = is_real.sum(1)
            indices, values, offsets = indices[is_real], values[is_real], lengths.cumsum(0) - lengths
        sums = nn.functional.embedding_bag(indices, self.weight, offsets, per_sample_weights=values, mode="sum")
        return sums + self.bias
