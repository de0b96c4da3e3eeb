"""Text to tokens and back: by character, by byte pairs learnt from the data, or with a pretrained vocabulary."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer import disk
from trainer.data.encoders import pretrained
from trainer.data.readers import files
from trainer.errors import Refused

Tokens = NDArray[np.integer]
LONGEST_TOKEN = 32  # characters, on average over a document
_MOST_CHARACTERS_TO_LEARN_FROM = 30_000_000
_LEARNT, _MISTAKEN_FOR_LEARNT = ("char", "bpe"), ("character", "characters", "word", "words", "byte")


class Tokenizer(ABC):
    size: int
    unknown: int | None = None  # the token for what training never saw, which is never generated

    @property
    def storage_type(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.size - 1)

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[Tokens]: ...

    def encode_documents(
        self, texts: Sequence[str], most: int, keep_end_marks: bool = True
    ) -> tuple[list[Tokens], list[bool]]:
        """At most `most` tokens of each text, within any marks that a pretrained model expects, and which were cut."""
        beginnings = [text[: LONGEST_TOKEN * (most + 1)] for text in texts]
        documents, are_cut = [], []
        for text, beginning, (tokens, end_marks) in zip(texts, beginnings, self._with_marks(beginnings), strict=True):
            are_cut.append(len(tokens) > most or len(text) > len(beginning))
            kept_marks = min(end_marks, most - 1) if keep_end_marks and len(tokens) > most else 0
            tokens = np.concatenate([tokens[: most - kept_marks], tokens[len(tokens) - kept_marks :]])
            # An empty document gets one token, since a model needs something to attend to.
            documents.append(tokens if len(tokens) else np.zeros(1, np.int32))
        return documents, are_cut

    def _with_marks(self, texts: Sequence[str]) -> list[tuple[Tokens, int]]:
        """Each text's tokens, and how many at its end are marks such as `[SEP]`."""
        return [(tokens, 0) for tokens in self.encode(texts)]

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...


class Characters(Tokenizer):
    def __init__(self, characters: str) -> None:
        self.characters = characters
        self.unknown, self.size = len(characters), len(characters) + 1
        self.lookup = np.full(0x110000, self.unknown, np.int32)
        self.lookup[_code_points(characters)] = np.arange(len(characters))

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return [self.lookup[_code_points(text)] for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.characters[token : token + 1] or "\N{REPLACEMENT CHARACTER}" for token in tokens)


class Subwords(Tokenizer):
    def __init__(self, definition: dict[str, Any]) -> None:
        import tokenizers

        self.inner = tokenizers.Tokenizer.from_str(json.dumps(definition | {"padding": None, "truncation": None}))
        self.size = self.inner.get_vocab_size()

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        encodings = self.inner.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def _with_marks(self, texts: Sequence[str]) -> list[tuple[Tokens, int]]:
        marked: list[tuple[Tokens, int]] = []
        for encoding in self.inner.encode_batch_fast(list(texts)):
            end_marks = sum(takewhile(bool, reversed(encoding.special_tokens_mask)))
            marked.append((np.array(encoding.ids, np.int32), end_marks))
        return marked

    def decode(self, tokens: Sequence[int]) -> str:
        return self.inner.decode(list(tokens))


def restore(saved: dict[str, Any]) -> Tokenizer:
    """The tokenizer whose JSON `fit` gave."""
    return Characters(saved["characters"]) if "characters" in saved else Subwords(saved["subwords"])


def identity(kind: str) -> str:
    """What stands for this kind of tokenizer in a cache key: its name or, if it is pretrained, its digest."""
    if kind in _LEARNT or kind in _MISTAKEN_FOR_LEARNT:
        return kind
    return files.digest([_definition(kind)])


def digest(saved: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(saved, sort_keys=True).encode()).hexdigest()


def fit(kind: str, vocab_size: int, texts: Iterable[str]) -> dict[str, Any]:
    """A tokenizer as JSON, learnt from training text unless `kind` names a pretrained one."""
    if kind == "char":
        seen = np.zeros(0x110000, bool)
        for text in texts:
            seen[_code_points(text)] = True
        return {"characters": "".join(map(chr, np.flatnonzero(seen)))}
    if kind == "bpe":
        return {"subwords": _learn_byte_pairs(vocab_size, texts)}
    if kind in _MISTAKEN_FOR_LEARNT:
        raise Refused(f"data.tokenizer: expected char, bpe or the name of a pretrained tokenizer, got {kind!r}.")
    return {"subwords": disk.read_json(_definition(kind))}


def _definition(name: str) -> Path:
    return Path(name) if Path(name).is_file() else pretrained.file_of(name, "tokenizer.json")


def _learn_byte_pairs(vocab_size: int, texts: Iterable[str]) -> dict[str, Any]:
    import tokenizers

    def lines() -> Iterable[str]:
        taken = 0
        for text in texts:
            yield from text.splitlines(keepends=True)
            if (taken := taken + len(text)) > _MOST_CHARACTERS_TO_LEARN_FROM:
                return

    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.normalizer = tokenizers.normalizers.NFC()
    learner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    learner.decoder = tokenizers.decoders.ByteLevel()
    every_byte = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    merging = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, min_frequency=2, initial_alphabet=every_byte, show_progress=False
    )
    learner.train_from_iterator(lines(), merging)
    return json.loads(learner.to_str())


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)
