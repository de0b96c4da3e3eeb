"""Documents with a label each: files in a folder for every class, or the cells of a table's column."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.fields import NameOrPath
from trainer.config.settings import Count
from trainer.data import cache
from trainer.data.batch import Batch
from trainer.data.encoders import pretrained, tokenizer
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.terms import TermEncoder, learn_terms
from trainer.data.encoders.text import DocumentEncoder, TokenEncoder, padded, spans_of, within_limit
from trainer.data.loading.gathered import GatheredSplit, as_tensor, present
from trainer.data.loading.order import Rows
from trainer.data.readers import files, text_files
from trainer.data.readers.folders import as_text
from trainer.data.readers.labelled_files import Labelled
from trainer.data.seen_rows import Digests, digest_rows, digest_spans
from trainer.data.source import Epoch, Inputs, Request
from trainer.data.sources.labelled import LabelledSource, encode_labels
from trainer.data.streams import buffered_collate
from trainer.errors import Refused, abridge
from trainer.schema import Field, Schema

_USUAL_CONTEXT = 256
# A model of tokens reads this much of a file. Stored runs hold a digest of it, taken in groups of this many documents.
_CHARACTERS_READ, _DOCUMENTS_AT_ONCE = 1 << 18, 512


class DocumentSplit(GatheredSplit):
    def __init__(self, entry: cache.Entry, target: np.ndarray) -> None:
        super().__init__(np.arange(len(target)), list(entry.arrays.values()), 1)
        self.inputs = [entry.arrays[name] for name in ("tokens", "weights") if name in entry.arrays]
        self.spans, self.target = entry.arrays["spans"], target

    def digests(self) -> Digests:
        return digest_rows([digest_spans(self.inputs[0], self.spans)], self.target)

    def batches_per_gather(self, epoch: Epoch) -> int:
        return 1  # each is padded to its own longest

    def gather(self, rows: Rows, epoch: Epoch) -> tuple[list[Any], Any]:
        assert epoch.schema.target
        target = present(as_tensor(self.target[rows]), epoch.schema.target, epoch.dtype)
        return [padded(values, self.spans[rows]) for values in self.inputs], target


@dataclass
class Documents(LabelledSource):
    # `char`, `bpe`, a name on the Hugging Face hub, or a tokenizer.json. By default `char`; for documents, `bpe`.
    tokenizer: NameOrPath[str | None] = None
    vocab_size: Count = 4096  # Of a bpe vocabulary.
    context: Count | None = None  # Tokens in a window (64), or the most that are kept of a document (256).

    suffixes = text_files.SUFFIXES

    def likeness(self, cells: list[str]) -> float:
        return sum(map(len, cells))

    def fit(self, train: Labelled, rows: Rows, target: Field, request: Request) -> Encoder:
        if request.wants_terms:
            return self._fit_terms(train, rows, target, request)
        return self._fit_tokens(train, rows, target, request)

    def decode(self, found: Labelled, encoder: Encoder, request: Request) -> cache.Entry:
        assert isinstance(encoder, DocumentEncoder | TermEncoder)

        def decode(writer: cache.Writer) -> dict[str, Any]:
            content, cut = hashlib.sha256(found.labels.tobytes()), 0
            for texts in _in_groups(self._texts(found, whole=isinstance(encoder, TermEncoder))):
                content.update(json.dumps(texts).encode())
                arrays, lengths, too_long = encoder.tokenize(texts)
                writer.append("spans", spans_of(lengths) + writer.length("tokens"))
                for name, values in arrays.items():
                    writer.append(name, values)
                cut += too_long
                request.progress("Tokenising", writer.length("spans"), len(found.items))
            return {"digest": content.hexdigest(), "cut": cut}

        options = [found.paths, asdict(self), tokenizer.digest(encoder.to_json() | {"target": None})]
        entry = cache.cached(abridge(found.paths, 2), options, _content(found), decode)
        if isinstance(encoder, DocumentEncoder) and (cut := entry.notes["cut"]):
            share = f"{cut:,} of {len(found.items):,} documents in {found.paths[0].name}"
            request.notice(f"{share} are cut to their first {encoder.context} tokens. data.context sets that.")
        return entry

    def as_split(self, decoded: cache.Entry, labels: np.ndarray) -> DocumentSplit:
        return DocumentSplit(decoded, labels)

    def unlabelled(
        self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request
    ) -> Iterator[Inputs]:
        assert isinstance(encoder, DocumentEncoder | TermEncoder)
        reader = self if self.column is not None else replace(self, column=encoder.column)
        for path in paths:
            is_table = files.is_table(path)
            items = reader.listing([path]).items() if is_table else self._files_in(path)
            texts = items if is_table else (self._read(item, isinstance(encoder, TermEncoder)) for item in items)
            for names, group in zip(_in_groups(items, ahead=0), _in_groups(texts), strict=True):
                batch = Batch(encoder.encode(group), None, len(group))
                yield Inputs(batch, {"text": names} if is_table else {"path": list(map(as_text, names))})

    def _fit_terms(self, train: Labelled, rows: Rows, target: Field, request: Request) -> TermEncoder:
        if self.tokenizer or self.context:
            raise Refused("model=bag_of_words reads whole words, so it takes no data.tokenizer or data.context.")
        if isinstance(request.encoder, TermEncoder):
            return replace(request.encoder, target=target, column=train.column)

        def learn(shuffled: Labelled) -> dict[str, Any]:
            classes = encode_labels(shuffled, target) if target.classes else np.zeros(len(rows), int)
            return learn_terms(self._texts(shuffled, whole=True), classes.tolist())

        learnt = self._learn(train, rows, ["terms", bool(target.classes)], learn)
        return TermEncoder(target=target, column=train.column, **learnt)

    def _fit_tokens(self, train: Labelled, rows: Rows, target: Field, request: Request) -> DocumentEncoder:
        earlier = request.encoder if isinstance(request.encoder, TokenEncoder) else None
        limit = earlier.limit if earlier else pretrained.context_limit(request.pretrained)
        context = within_limit(self.context, earlier.context if earlier else _USUAL_CONTEXT, limit, request.notice)
        if isinstance(earlier, DocumentEncoder):
            return replace(earlier, target=target, context=context, column=train.column)
        kind = self.tokenizer or request.pretrained or "bpe"

        def learn(shuffled: Labelled) -> dict[str, Any]:
            most = None if shuffled.is_in_table else tokenizer.LONGEST_TOKEN * context
            return tokenizer.fit(kind, self.vocab_size, (text[:most] for text in self._texts(shuffled, whole=False)))

        vocabulary = earlier.vocabulary if earlier else self._learn(train, rows, tokenizer.identity(kind), learn)
        return DocumentEncoder(
            target=target, context=context, limit=limit, column=train.column, keeps_end_marks=True, **vocabulary
        )

    def _learn(self, train: Labelled, rows: Rows, key: Any, learn: Callable[[Labelled], Any]) -> Any:
        """What `learn` makes of the training rows, cached. They come shuffled, since it may stop early."""

        def from_shuffled(_: cache.Writer) -> Any:
            order = np.random.default_rng(0).permutation(rows)
            return learn(replace(train, items=[train.items[row] for row in order], labels=train.labels[order]))

        options = [train.paths, asdict(self), key, hashlib.sha256(rows.tobytes()).hexdigest()]
        return cache.cached(abridge(train.paths, 2), options, _content(train), from_shuffled).notes

    def _files_in(self, path: Path) -> list[str]:
        return [str(file) for file in text_files.find([path], self.follow_links)]

    def _texts(self, found: Labelled, whole: bool) -> Iterator[str]:
        return iter(found.items) if found.is_in_table else (self._read(item, whole) for item in found.items)

    def _read(self, path: str, whole: bool) -> str:
        return text_files.beginning(Path(path), self.encoding, -1 if whole else _CHARACTERS_READ).strip()


def _content(found: Labelled) -> str:
    return files.digest(found.paths) if found.is_in_table else found.stamp


def _in_groups(items: Iterable[str], ahead: int = 1) -> Iterator[list[str]]:
    """Files are read on while the tokenizer, which holds no GIL, works on those before."""
    return buffered_collate(items, _DOCUMENTS_AT_ONCE, ahead, collate=list)
