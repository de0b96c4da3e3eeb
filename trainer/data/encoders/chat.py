"""Conversations as tokens, with a mark on those that belong to an answer."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.batch import Padded
from trainer.data.encoders import chat_template, pretrained
from trainer.data.encoders.chat_template import ChatTemplate
from trainer.data.encoders.text import TokenEncoder
from trainer.data.encoders.tokenizer import Subwords, Tokens
from trainer.data.readers.conversations import Conversation
from trainer.errors import Refused
from trainer.schema import Field, Schema

_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")


class Sample(NamedTuple):
    """For an encoder-decoder model, the tokens of the answer are the decoder's and the others the encoder's."""

    conversation: int  # its position among those given
    tokens: Tokens
    is_answer: NDArray[np.bool_]
    is_cut: bool


@dataclass(frozen=True, kw_only=True)
class ChatEncoder(TokenEncoder):
    kind = "chat"

    template: str  # in Jinja
    special_tokens: dict[str, str]  # by the names that templates use, such as `eos_token`
    is_encoder_decoder: bool

    @classmethod
    def of_model(cls, name: str, context: int) -> "ChatEncoder":
        """With the tokenizer of a model on the hub or in a folder, and its chat template if it has one."""
        config, tokenizer = pretrained.settings_of(name, "config.json"), _load_tokenizer(name)
        special = {key: token for key, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
        if "eos_token" not in special:
            raise Refused(f"The tokenizer of {name} has no eos_token, so an answer could not be told to end.")
        is_encoder_decoder = bool(config.get("is_encoder_decoder"))
        template = tokenizer.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        template = template or (chat_template.PLAIN_INPUT if is_encoder_decoder else chat_template.PLAIN)
        # Scores are over all of the model's outputs, which may be more than the tokenizer's tokens.
        vocab_size = max(len(tokenizer), config.get("text_config", config).get("vocab_size", 0))
        return cls(
            target=Field(("length",), (None,), "int64", vocab_size=vocab_size),
            context=context,
            limit=pretrained.context_limit(name),
            subwords=json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None},
            template=chat_template.with_todays_date(template),
            special_tokens=special,
            is_encoder_decoder=is_encoder_decoder,
        )

    @property
    def schema(self) -> Schema:
        return Schema({"input": self.target}, self.target)

    @property
    def has_plain_template(self) -> bool:
        return self.template in (chat_template.PLAIN, chat_template.PLAIN_INPUT)

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The tokens that end an answer."""
        ends = (self._template.end_of_turn, self.special_tokens["eos_token"])
        return [number for token in ends if (number := self._subwords.inner.token_to_id(token)) is not None]

    def transformers_tokenizer(self, **special_tokens: str) -> Any:
        tokenizer = super().transformers_tokenizer(**self.special_tokens | special_tokens)
        tokenizer.chat_template = self.template
        return tokenizer

    def encode(self, raw: Sequence[Conversation]) -> Padded:
        """The prompts from which the next answers are generated."""
        return Padded.of([torch.tensor(prompt) for prompt in self.prompts(raw)[0]])

    def prompts(self, conversations: Sequence[Conversation]) -> tuple[list[list[int]], list[bool]]:
        """The tokens of each prompt, and which were cut. Only an encoder's input ever is."""
        texts = [self._template.prompt(conversation) for conversation in conversations]
        if self.is_encoder_decoder:
            prompts, are_cut = self._subwords.encode_documents(texts, self.context)
        else:
            prompts, are_cut = self._subwords.encode(texts), [False] * len(texts)
        return [prompt.tolist() for prompt in prompts], are_cut

    def room_after(self, prompt: list[int], length: int) -> int:
        """How many of `length` new tokens fit within the model's limit."""
        if self.limit is None:
            return length
        return min(length, self.limit - (1 if self.is_encoder_decoder else len(prompt)))

    def decode(self, encoded: Tensor) -> str:
        """The text of a generated answer, up to the token that ends it."""
        tokens = encoded.tolist()
        end = next((index for index, token in enumerate(tokens) if token in self.stop_tokens), len(tokens))
        return self.tokenizer.decode(tokens[:end]).strip()

    def samples(self, conversations: Sequence[Conversation]) -> Iterator[Sample]:
        """What trains, cut to `context` tokens. A conversation may give several samples, or none."""
        return self._pairs(conversations) if self.is_encoder_decoder else self._transcripts(conversations)

    def _transcripts(self, conversations: Sequence[Conversation]) -> Iterator[Sample]:
        numbered = [
            (number, transcript)
            for number, conversation in enumerate(conversations)
            for transcript in self._template.transcripts(conversation)
        ]
        # The template writes the special tokens itself.
        encodings = self._subwords.inner.encode_batch([item.text for _, item in numbered], add_special_tokens=False)
        for (number, transcript), encoding in zip(numbered, encodings, strict=True):
            tokens = np.array(encoding.ids[: self.context], np.int32)
            starts, stops = np.array(encoding.offsets[: self.context]).T
            is_answer = np.any([(stops > start) & (starts < stop) for start, stop in transcript.answers], axis=0)
            is_answer[0] = False  # nothing comes before it to predict it from
            yield Sample(number, tokens, is_answer, len(encoding) > self.context)

    def _pairs(self, conversations: Sequence[Conversation]) -> Iterator[Sample]:
        """A sample for each answer, whose prompt is the conversation so far."""
        turns = [
            (number, turn)
            for number, conversation in enumerate(conversations)
            for turn in chat_template.answer_turns(conversation)
        ]
        answer_texts = [conversations[number].messages[turn]["content"] for number, turn in turns]
        prompts, prompts_cut = self.prompts([conversations[number].before(turn) for number, turn in turns])
        answers, answers_cut = self._subwords.encode_documents(answer_texts, self.context)
        end = self.stop_tokens[-1]
        for index, (number, _) in enumerate(turns):
            prompt, answer = prompts[index], answers[index]
            if answer[-1] != end:
                answer = np.append(answer[: self.context - 1], end)
            is_answer = np.arange(len(prompt) + len(answer)) >= len(prompt)
            yield Sample(number, np.concatenate([prompt, answer]), is_answer, prompts_cut[index] or answers_cut[index])

    @property
    def _subwords(self) -> Subwords:
        assert isinstance(self.tokenizer, Subwords)
        return self.tokenizer

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.transformers_tokenizer())


def _load_tokenizer(name: str) -> Any:
    transformers = pretrained.import_transformers("data=chat")
    definition = pretrained.file_of(name, "tokenizer.json")
    settings, *_ = [pretrained.optional_file_of(name, file) for file in _TOKENIZER_FILES]
    if settings:
        return transformers.AutoTokenizer.from_pretrained(definition.parent, trust_remote_code=False)
    # A bare tokenizer.json does not say which of its tokens ends a text, but the model's config may.
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(definition))
    if isinstance(end := pretrained.settings_of(name, "config.json").get("eos_token_id"), int):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)
    return tokenizer
