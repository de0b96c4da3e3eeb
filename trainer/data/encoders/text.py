"""Running text and documents as tokens."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.batch import Padded
from trainer.data.encoders import pretrained
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.tokenizer import Tokenizer, restore
from trainer.schema import Field, Schema


@dataclass(frozen=True, kw_only=True)
class TokenEncoder(Encoder):
    """What text and documents share, so that a classifier can start from a language model."""

    context: int  # tokens in a window, or the most that are kept of a document
    limit: int | None = None  # the most that the pretrained model takes
    characters: str | None = None  # a token for each of these
    subwords: dict[str, Any] | None = None  # or else the content of a tokenizer.json

    @property
    def vocabulary(self) -> dict[str, Any]:
        """The tokenizer as JSON, in the form that `tokenizer.fit` gives."""
        return {"subwords": self.subwords} if self.subwords else {"characters": self.characters}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return restore(self.vocabulary)

    def transformers_tokenizer(self, **special_tokens: str) -> Any:
        """The same tokenizer, as one of transformers'."""
        import tokenizers

        transformers = pretrained.import_transformers("This run")
        inner = tokenizers.Tokenizer.from_str(json.dumps(self.subwords))
        return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special_tokens)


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
    keeps_end_marks: bool = False  # whether a document that is cut still ends in `[SEP]` or the like

    @property
    def schema(self) -> Schema:
        return Schema({"input": Field(("length",), (None,), "int64", vocab_size=self.tokenizer.size)}, self.target)

    def encode(self, raw: Sequence[str]) -> Padded:
        """The first `context` tokens of each text."""
        arrays, lengths, _ = self.tokenize(raw)
        return padded(arrays["tokens"], spans_of(lengths))

    def tokenize(self, texts: Sequence[str]) -> tuple[dict[str, np.ndarray], list[int], int]:
        """The documents' arrays end to end, the length of each document, and how many were too long."""
        documents, are_cut = self.tokenizer.encode_documents(texts, self.context, self.keeps_end_marks)
        tokens = np.concatenate(documents).astype(self.tokenizer.storage_type)
        return {"tokens": tokens}, [len(document) for document in documents], sum(are_cut)


def within_limit(asked: int | None, usual: int, limit: int | None, notice: Callable[[str], None]) -> int:
    """The value of `data.context`, which never passes the model's limit."""
    if asked and limit and asked > limit:
        notice(f"data.context is {asked:,}, but the model takes at most {limit:,} tokens, so that is what it gets.")
    return min(asked or usual, limit or asked or usual)


def spans_of(lengths: Sequence[int]) -> np.ndarray:
    """Where each of some sequences that lie end to end starts and stops."""
    stops = np.cumsum(lengths)
    return np.stack([stops - lengths, stops], axis=1)


def padded(values: np.ndarray, spans: np.ndarray) -> Padded:
    """The sequences that lie in these spans of `values`, padded to the longest."""
    starts, stops = spans.T
    lengths = (stops - starts)[:, None]
    mask = np.arange(lengths.max()) < lengths
    table = np.zeros(mask.shape, np.float32 if values.dtype.kind == "f" else np.int64)
    table[mask] = np.concatenate([values[start:stop] for start, stop in spans])
    return Padded(torch.from_numpy(table), torch.from_numpy(mask))
