"""`data=chat`: conversations, or prompts with their answers, for a language model that learns the answers alone."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from trainer.config.fields import NameOrPath
from trainer.config.settings import Count
from trainer.data import cache
from trainer.data.batch import Padded
from trainer.data.encoders import pretrained, tokenizer
from trainer.data.encoders.chat import ChatEncoder
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.targets import IGNORED
from trainer.data.encoders.text import spans_of, within_limit
from trainer.data.loading.gathered import GatheredSplit
from trainer.data.loading.order import Rows
from trainer.data.readers import conversations, files
from trainer.data.readers.conversations import Columns, Conversation
from trainer.data.readers.table.layout import Format
from trainer.data.source import Data, Epoch, Request, Source, Split
from trainer.data.splitting import Holdout
from trainer.data.streams import buffered_collate
from trainer.errors import Refused, abridge
from trainer.schema import Schema

_USUAL_CONTEXT = 2048
_CONVERSATIONS_AT_ONCE = 256
_NAMED = 3  # of the conversations that a notice is about


class ChatSplit(GatheredSplit):
    def __init__(self, entry: cache.Entry, is_encoder_decoder: bool, rows: Rows | None = None) -> None:
        self.tokens, self.is_answer, self.spans = (entry.arrays[name] for name in ("tokens", "is_answer", "spans"))
        self.is_encoder_decoder = is_encoder_decoder
        super().__init__(np.arange(len(self.spans)) if rows is None else rows, list(entry.arrays.values()), 1)

    @property
    def mean_length(self) -> float:
        return len(self.tokens) / len(self.spans)

    def batches_per_gather(self, epoch: Epoch) -> int:
        return 1  # each is padded to its own longest

    def gather(self, rows: Rows, epoch: Epoch) -> tuple[list[Any], Any]:
        spans = self.spans[rows]
        if self.is_encoder_decoder and self.weights is None:
            # Such a model cannot pack, so each micro-batch gets samples of like length.
            spans = spans[np.argsort(spans[:, 1] - spans[:, 0], kind="stable")]
        inputs, targets = [], []
        for start, stop in spans:
            tokens = torch.from_numpy(self.tokens[start:stop].astype(np.int64))
            is_answer = torch.from_numpy(self.is_answer[start:stop].copy())
            if self.is_encoder_decoder:
                inputs.append(tokens[~is_answer])
                targets.append(tokens[is_answer])
            else:
                inputs.append(tokens[:-1])
                targets.append(tokens.masked_fill(~is_answer, IGNORED)[1:])
        return [Padded.of(inputs)], pad_sequence(targets, batch_first=True, padding_value=IGNORED)

    def first_prompts(self, count: int) -> list[list[int]]:
        """For the first few samples, the tokens before the first answer."""
        spans = self.spans[self.rows[:count]]
        return [self.tokens[start : start + self.is_answer[start:stop].argmax()].tolist() for start, stop in spans]


@dataclass
class Chat(Format, Source):
    prompt: int | str | None = None  # The column of prompts. By default `messages`, or one with a usual name.
    target: int | str | None = None  # The column of answers. By default one with a usual name.
    context: Count | None = None  # The most tokens kept of a sample: 2,048 by default, and never more than the model's.
    tokenizer: NameOrPath[str | None] = None  # A name on the Hugging Face hub, or a folder. By default the model's.

    @property
    def columns(self) -> Columns:
        return Columns(self.prompt, self.target)

    def load(self, request: Request) -> Data:
        paths = {split: conversations.find(given) for split, given in files.split_paths(request.config).items()}
        encoder = self._encoder(request)
        entries = {split: self._tokenized(split_paths, encoder, request) for split, split_paths in paths.items()}
        splits: dict[str, Split] = {
            split: ChatSplit(entry, encoder.is_encoder_decoder) for split, entry in entries.items()
        }
        # Whole conversations are held out, since the samples of one share their text.
        numbers = entries["train"].arrays["conversation"]
        distinct = np.unique(numbers)
        holdout = Holdout.of(request.config, set(paths), val=0.1, test=0)
        for split, chosen in holdout.random(len(distinct)).items():
            rows = np.flatnonzero(np.isin(numbers, distinct[chosen]))
            splits[split] = ChatSplit(entries["train"], encoder.is_encoder_decoder, rows)
        return Data(encoder.schema, splits, files.fingerprints(paths), encoder=encoder)

    def labelled(self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request) -> Split:
        assert isinstance(encoder, ChatEncoder)
        return ChatSplit(self._tokenized(conversations.find(paths), encoder, request), encoder.is_encoder_decoder)

    def read(self, paths: Sequence[Path]) -> Iterator[Conversation]:
        for path in paths:
            for row, place in conversations.rows(path, self, self.columns, needs_answer=True):
                yield self.columns.conversation(row, place, needs_answer=True)

    def _encoder(self, request: Request) -> ChatEncoder:
        if isinstance(request.encoder, ChatEncoder):
            encoder = request.encoder
        elif name := self.tokenizer or request.pretrained:
            encoder = ChatEncoder.of_model(name, _USUAL_CONTEXT)
            if self.tokenizer and request.pretrained:
                encoder = replace(encoder, limit=pretrained.context_limit(request.pretrained))
            if encoder.has_plain_template and not encoder.is_encoder_decoder:
                request.notice(f"{name} has no chat template, so turns are written as `User: ...`, `Assistant: ...`.")
        else:
            raise Refused("data=chat needs a tokenizer. Use model=huggingface, or name one with data.tokenizer.")
        return replace(encoder, context=within_limit(self.context, encoder.context, encoder.limit, request.notice))

    def _tokenized(self, paths: Sequence[Path], encoder: ChatEncoder, request: Request) -> cache.Entry:
        def decode(writer: cache.Writer) -> dict[str, Any]:
            count = 0
            places: dict[str, list[str]] = {"cut": [], "too_long": [], "unanswered": []}
            for group in buffered_collate(self.read(paths), _CONVERSATIONS_AT_ONCE, 0, collate=list):
                for number, fate in _store(group, count, encoder, writer).items():
                    places[fate].append(group[number].place)
                count += len(group)
                request.progress("Tokenising", count, None)
            return {"count": count} | {fate: [len(found), found[:_NAMED]] for fate, found in places.items()}

        options = [paths, asdict(self), tokenizer.digest(encoder.to_json())]
        entry = cache.cached(abridge(paths, 2), options, files.digest(paths), decode)
        notices = _notices(entry.notes, encoder.context)
        if "spans" not in entry.arrays:
            raise Refused(" ".join([f"{abridge(paths, 2)} has no answer to learn from.", *notices]))
        for notice in notices:
            request.notice(notice)
        return entry


def _store(group: list[Conversation], first_number: int, encoder: ChatEncoder, writer: cache.Writer) -> dict[int, str]:
    """Write the group's samples. Returns what became of each conversation that does not train whole."""
    samples = list(encoder.samples(group))
    kept = [sample for sample in samples if sample.is_answer.any()]
    if kept:
        writer.append("spans", writer.length("tokens") + spans_of([len(sample.tokens) for sample in kept]))
        tokens = np.concatenate([sample.tokens for sample in kept])
        writer.append("tokens", tokens.astype(encoder.tokenizer.storage_type))
        writer.append("is_answer", np.concatenate([sample.is_answer for sample in kept]))
        writer.append("conversation", np.array([first_number + sample.conversation for sample in kept]))
    cut = {sample.conversation for sample in samples if sample.is_cut}
    left_out = set(range(len(group))) - {sample.conversation for sample in kept}
    fates = dict.fromkeys(cut, "cut") | {number: "too_long" if number in cut else "unanswered" for number in left_out}
    return dict(sorted(fates.items()))


def _notices(notes: dict[str, Any], context: int) -> list[str]:
    fates = {
        "cut": f"are cut to {context:,} tokens (data.context)",
        "too_long": f"are left out, since no answer begins within {context:,} tokens (data.context)",
        "unanswered": "are left out, since they have no prompt or no answer",
    }
    notices = []
    for fate, wording in fates.items():
        count, places = notes[fate]
        if count:
            named = "; ".join(places) + ("; ..." if count > len(places) else ".")
            notices.append(f"{count:,} of {notes['count']:,} conversations {wording}: {named}")
    return notices
