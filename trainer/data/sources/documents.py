"""Documents with a label each: files in a folder for every class, or the cells of a table's column."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.settings import Count
from trainer.data import cache
from trainer.data.batch import Batch
from trainer.data.encoders import tokenizer
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.text import LONGEST_TOKEN, DocumentEncoder, TokenEncoder, padded
from trainer.data.loading.gathered import GatheredSplit, as_tensor, present
from trainer.data.loading.order import Rows
from trainer.data.readers import files, text_files
from trainer.data.readers.labelled_files import Labelled
from trainer.data.source import Epoch, Inputs, Request, Split
from trainer.data.sources.labelled import LabelledSource
from trainer.data.streams import buffered_collate
from trainer.errors import abridge
from trainer.schema import Field, Schema

# Stored runs hold a digest of this much of each document, taken in groups of this many.
_CHARACTERS_READ, _DOCUMENTS_AT_ONCE = 1 << 18, 512


class DocumentSplit(GatheredSplit):
    def __init__(self, entry: cache.Entry, target: np.ndarray, rows: Rows | None = None) -> None:
        super().__init__(np.arange(len(target)) if rows is None else rows, list(entry.arrays.values()), 1)
        self.tokens, self.spans, self.target = entry.arrays["tokens"], entry.arrays["spans"], target

    def batches_per_gather(self, epoch: Epoch) -> int:
        return 1  # each is padded to its own longest

    def gather(self, rows: Rows, epoch: Epoch) -> tuple[list[Any], Any]:
        assert epoch.schema.target
        target = present(as_tensor(self.target[rows]), epoch.schema.target, epoch.dtype)
        return [padded(self.tokens, self.spans[rows])], target


@dataclass
class Documents(LabelledSource):
    # `char`, `bpe`, a name on the Hugging Face hub, or a tokenizer.json. By default `char`; for documents, `bpe`.
    tokenizer: str | None = None
    vocab_size: Count = 4096  # Of a bpe vocabulary.
    context: Count | None = None  # Tokens in a window (64), or the most that are kept of a document (256).

    suffixes = text_files.SUFFIXES

    def likeness(self, cells: list[str]) -> float:
        return sum(map(len, cells))

    def fit(self, train: Labelled, rows: Rows, target: Field, request: Request) -> DocumentEncoder:
        kind = self.tokenizer or request.pretrained or "bpe"
        earlier = request.encoder if isinstance(request.encoder, TokenEncoder) else None
        context = self.context or (earlier.context if earlier else 256)

        def learn(_: cache.Writer) -> dict[str, Any]:
            shuffled = replace(train, items=[train.items[row] for row in np.random.default_rng(0).permutation(rows)])
            return tokenizer.fit(kind, self.vocab_size, self._texts(shuffled, LONGEST_TOKEN * context))

        if earlier:
            vocabulary = earlier.vocabulary
        else:
            options = [train.paths, asdict(self), tokenizer.identity(kind), hashlib.sha256(rows.tobytes()).hexdigest()]
            vocabulary = cache.cached(abridge(train.paths, 2), options, _content(train), learn).notes
        return DocumentEncoder(target=target, context=context, column=train.column, **vocabulary)

    def decode(self, found: Labelled, encoder: Encoder, request: Request) -> cache.Entry:
        assert isinstance(encoder, DocumentEncoder)

        def decode(writer: cache.Writer) -> dict[str, Any]:
            content, cut = hashlib.sha256(found.labels.tobytes()), 0
            for texts in _in_groups(self._texts(found, _CHARACTERS_READ)):
                content.update(json.dumps(texts).encode())
                tokens, spans, too_long = encoder.tokenize(texts)
                writer.append("spans", spans + writer.length("tokens"))
                writer.append("tokens", tokens.astype(encoder.tokenizer.storage_type))
                cut += too_long
                request.progress("Tokenising", writer.length("spans"), len(found.items))
            return {"digest": content.hexdigest(), "cut": cut}

        options = [found.paths, asdict(self), tokenizer.digest(encoder.vocabulary), encoder.context]
        entry = cache.cached(abridge(found.paths, 2), options, _content(found), decode)
        if cut := entry.notes["cut"]:
            share = f"{cut:,} of {len(found.items):,} documents in {found.paths[0].name}"
            request.notice(f"{share} are cut to their first {encoder.context} tokens. data.context sets that.")
        return entry

    def as_split(self, decoded: cache.Entry, labels: np.ndarray, rows: Rows | None = None) -> Split:
        return DocumentSplit(decoded, labels, rows)

    def unlabelled(
        self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request
    ) -> Iterator[Inputs]:
        assert isinstance(encoder, DocumentEncoder)
        reader = self if self.column is not None else replace(self, column=encoder.column)
        for path in paths:
            is_table = files.is_table(path)
            items = reader.listing([path]).items() if is_table else list(map(str, text_files.find([path])))
            texts = items if is_table else (self._read(item, _CHARACTERS_READ) for item in items)
            for names, group in zip(_in_groups(items, ahead=0), _in_groups(texts), strict=True):
                batch = Batch(encoder.encode(group), None, len(group))
                yield Inputs(batch, {"text" if is_table else "path": names})

    def _texts(self, found: Labelled, most: int) -> Iterator[str]:
        return iter(found.items) if found.is_in_table else (self._read(item, most) for item in found.items)

    def _read(self, path: str, most: int) -> str:
        return text_files.beginning(Path(path), self.encoding, _CHARACTERS_READ).strip()[:most]


def _content(found: Labelled) -> str:
    return files.digest(found.paths) if found.is_in_table else found.stamp


def _in_groups(items: Iterable[str], ahead: int = 1) -> Iterator[list[str]]:
    """Files are read on while the tokenizer, which holds no GIL, works on those before."""
    return buffered_collate(items, _DOCUMENTS_AT_ONCE, ahead, collate=list)
