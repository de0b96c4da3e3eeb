"""`task=language_model`: the next token, at every position that has a label."""

import functools
from collections.abc import Callable
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.settings import TaskConfig
from trainer.data.batch import Batch, Padded, concatenate, leaves
from trainer.data.encoders.chat import ChatEncoder
from trainer.data.encoders.targets import IGNORED
from trainer.errors import Refused
from trainer.models.huggingface import HuggingFace
from trainer.schema import Schema
from trainer.tasks.classification import Classification
from trainer.tasks.sampling import Sampler, Sampling, continue_prompt, continue_prompts
from trainer.tasks.task import Task, wide
from trainer.tasks.terms import Count, LossValue


class LanguageModel(Classification):
    target_kind = "tokens"

    @functools.cached_property
    def classes(self) -> tuple[int | str, ...]:
        target = self.schema.target
        if not target or len(target.shape) != 1 or not (target.vocab_size or target.classes):
            raise Refused(f"A language model needs a token for each position, but the target is {target}.")
        return target.classes or tuple(range(target.vocab_size or 0))

    def describe(self) -> str:
        return "language modelling"

    def default_metrics(self) -> tuple[str, ...]:
        return ("perplexity", "accuracy")

    def bind(self, schema: Schema, config: TaskConfig, model: nn.Module) -> None:
        super().bind(schema, config, model)
        self._has_decoder = isinstance(model, HuggingFace) and model.backbone.model.config.is_encoder_decoder

    def forward(self, model: Callable[..., Any], batch: Batch) -> Any:
        """The decoder of an encoder-decoder model reads the answer so far."""
        return super().forward(functools.partial(model, labels=batch.target) if self._has_decoder else model, batch)

    def answer(
        self, model: nn.Module, prompts: list[list[int]], length: int, encoder: ChatEncoder, sampling: Sampling
    ) -> list[list[int]]:
        """Up to `length` tokens for each prompt, ending where the model ends its turn."""
        if isinstance(model, HuggingFace):
            return continue_prompts(model.backbone.model, prompts, length, encoder.stop_tokens, sampling)
        answers = []
        for prompt in prompts:
            tokens = continue_prompt(model, self.forward, prompt, encoder.context, Sampler(sampling))
            answers.append(list(takewhile(lambda token: token not in encoder.stop_tokens, islice(tokens, length))))
        return answers


class ChunkedLanguageModel(LanguageModel):
    """The same loss and metrics from `model=huggingface`, which scores only labelled tokens, and a few at a time."""

    autocasts_loss = True  # the logits are widened first, and cross-entropy stays in fp32 under autocast
    check = Task.check  # our own model fits, and looking would take the logits whole

    def compute_loss(self, model: Any, batch: Batch) -> LossValue:
        return self._summed_loss(model, batch, lambda logits, labels: None)

    def evaluate_batch(self, model: Any, batch: Batch) -> tuple[LossValue, dict[str, Any]]:
        rows: list[dict[str, Any]] = []

        def measure(logits: Tensor, labels: Tensor) -> None:
            rows.append({name: metric.measure(logits, labels) for name, metric in self.metrics.items()})

        return self._summed_loss(model, batch, measure), concatenate(rows)

    def _summed_loss(self, model: Any, batch: Batch, watch: Callable[[Tensor, Tensor], None]) -> tuple[Tensor, Count]:
        def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
            logits = wide(logits)
            watch(logits, labels)
            return nn.functional.cross_entropy(logits, labels, reduction="sum")

        host = batch.on_host or batch  # the mask and the labels decide the shapes, which the host has to know
        tokens, mask = (batch.input.values, host.input.mask) if isinstance(batch.input, Padded) else (batch.input, None)
        return model(tokens, mask, host.target, token_loss), (host.target != IGNORED).sum()


def suited_to(model: nn.Module, task: Task, config: TaskConfig) -> Task:
    """The chunked form of the task, where that computes the same: with our model, and the loss left as it is."""
    is_chunkable = isinstance(model, HuggingFace) and type(task) is LanguageModel and not config.loss
    return ChunkedLanguageModel() if is_chunkable else task


def refuse_unshifted_labels(model: nn.Module, task: Task, batch: Batch) -> None:
    """Labels that repeat the input, which transformers would shift for itself, would here teach the model to copy."""
    generators = [module for module in model.modules() if hasattr(module, "prepare_inputs_for_generation")]
    if any(getattr(getattr(module, "config", None), "is_encoder_decoder", False) for module in generators):
        return
    predicts_next = type(task) is LanguageModel or (type(task) is Classification and generators)
    if not predicts_next or not (task.criterion and task.criterion.is_torch):  # a user's own loss may do the shifting
        return
    labels = batch.target
    if isinstance(labels, Padded):
        labels = labels.values.masked_fill(~labels.mask, IGNORED)
    if not isinstance(labels, Tensor) or labels.ndim != 2:
        return
    labelled = labels >= 0
    for tokens in leaves(batch.input):
        if not isinstance(tokens, Tensor) or tokens.shape != labels.shape:
            continue
        are_the_same = torch.equal(tokens[labelled], labels[labelled].to(tokens.dtype))
        are_the_next = (tokens[:, 1:] == labels[:, :-1])[labelled[:, :-1]].all()  # as both are in a text of one letter
        if are_the_same and not are_the_next:
            raise Refused(
                "The labels equal the input, so the model would learn to copy it. Each label must be the next token: "
                "give tokens[:-1] and tokens[1:]. Or use task=model_loss with `labels` among the sample's fields, "
                "since a transformers model shifts them itself."
            )
