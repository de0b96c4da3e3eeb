"""Generate text with a trained language model: continue running text, or answer a conversation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import torch

from trainer.data.encoders.chat import ChatEncoder
from trainer.data.encoders.text import TextEncoder
from trainer.data.readers import conversations, files
from trainer.data.readers.conversations import Columns, Conversation
from trainer.data.readers.table.cells import as_text
from trainer.data.sources.chat import Chat
from trainer.data.streams import buffered_collate
from trainer.errors import Refused, abridge, suggest
from trainer.inference.predictor import Predictor
from trainer.tasks.language_model import LanguageModel
from trainer.tasks.sampling import USUAL_LENGTH, Sampler, Sampling, continue_prompt

_TEXT_TEMPERATURE = 0.8
_BATCHES_SORTED_TOGETHER = 8


def generates(trained: Predictor) -> bool:
    return isinstance(trained.task, LanguageModel) and isinstance(trained.encoder, TextEncoder | ChatEncoder)


def generate(trained: Predictor, rows: Sequence[str | Mapping[str, Any]], sampling: Sampling) -> list[str]:
    """A text for each row, which is a prompt or a row like those of the training data.

    For chat that is the answer. For running text it is the prompt with its continuation.
    """
    if not generates(trained):
        raise Refused("prompt= is for a language model trained with data=text or data=chat. Give this run a file.")
    sampling = _seeded(sampling, trained)
    source, _ = trained.source()
    columns = source.columns if isinstance(source, Chat) else Columns()
    asked = []
    for number, row in enumerate(rows, 1):
        place = f"row {number}" if len(rows) > 1 else "prompt"
        if not isinstance(row, str | Mapping):
            raise Refused(f"{place}: expected a prompt or an object, got {str(row)[:60]!r}.")
        conversation = columns.conversation({"prompt": row} if isinstance(row, str) else row, place, needs_answer=False)
        asked.append(conversation.without_last_answer())
    if isinstance(trained.encoder, TextEncoder):
        return [_continue_text(trained, conversation.messages[-1]["content"], sampling) for conversation in asked]
    return _answer(trained, asked, sampling)


def answer_files(
    trained: Predictor, paths: Sequence[Path], sampling: Sampling, keep: Sequence[str] = ()
) -> Iterator[dict[str, list[Any]]]:
    """The columns to `keep`, `prompt` and `prediction`, a piece at a time. A text file has a prompt on each line."""
    source, _ = trained.source()
    if not isinstance(source, Chat):
        raise Refused("A language model continues a text: give prompt=TEXT. To score a file, use `trainer eval`.")
    sampling = _seeded(sampling, trained)

    def read(path: Path) -> Iterator[tuple[Conversation, list[Any]]]:
        for row, place in conversations.rows(path, source, source.columns, needs_answer=False):
            if lacking := [name for name in keep if name not in row]:
                raise Refused(f"keep: {place} has no column {lacking[0]!r}. {suggest(lacking[0], row)}")
            conversation = source.columns.conversation(row, place, needs_answer=False)
            yield conversation.without_last_answer(), [as_text(row[name]) for name in keep]

    for path in conversations.find(files.expand([path.absolute() for path in paths], "predict")):
        is_empty = True
        for piece in buffered_collate(read(path), _BATCHES_SORTED_TOGETHER * _batch_size(trained), 0, collate=list):
            asked = [conversation for conversation, _ in piece]
            columns = {name: [kept[index] for _, kept in piece] for index, name in enumerate(keep)}
            columns["prompt"] = [conversation.messages[-1]["content"] for conversation in asked]
            yield columns | {"prediction": _answer(trained, asked, sampling)}
            is_empty = False
        if is_empty:
            raise Refused(f"{path} holds no prompts.")


def _answer(trained: Predictor, asked: Sequence[Conversation], sampling: Sampling) -> list[str]:
    encoder, task = trained.encoder, trained.task
    assert isinstance(encoder, ChatEncoder) and isinstance(task, LanguageModel)
    prompts, are_cut = encoder.prompts(asked)
    if cut := [conversation.place for conversation, is_cut in zip(asked, are_cut, strict=True) if is_cut]:
        trained.observer.notice(f"Cut to {encoder.context:,} tokens, as in training: {abridge(cut, 3)}.")
    lengths = [encoder.room_after(prompt, sampling.length or USUAL_LENGTH) for prompt in prompts]
    for conversation, prompt, length in zip(asked, prompts, lengths, strict=True):
        if length < 1:
            raise Refused(f"{conversation.place} has {len(prompt):,} tokens, and the model takes {encoder.limit:,}.")

    answers = [""] * len(prompts)
    by_size = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # so that little is padded
    for length, indices in groupby(by_size, lengths.__getitem__):
        while batch := list(islice(indices, _batch_size(trained))):
            with trained.runner.autocast():
                generated = task.answer(trained.model, [prompts[index] for index in batch], length, encoder, sampling)
            for index, tokens in zip(batch, generated, strict=True):
                answers[index] = encoder.decode(torch.tensor(tokens))
    return answers


def _continue_text(trained: Predictor, prompt: str, sampling: Sampling) -> str:
    assert isinstance(trained.encoder, TextEncoder)
    tokenizer = trained.encoder.tokenizer
    tokens = tokenizer.encode([prompt or "\n"])[0].tolist()
    if prompt and tokenizer.unknown in tokens:
        unseen = [character for character, token in zip(prompt, tokens, strict=True) if token == tokenizer.unknown]
        raise Refused(f"prompt: the training text never had {abridge(map(repr, dict.fromkeys(unseen)))}.")
    if sampling.temperature is None:
        sampling = replace(sampling, temperature=_TEXT_TEMPERATURE)
    sampler = Sampler(sampling, never=tokenizer.unknown)
    following = continue_prompt(trained.model, trained.task.forward, tokens, trained.encoder.context, sampler)
    with trained.runner.autocast():
        return tokenizer.decode([*(tokens if prompt else ()), *islice(following, sampling.length or USUAL_LENGTH)])


def _seeded(sampling: Sampling, trained: Predictor) -> Sampling:
    return replace(sampling, seed=trained.config.seed) if sampling.seed is None else sampling


def _batch_size(trained: Predictor) -> int:
    return 4 * trained.config.data.batch_size  # as in evaluation
