"""Where the weights of a fine-tuned run come from, and what it shows of its answers."""

from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.encoders.chat import ChatEncoder
from trainer.data.sources.chat import ChatSplit
from trainer.engine.callbacks import Callback, Run
from trainer.engine.loader import Loader
from trainer.errors import Refused
from trainer.models.adapters import base_weights, is_linear
from trainer.models.huggingface import HuggingFace
from trainer.tasks.language_model import LanguageModel
from trainer.tasks.sampling import Sampling

_SHOWN_TOKENS = 100


def pin_of(model: nn.Module) -> dict[str, Any] | None:
    """The part of a checkpoint from which `model=huggingface` is built again."""
    return asdict(model.pin) if isinstance(model, HuggingFace) else None


def set_base_is_pinned(model: nn.Module, is_pinned: bool) -> None:
    """Say whether the frozen weights under the adapters are those of the pretrained files."""
    if isinstance(model, HuggingFace):
        model.pin = replace(model.pin, needs_weights=is_pinned)


def is_base_pinned(model: nn.Module) -> bool:
    return isinstance(model, HuggingFace) and model.pin.needs_weights


def base_to_store(model: nn.Module) -> dict[str, Tensor]:
    """The frozen weights under the adapters, unless the pretrained files can give them back."""
    return {} if is_base_pinned(model) else {name: weight.data for name, weight in base_weights(model).items()}


def narrow_frozen_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast the frozen linear layers of a pinned base once, which autocast would do in every pass, keeping each copy."""
    if not is_base_pinned(model):
        return
    for name, layer in model.named_modules():
        is_called = name.endswith(".base_layer") or layer is _output_layer(model)  # others may be read directly
        if is_called and is_linear(layer) and not layer.weight.requires_grad:
            # A new parameter, so that an embedding which shares this one stays in fp32.
            layer.weight = nn.Parameter(layer.weight.to(dtype), requires_grad=False)


def _output_layer(model: Any) -> nn.Module | None:
    return model.backbone.model.get_output_embeddings() if model.is_language_model else None


class ShowGenerations(Callback):
    """`train.show_generations`: after each evaluation, the model's answers to a few of the validation prompts."""

    def __init__(self, count: int, loader: Loader, notice: Callable[[str], None]) -> None:
        split = next((loader.data.splits[name] for name in loader.validation_splits), None)
        if not isinstance(split, ChatSplit) or not isinstance(loader.data.encoder, ChatEncoder):
            raise Refused("train.show_generations needs data=chat, with a validation split.")
        self.prompts = split.first_prompts(count)
        self.encoder, self.runner, self.notice = loader.data.encoder, loader.runner, notice

    def after_evaluation(self, run: Run, metrics: dict[str, float]) -> None:
        if not run.is_leader or not isinstance(run.task, LanguageModel):
            return
        modes = {module: module.training for module in run.model.modules()}
        run.model.eval()
        for length, group in groupby(self.prompts, lambda prompt: self.encoder.room_after(prompt, _SHOWN_TOKENS)):
            prompts = list(group)
            with self.runner.autocast():
                answers = run.task.answer(run.model, prompts, length, self.encoder, Sampling())
            for prompt, answer in zip(prompts, answers, strict=True):
                asked = " ".join(self.encoder.tokenizer.decode(prompt).split())
                asked = asked if len(asked) <= 200 else f"... {asked[-200:]}"
                self.notice(f"Prompt: {asked}\nAnswer at step {run.step}: {self.encoder.decode(torch.tensor(answer))}")
        for module, was_training in modes.items():
            module.training = was_training
