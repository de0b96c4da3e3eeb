"""`train.show_generations`: after each evaluation, the model's answers to a few of the validation prompts."""

from collections.abc import Callable
from itertools import groupby

import torch

from trainer.data.encoders.chat import ChatEncoder
from trainer.data.sources.chat import ChatSplit
from trainer.engine.callbacks import Callback, Run
from trainer.engine.loader import Loader
from trainer.engine.modes import in_eval_mode
from trainer.errors import Refused
from trainer.tasks.language_model import LanguageModel
from trainer.tasks.sampling import Sampling

_SHOWN_TOKENS = 100


class ShowGenerations(Callback):
    def __init__(self, count: int, loader: Loader, notice: Callable[[str], None]) -> None:
        split = next((loader.data.splits[name] for name in loader.validation_splits), None)
        if not isinstance(split, ChatSplit) or not isinstance(loader.data.encoder, ChatEncoder):
            raise Refused("train.show_generations needs data=chat, with a validation split.")
        self.prompts = split.first_prompts(count)
        self.encoder, self.runner, self.notice = loader.data.encoder, loader.runner, notice

    def after_evaluation(self, run: Run, metrics: dict[str, float]) -> None:
        if not run.is_leader or not isinstance(run.task, LanguageModel):
            return
        with in_eval_mode(run.model):
            self._show(run, run.task)

    def _show(self, run: Run, task: LanguageModel) -> None:
        for length, group in groupby(self.prompts, lambda prompt: self.encoder.room_after(prompt, _SHOWN_TOKENS)):
            prompts = list(group)
            with self.runner.autocast():
                answers = task.answer(run.model, prompts, length, self.encoder, Sampling())
            for prompt, answer in zip(prompts, answers, strict=True):
                asked = " ".join(self.encoder.tokenizer.decode(prompt).split())
                asked = asked if len(asked) <= 200 else f"... {asked[-200:]}"
                self.notice(f"Prompt: {asked}\nAnswer at step {run.step}: {self.encoder.decode(torch.tensor(answer))}")
