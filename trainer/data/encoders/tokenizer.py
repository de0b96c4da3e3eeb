"""Text to tokens and back: by character, by byte pairs learnt from the data, or with a pretrained vocabulary."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer import disk
from trainer.data.encoders import pretrained
from trainer.data.readers import files
from trainer.errors import Refused

Tokens = NDArray[np.integer]
_MOST_CHARACTERS_TO_LEARN_FROM = 30_000_000


class Tokenizer(ABC):
    size: int
    unknown: int | None = None  # the token for what training never saw, which is never generated

    @property
    def storage_type(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.size - 1)

    @abstractmethod
    def encode(self, texts: Sequence[str], as_documents: bool = False) -> list[Tokens]:
        """`as_documents` adds the marks that a pretrained model expects around each text."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...


class Characters(Tokenizer):
    def __init__(self, characters: str) -> None:
        self.characters = characters
        self.unknown, self.size = len(characters), len(characters) + 1
        self.lookup = np.full(0x110000, self.unknown, np.int32)
        self.lookup[_code_points(characters)] = np.arange(len(characters))

    def encode(self, texts: Sequence[str], as_documents: bool = False) -> list[Tokens]:
        return [self.lookup[_code_points(text)] for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.characters[token : token + 1] or "\N{REPLACEMENT CHARACTER}" for token in tokens)


class Subwords(Tokenizer):
    def __init__(self, definition: dict[str, Any]) -> None:
        import tokenizers

        self.inner = tokenizers.Tokenizer.from_str(json.dumps(definition | {"padding": None, "truncation": None}))
        self.size = self.inner.get_vocab_size()

    def encode(self, texts: Sequence[str], as_documents: bool = False) -> list[Tokens]:
        encoded = self.inner.encode_batch_fast(list(texts), add_special_tokens=as_documents)
        return [np.array(each.ids, np.int32) for each in encoded]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.inner.decode(list(tokens))


def restore(saved: dict[str, Any]) -> Tokenizer:
    return Characters(saved["characters"]) if "characters" in saved else Subwords(saved["subwords"])


def identity(kind: str) -> str:
    """For a cache: the kind or, where that is a file or folder, its content."""
    file = Path(kind, "tokenizer.json") if Path(kind).is_dir() else Path(kind)
    return files.digest([file]) if file.is_file() else kind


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
    if kind in ("character", "characters", "word", "words", "byte"):
        raise Refused(f"data.tokenizer: expected char, bpe or the name of a pretrained tokenizer, got {kind!r}.")
    file = Path(kind) if Path(kind).is_file() else pretrained.file_of(kind, "tokenizer.json")
    return {"subwords": disk.read_json(file)}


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
