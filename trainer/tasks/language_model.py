"""The next token, at every position of a text."""

import inspect
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn

from trainer.data.batch import Batch
from trainer.errors import Refused
from trainer.tasks.classification import Classification


class LanguageModel(Classification):
    target_kind = "tokens"

    @cached_property
    def classes(self) -> tuple[int | str, ...]:
        target = self.schema.target
        if not target or len(target.shape) != 1 or not (target.vocab_size or target.classes):
            raise Refused(f"A language model needs a token for each position, but the target is {target}.")
        return target.classes or tuple(range(target.vocab_size or 0))

    def describe(self) -> str:
        return "language modelling"

    def default_metrics(self) -> tuple[str, ...]:
        return ("perplexity", "accuracy")

    @torch.no_grad()
    def generate(
        self, model: nn.Module, prompt: list[int], temperature: float, top_k: int | None, seed: int, never: int | None
    ) -> Iterator[int]:
        """Tokens without end. A model whose `forward` takes a `cache`, a list to fill, is given only the new token."""
        context, device = self.schema.input.shape[0] or 1024, next(model.parameters()).device
        caches, generator = "cache" in inspect.signature(model.forward).parameters, torch.Generator().manual_seed(seed)
        window, seen = prompt[-context:], 0
        cache: list[Any] = []
        call = (lambda tokens, **masks: model(tokens, cache=cache)) if caches else model
        while True:
            output = self.forward(call, Batch(torch.tensor([window[seen:]], device=device), None, 1))
            scores = output[0, -1].float().cpu()
            if never is not None:
                scores[never] = -torch.inf
            if top_k:
                scores[scores < scores.topk(min(top_k, len(scores))).values[-1]] = -torch.inf
            if temperature:
                scores = ((scores - scores.max()).double() / temperature).softmax(0).float()
            token = int(torch.multinomial(scores, 1, generator=generator) if temperature else scores.argmax())
            yield token
            window, seen = [*window, token], len(window) * caches
            if len(window) > context:  # a cache cannot slide, so it is filled anew, and with room to spare
                window, seen = window[-max(1, context * 3 // 4 if caches else context) :], 0
                cache.clear()
