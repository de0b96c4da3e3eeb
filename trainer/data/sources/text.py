"""`data=text`: running text for a language model or, where the texts have labels, documents."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.data import cache
from trainer.data.encoders import pretrained, tokenizer
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.targets import IGNORED
from trainer.data.encoders.text import TextEncoder, TokenEncoder, within_limit
from trainer.data.encoders.tokenizer import Tokens
from trainer.data.loading.gathered import GatheredSplit
from trainer.data.loading.order import Rows
from trainer.data.readers import files, labelled_files, text_files
from trainer.data.source import Data, Epoch, Request, Split
from trainer.data.sources.documents import Documents
from trainer.data.splitting import Holdout
from trainer.data.streams import buffered_collate
from trainer.errors import Refused, abridge
from trainer.schema import Field, Schema
from trainer.seeding import derive

_USUAL_CONTEXT = 64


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
        past_the_end = torch.from_numpy(places[:, 1:] >= len(self.tokens))
        return [window[:, :-1].contiguous()], window[:, 1:].masked_fill(past_the_end, IGNORED)


class Text(Documents):
    def load(self, request: Request) -> Data:
        paths = self.split_paths(request)
        first, may_be_classes = paths["train"][0], request.target_kind != "tokens"
        has_classes = may_be_classes and first.is_dir() and len(labelled_files.by_class(first, self.suffixes)) > 1
        if has_classes or self.target is not None or files.is_table(first):
            return self.load_labelled(paths, request)
        sources = {split: text_files.find(given, self.follow_links) for split, given in paths.items()}
        holdout = Holdout.of(request.config, set(paths), val=0.1, test=0)
        spans, encoder = self._survey(sources["train"], holdout, request)
        schema = encoder.schema
        parts = self._tokens(sources["train"], encoder, spans, request).arrays
        splits = {name: self.labelled(sources[name], schema, encoder, request) for name in sources if name != "train"}
        splits |= {name: WindowSplit(tokens, encoder.context, f"The {name} split") for name, tokens in parts.items()}
        return Data(schema, splits, files.fingerprints(sources), encoder=encoder)

    def labelled(self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request) -> Split:
        if not isinstance(encoder, TextEncoder):
            return super().labelled(paths, schema, encoder, request)
        entry = self._tokens(text_files.find(paths, self.follow_links), encoder, {"all": (0, None)}, request)
        return WindowSplit(entry.arrays["all"], encoder.context, abridge(paths))

    def _survey(self, train: list[Path], holdout: Holdout, request: Request) -> tuple[dict[str, Any], TextEncoder]:
        """The characters that each split spans, and an encoder for those that train."""
        earlier = request.encoder if isinstance(request.encoder, TokenEncoder) else None
        kind = self.tokenizer or request.pretrained or "char"

        def survey(_: cache.Writer) -> tuple[dict[str, Any], Any]:
            spans = holdout.in_order(sum(map(len, text_files.pieces(train, self.encoding))))
            if "train" not in spans:
                raise Refused(f"{abridge(train)} holds no text.")
            texts = text_files.pieces(train, self.encoding, *spans["train"])
            return spans, None if earlier else tokenizer.fit(kind, self.vocab_size, texts)

        options = [train, "survey", tokenizer.identity(kind), self.vocab_size, self.encoding, holdout, bool(earlier)]
        spans, learnt = cache.cached(abridge(train, 2), options, files.digest(train), survey).notes
        vocabulary = earlier.vocabulary if earlier else learnt
        limit = earlier.limit if earlier else pretrained.context_limit(request.pretrained)
        context = within_limit(self.context, earlier.context if earlier else _USUAL_CONTEXT, limit, request.notice)
        window = Field(("length",), (context,), "int64", vocab_size=tokenizer.restore(vocabulary).size)
        return spans, TextEncoder(target=window, context=context, limit=limit, **vocabulary)

    def _tokens(
        self, sources: list[Path], encoder: TextEncoder, spans: dict[str, Any], request: Request
    ) -> cache.Entry:
        """The tokens of each span of characters, under the span's name."""

        def decode(writer: cache.Writer) -> None:
            for name, span in spans.items():
                writer.append(name, np.empty(0, encoder.tokenizer.storage_type))
                for group in buffered_collate(text_files.pieces(sources, self.encoding, *span), 8, 0, collate=list):
                    writer.append(name, np.concatenate(encoder.tokenizer.encode(group)))
                    request.progress("Tokenising", writer.length(name), None)

        options = [sources, spans, self.encoding, tokenizer.digest(encoder.vocabulary)]
        return cache.cached(abridge(sources, 2), options, files.digest(sources), decode)
