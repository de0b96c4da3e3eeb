"""What a language model writes after some held-out prompts, beside what really followed."""

import torch

from trainer.data.encoders.chat import ChatEncoder
from trainer.data.encoders.text import TextEncoder
from trainer.data.source import Data
from trainer.data.sources.chat import ChatSplit
from trainer.inference.generation import generate
from trainer.inference.predictor import Predictor
from trainer.report.section import Card, Section
from trainer.report.text import shortened
from trainer.tasks.language_model import LanguageModel
from trainer.tasks.sampling import Sampling

_SAMPLES, _LENGTH, _LONGEST_TEXT = 4, 128, 1_000


def generations(trained: Predictor, data: Data, split: str) -> Section:
    samples = data.splits[split]
    texts = _answers(trained, samples) if isinstance(samples, ChatSplit) else _continuations(trained, data, split)
    cards = [
        Card(
            {"model": shortened(written, _LONGEST_TEXT), "actual": shortened(actual, _LONGEST_TEXT)},
            text=prompt[-_LONGEST_TEXT:],
        )
        for prompt, written, actual in texts
    ]
    return Section(f"Generations on the {split} split", f"The model writes at most {_LENGTH} tokens here.", cards=cards)


def _answers(trained: Predictor, split: ChatSplit) -> list[tuple[str, str, str]]:
    encoder, task = trained.encoder, trained.task
    assert isinstance(encoder, ChatEncoder) and isinstance(task, LanguageModel)
    prompts = split.first_prompts(_SAMPLES)
    length = min(encoder.room_after(prompt, _LENGTH) for prompt in prompts)
    with trained.runner.autocast():
        answers = task.answer(trained.model, prompts, length, encoder, Sampling(seed=0))
    texts = []
    for prompt, answer, (start, stop) in zip(prompts, answers, split.spans[split.rows[:_SAMPLES]], strict=True):
        actual = torch.tensor(split.tokens[start + len(prompt) : stop].tolist())
        texts.append((encoder.tokenizer.decode(prompt), encoder.decode(torch.tensor(answer)), encoder.decode(actual)))
    return texts


def _continuations(trained: Predictor, data: Data, split: str) -> list[tuple[str, str, str]]:
    """The first half of each window is the prompt."""
    encoder = trained.encoder
    assert isinstance(encoder, TextEncoder)
    texts = []
    for window in trained.evaluator(data).loader.first_batch(split, _SAMPLES).input.cpu():
        known = window[window != encoder.tokenizer.unknown] if encoder.tokenizer.unknown is not None else window
        prompt, actual = encoder.decode(known[: len(known) // 2]), encoder.decode(known[len(known) // 2 :])
        (written,) = generate(trained, [prompt], Sampling(length=_LENGTH))
        texts.append((prompt, written.removeprefix(prompt), actual))
    return texts
