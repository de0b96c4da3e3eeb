"""Continue prompts with a language model, a token at a time."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.batch import Batch

USUAL_LENGTH = 300


@dataclass(frozen=True)
class Sampling:
    length: int | None = None  # the most new tokens
    temperature: float | None = None  # by default 0.8 for running text, and for chat 0: the likeliest token
    top_k: int | None = None
    seed: int | None = None  # by default the run's


class Sampler:
    """Picks one text's tokens. It has a generator of its own, so the text does not depend on its batch."""

    def __init__(self, sampling: Sampling, never: int | None = None) -> None:
        self.temperature, self.top_k, self.never = sampling.temperature, sampling.top_k, never
        self.generator = torch.Generator().manual_seed(sampling.seed or 0)

    def __call__(self, logits: Tensor) -> int:
        scores = logits.to("cpu", torch.float32, copy=True)
        if self.never is not None:
            scores[self.never] = -torch.inf
        if not self.temperature:
            return int(scores.argmax())
        if self.top_k:
            scores[scores < scores.topk(min(self.top_k, len(scores))).values[-1]] = -torch.inf
        probabilities = ((scores - scores.max()).double() / self.temperature).softmax(0).float()
        return int(torch.multinomial(probabilities, 1, generator=self.generator))


@torch.no_grad()
def continue_prompt(
    model: nn.Module, forward: Callable[[Any, Batch], Tensor], prompt: list[int], context: int, sampler: Sampler
) -> Iterator[int]:
    """Tokens without end, from any model. One whose `forward` takes a `cache`, a list to fill, gets only new tokens.

    `forward` is the task's.
    """
    device = next(model.parameters()).device
    has_cache = "cache" in inspect.signature(model.forward).parameters
    cache: list[Any] = []
    call = (lambda tokens, **masks: model(tokens, cache=cache)) if has_cache else model
    window = prompt[-context:]
    cached = 0
    while True:
        logits = forward(call, Batch(torch.tensor([window[cached:]], device=device), None, 1))
        token = sampler(logits[0, -1])
        yield token
        cached = len(window) if has_cache else 0
        window = [*window, token]
        if len(window) > context:  # a cache cannot slide, so it is filled anew, and with room to spare
            kept = max(1, context * 3 // 4) if has_cache else context
            window = window[-kept:]
            cached = 0
            cache.clear()


@torch.no_grad()
def continue_prompts(
    model: Any, prompts: Sequence[list[int]], length: int, stop_tokens: list[int], sampling: Sampling
) -> list[list[int]]:
    """Up to `length` tokens for each prompt, from a `transformers` model, in one batch and with its cache."""
    is_causal = not model.config.is_encoder_decoder
    side = "left" if is_causal else "right"  # a causal model goes on from the last column
    rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    mask = nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
    samplers = [Sampler(sampling) for _ in prompts]

    def leave_only_the_sampled(_: Tensor, scores: Tensor) -> Tensor:
        chosen = torch.tensor([[sampler(row)] for sampler, row in zip(samplers, scores, strict=True)])
        return torch.full_like(scores, -torch.inf).scatter(1, chosen.to(scores.device), 0)

    generated = model.generate(
        input_ids=tokens,
        attention_mask=mask,
        max_new_tokens=length,
        eos_token_id=stop_tokens,
        pad_token_id=stop_tokens[0],
        logits_processor=[leave_only_the_sampled] if sampling.temperature else [],
        use_cache=True,
        # The base model's own settings for generation were chosen for another task.
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        min_length=0,
        no_repeat_ngram_size=0,
        repetition_penalty=1.0,
    )
    return generated[:, tokens.shape[1] if is_causal else 1 :].tolist()
