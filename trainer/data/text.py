"""`data=text`: running text for a language model, or documents with a label each."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.config.settings import Count
from trainer.data import cache, decoding, files, labelled_files, tokenizer
from trainer.data.batch import Batch, Padded
from trainer.data.gathered import GatheredSplit, as_tensor, present
from trainer.data.labelled_files import Labelled
from trainer.data.order import Rows
from trainer.data.source import Data, Epoch, Inputs, Request, Source, Split
from trainer.data.splitting import Holdout
from trainer.data.streams import buffered_collate
from trainer.data.table.layout import Format
from trainer.data.targets import IGNORED, describe_target, encode_target, with_statistics
from trainer.data.tokenizer import Tokenizer, Tokens
from trainer.errors import Refused, abridge
from trainer.schema import Field, Schema
from trainer.seeding import derive

SUFFIXES = (".txt", ".text", ".md", ".rst")
_PIECE = 1 << 18  # characters
_DOCUMENTS_AT_ONCE = 512


class WindowSplit(GatheredSplit):
    """Running text cut into windows, each of which predicts the tokens that follow its own."""

    def __init__(self, tokens: Tokens, context: int, where: str) -> None:
        if len(tokens) < 2:
            raise Refused(f"{where} has {len(tokens)} tokens, too few to predict any.")
        super().__init__(np.arange(-(-(len(tokens) - 1) // context), dtype=np.int32), [tokens], context)
        self.tokens, self.context = tokens, context

    def gather(self, rows: Rows, epoch: Epoch) -> tuple[list[Any], Any]:
        places = rows[:, None].astype(np.int64) * self.context + np.arange(self.context + 1)
        # Training cuts the text at other places in each epoch, and wraps round at its end.
        offset = derive(epoch.seed, "offset", epoch.number) % self.context if epoch.training else 0
        window = torch.from_numpy(self.tokens[(places + offset) % len(self.tokens)].astype(np.int64))
        return [window[:, :-1].contiguous()], window[:, 1:].masked_fill(
            torch.from_numpy(places[:, 1:] >= len(self.tokens)), IGNORED
        )


class DocumentSplit(GatheredSplit):
    def __init__(self, entry: cache.Entry, target: np.ndarray, rows: Rows | None = None) -> None:
        super().__init__(np.arange(len(target)) if rows is None else rows, list(entry.arrays.values()), 1)
        self.tokens, self.spans, self.target = entry.arrays["tokens"], entry.arrays["spans"], target

    def batches_per_gather(self, epoch: Epoch) -> int:
        return 1  # each is padded to its own longest

    def gather(self, rows: Rows, epoch: Epoch) -> tuple[list[Any], Any]:
        assert epoch.schema.target
        starts, stops = self.spans[rows].T
        places = starts[:, None] + np.arange((stops - starts).max())
        mask = places < stops[:, None]
        padded = Padded(torch.from_numpy(self.tokens[places * mask].astype(np.int64) * mask), torch.from_numpy(mask))
        return [padded], present(as_tensor(self.target[rows]), epoch.schema.target, epoch.dtype)


@dataclass
class Text(Format, Source):
    tokenizer: str | None = None  # char, bpe or a pretrained one; by default char, or bpe for documents
    vocab_size: Count = 4096  # of a bpe vocabulary
    context: Count | None = None  # tokens in a window, or the most that are kept of a document
    column: int | str | None = None  # in a table, the column of texts
    target: int | str | None = None

    def load(self, request: Request) -> Data:
        paths = labelled_files.with_split_folders(files.split_paths(request.config), request.notice, SUFFIXES)
        first = paths["train"][0]
        in_folders = (
            first.is_dir() and len(labelled_files.by_class(first, SUFFIXES)) > 1 and request.target_kind != "tokens"
        )
        return (
            self._load_documents(paths, request)
            if in_folders or self.target is not None or labelled_files.is_table(first)
            else self._load_running(paths, request)
        )

    def labelled(self, paths: Sequence[Path], schema: Schema, fitted: Any, request: Request) -> Split:
        assert schema.target
        if schema.target.vocab_size:
            sources = _text_files(paths)
            entry = self._running_tokens(sources, fitted, {"all": (0, None)}, request)
            return WindowSplit(entry.arrays["all"], fitted["context"], abridge(paths))
        found = self._list(paths, request)
        return DocumentSplit(
            self._document_tokens(paths, found, fitted, request),
            encode_target(found.labels, schema.target, abridge(paths)),
        )

    def unlabelled(self, paths: Sequence[Path], schema: Schema, fitted: Any, request: Request) -> Iterator[Inputs]:
        restored = tokenizer.restore(fitted)
        for path in paths:
            is_table = labelled_files.is_table(path)
            reader = self if self.column is not None else replace(self, column=fitted.get("column"))
            items = reader._from_table([path], None).items if is_table else list(map(str, _text_files([path])))
            for start in range(0, len(items), _DOCUMENTS_AT_ONCE):
                group = items[start : start + _DOCUMENTS_AT_ONCE]
                yield Inputs(
                    as_batch(group if is_table else list(map(self._read, group)), restored, fitted["context"]),
                    {"text" if is_table else "path": group},
                )

    def _load_running(self, paths: dict[str, list[Path]], request: Request) -> Data:
        sources = {split: _text_files(each) for split, each in paths.items()}
        train = sources["train"]
        holdout, kind = (
            Holdout.of(request.config, set(paths), val=0.1, test=0),
            self.tokenizer or request.pretrained or "char",
        )

        def survey(_: cache.Writer) -> dict[str, Any]:
            spans = holdout.in_order(sum(map(len, self._pieces(train))))
            if "train" not in spans:
                raise Refused(f"{abridge(train)} holds no text.")
            return {
                "spans": spans,
                "tokenizer": None
                if request.fitted
                else tokenizer.fit(kind, self.vocab_size, self._pieces(train, *spans["train"])),
            }

        options = [train, "survey", kind, self.vocab_size, self.encoding, holdout, bool(request.fitted)]
        notes = cache.cached(abridge(train, 2), options, files.digest(train), survey).notes
        fitted = (request.fitted or notes["tokenizer"]) | {
            "context": self.context or (request.fitted or {}).get("context", 64)
        }
        size = tokenizer.restore(fitted).size
        sequence = Field(("length",), (fitted["context"],), "int64", vocab_size=size)
        schema, entry = (
            Schema({"input": sequence}, sequence),
            self._running_tokens(train, fitted, notes["spans"], request),
        )
        splits: dict[str, Split] = {
            name: WindowSplit(tokens, fitted["context"], f"The {name} split") for name, tokens in entry.arrays.items()
        }
        splits |= {
            name: self.labelled(each, schema, fitted, request) for name, each in sources.items() if name != "train"
        }
        return Data(schema, splits, files.fingerprints(sources), fitted=fitted)

    def _running_tokens(self, sources: list[Path], fitted: Any, spans: dict[str, Any], request: Request) -> cache.Entry:
        def decode(writer: cache.Writer) -> None:
            restored = tokenizer.restore(fitted)
            for name, span in spans.items():
                writer.append(name, np.empty(0, _storage_type(restored)))
                for pieces in buffered_collate(self._pieces(sources, *span), 8, ahead=0, collate=list):
                    writer.append(name, np.concatenate(restored.encode(pieces)))
                    request.progress("Tokenising", writer.length(name), None)

        return cache.cached(
            abridge(sources, 2),
            [sources, spans, self.encoding, _digest(fitted | {"context": 0})],
            files.digest(sources),
            decode,
        )

    def _pieces(self, sources: Sequence[Path], start: int = 0, stop: int | None = None) -> Iterator[str]:
        """The characters from `start` to `stop` of the files in turn, in pieces that end with a line where they can."""
        position = 0
        for path in sources:
            with decoding.open_text(path, self.encoding or decoding.encoding_of(path)) as file:
                while (stop is None or position < stop) and (piece := file.read(_PIECE) + file.readline(_PIECE)):
                    if part := piece[max(0, start - position) : None if stop is None else stop - position]:
                        yield part
                    position += len(piece)

    def _load_documents(self, paths: dict[str, list[Path]], request: Request) -> Data:
        train = self._list(paths["train"], request)
        target = describe_target(train.labels, (), request.target_kind, "data.path")
        labels = encode_target(train.labels, target, "data.path")
        holdout = Holdout.of(request.config, set(paths), val=0.1, test=0.1)
        rows = holdout.random(len(labels), request.seed, labels.__getitem__ if target.classes else None)
        texts = self._texts(
            paths["train"], [train.items[row] for row in np.random.default_rng(0).permutation(rows["train"])]
        )
        fitted = request.fitted or tokenizer.fit(self.tokenizer or request.pretrained or "bpe", self.vocab_size, texts)
        fitted = fitted | {"context": self.context or fitted.get("context", 256), "column": train.column}
        sequence = Field(("length",), (None,), "int64", vocab_size=tokenizer.restore(fitted).size)
        schema = Schema({"input": sequence}, with_statistics(target, labels.__getitem__, rows["train"]))
        entry = self._document_tokens(paths["train"], train, fitted, request)
        if cut := entry.notes["cut"]:
            request.notice(
                f"{cut:,} of {len(labels):,} documents are cut to their first {fitted['context']} tokens. "
                "data.context sets that."
            )
        splits: dict[str, Split] = {name: DocumentSplit(entry, labels, chosen) for name, chosen in rows.items()}
        digests = {"train": entry.notes["digest"]}
        for name in paths.keys() - {"train"}:
            found = self._list(paths[name], request)
            other = self._document_tokens(paths[name], found, fitted, request)
            splits[name], digests[name] = (
                DocumentSplit(other, encode_target(found.labels, target, abridge(paths[name]))),
                other.notes["digest"],
            )
        fingerprints = {
            f"data.{files.PATH_KEYS[name]}": {"name": abridge(paths[name]), "digest": digests[name]} for name in paths
        }
        return Data(schema, splits, fingerprints, fitted=fitted)

    def _document_tokens(self, paths: Sequence[Path], found: Labelled, fitted: Any, request: Request) -> cache.Entry:
        def decode(writer: cache.Writer) -> dict[str, Any]:
            restored, content, cut = tokenizer.restore(fitted), hashlib.sha256(found.labels.tobytes()), 0
            writer.append("tokens", np.empty(0, _storage_type(restored)))
            for texts in buffered_collate(self._texts(paths, found.items), _DOCUMENTS_AT_ONCE, ahead=0, collate=list):
                content.update(json.dumps(texts).encode())
                documents = _encode_documents(texts, restored, fitted["context"] + 1)
                cut += sum(len(each) > fitted["context"] for each in documents)
                documents = [each[: fitted["context"]] for each in documents]
                ends = writer.length("tokens") + np.cumsum(lengths := np.array(list(map(len, documents))))
                writer.append("spans", np.stack([ends - lengths, ends], 1))
                writer.append("tokens", np.concatenate(documents))
                request.progress("Tokenising", writer.length("spans"), len(found.items))
            return {"digest": content.hexdigest(), "cut": cut}

        content = files.digest(paths) if labelled_files.is_table(paths[0]) else found.stamp()
        return cache.cached(abridge(paths, 2), [paths, asdict(self), _digest(fitted)], content, decode)

    def _list(self, paths: Sequence[Path], request: Request) -> Labelled:
        if paths[0].is_file():
            return self._from_table(paths, request)
        return labelled_files.from_folders(paths, SUFFIXES, request.notice)

    def _from_table(self, paths: Sequence[Path], request: Request | None) -> Labelled:
        return labelled_files.from_table(
            paths, self, self.column, self.target, lambda cells: sum(map(len, cells)), request
        )

    def _texts(self, paths: Sequence[Path], items: list[str]) -> Iterator[str]:
        return iter(items) if paths[0].is_file() else map(self._read, items)

    def _read(self, path: str) -> str:
        return "".join(self._pieces([Path(path)], stop=_PIECE)).strip()


def as_batch(texts: Sequence[str], restored: Tokenizer, context: int) -> Batch:
    documents = _encode_documents(texts, restored, context)
    return Batch(Padded.of([torch.from_numpy(each.astype(np.int64)) for each in documents]), None, len(texts))


def _encode_documents(texts: Sequence[str], restored: Tokenizer, most: int) -> list[Tokens]:
    """An empty document gets one token, since a model needs something to attend to."""
    documents = restored.encode([text[: 32 * most] for text in texts], as_documents=True)
    return [each[:most] if len(each) else np.zeros(1, np.int32) for each in documents]


def _text_files(paths: Sequence[Path]) -> list[Path]:
    if not (found := [Path(name) for path in paths for name in labelled_files.below(path, SUFFIXES)]):
        raise Refused(f"{abridge(paths)} holds no files that end in {', '.join(SUFFIXES)}. A glob can name others.")
    return found


def _storage_type(restored: Tokenizer) -> np.dtype[Any]:
    return np.min_scalar_type(restored.size - 1)


def _digest(fitted: Any) -> str:
    return hashlib.sha256(json.dumps(fitted, sort_keys=True).encode()).hexdigest()
