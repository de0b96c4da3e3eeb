"""Running text and documents as tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.batch import Padded
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.tokenizer import Tokenizer, Tokens, restore
from trainer.schema import Field, Schema

LONGEST_TOKEN = 32  # characters, on average over a document


@dataclass(frozen=True, kw_only=True)
class TokenEncoder(Encoder):
    """What text and documents share, so that a classifier can start from a language model."""

    context: int  # tokens in a window, or the most that are kept of a document
    characters: str | None = None  # a token for each of these
    subwords: dict[str, Any] | None = None  # or else the content of a tokenizer.json

    @property
    def vocabulary(self) -> dict[str, Any]:
        """The tokenizer as JSON, in the form that `tokenizer.fit` gives."""
        return {"subwords": self.subwords} if self.subwords else {"characters": self.characters}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return restore(self.vocabulary)


@dataclass(frozen=True, kw_only=True)
class TextEncoder(TokenEncoder):
    """Running text, where the target is the input one token later."""

    kind = "text"

    @property
    def schema(self) -> Schema:
        return Schema({"input": self.target}, self.target)

    def encode(self, raw: str) -> Tensor:
        """The tokens of a text, as [1, length]."""
        return torch.from_numpy(self.tokenizer.encode([raw])[0].astype(np.int64))[None]

    def decode(self, encoded: Tensor) -> str:
        """The text that these tokens spell."""
        return self.tokenizer.decode(encoded.flatten().tolist())


@dataclass(frozen=True, kw_only=True)
class DocumentEncoder(TokenEncoder):
    kind = "documents"

    column: str | None = None  # the heading of the texts, if they came from a table that has one

    @property
    def schema(self) -> Schema:
        return Schema({"input": Field(("length",), (None,), "int64", vocab_size=self.tokenizer.size)}, self.target)

    def encode(self, raw: Sequence[str]) -> Padded:
        """The first `context` tokens of each text."""
        tokens, spans, _ = self.tokenize(raw)
        return padded(tokens, spans)

    def tokenize(self, texts: Sequence[str]) -> tuple[Tokens, np.ndarray, int]:
        """The documents' tokens end to end, where each starts and stops, and how many were too long."""
        beginnings = [text[: LONGEST_TOKEN * (self.context + 1)] for text in texts]
        uncut = self.tokenizer.encode(beginnings, as_documents=True)
        # An empty document gets one token, since a model needs something to attend to.
        documents = [tokens[: self.context] if len(tokens) else np.zeros(1, np.int32) for tokens in uncut]
        lengths = np.array([len(tokens) for tokens in documents])
        spans = np.stack([lengths.cumsum() - lengths, lengths.cumsum()], 1)
        return np.concatenate(documents), spans, sum(len(tokens) > self.context for tokens in uncut)


def padded(tokens: Tokens, spans: np.ndarray) -> Padded:
    """The documents that lie in these spans of `tokens`, padded to the longest."""
    starts, stops = spans.T
    places = starts[:, None] + np.arange((stops - starts).max())
    mask = places < stops[:, None]
    return Padded(torch.from_numpy(tokens[places * mask].astype(np.int64) * mask), torch.from_numpy(mask))
