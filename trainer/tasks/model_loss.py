"""`task=model_loss`: the model takes a sample's fields by keyword and returns its own loss, as Hugging Face's do."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.settings import TaskConfig
from trainer.data.batch import Batch, Padded
from trainer.data.encoders.targets import IGNORED
from trainer.data.loading.samples import named_inputs
from trainer.errors import Refused
from trainer.schema import Schema
from trainer.tasks.task import Task
from trainer.tasks.terms import LossValue, describe_value


class ModelLoss(Task):
    """Where `labels` has one for each token, the mean is over the tokens that the model scores."""

    def describe(self) -> str:
        return "the model's own loss"

    @property
    def is_separable(self) -> bool:
        return False

    def bind(self, schema: Schema, config: TaskConfig, model: nn.Module) -> None:
        if config.loss:
            raise Refused("task.loss cannot be set with task=model_loss, where the model computes the loss.")
        super().bind(schema, config, model)
        self._keywords = set(inspect.signature(model.forward).parameters)

    def compute_loss(self, model: Any, batch: Batch) -> LossValue:
        return self._loss_and_output(model, batch)[0]

    def evaluate_batch(self, model: Any, batch: Batch) -> tuple[LossValue, dict[str, Any]]:
        loss, output = self._loss_and_output(model, batch)
        return loss, self.measure(self._scores_in(output), batch) if self.metrics else {}

    def forward(self, model: Callable[..., Any], batch: Batch) -> Any:
        return self._scores_in(self._call(model, self._fields(batch)))

    def compared(self, output: Any, batch: Batch) -> tuple[Any, Any]:
        fields = self._fields(batch)
        if not _has_token_labels(fields) or not isinstance(output, Tensor):
            return output, fields.get("labels", batch.target)
        labels = self._scored(fields["labels"])
        logits, counted = output[:, : labels.shape[1]], labels != IGNORED
        return logits[counted], labels[counted]

    def _loss_and_output(self, model: Any, batch: Batch) -> tuple[LossValue, Any]:
        fields = self._fields(batch)
        if "scores_first_label" not in self.findings and _has_token_labels(fields):
            self.findings["scores_first_label"] = self._scores_first_label(model, batch)
        output = self._call(model, fields)
        loss = self._loss_in(output)
        if not _has_token_labels(fields):
            return loss, output
        count = (self._scored(fields["labels"]) != IGNORED).sum()
        return (torch.where(count > 0, loss, 0) * count, count), output

    def _scores_in(self, output: Any) -> Any:
        """The model's `logits`, or what `task.output` names, or else all that it returns."""
        if self._output not in (None, "loss"):
            return self._pick(output)
        return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)

    def _fields(self, batch: Batch) -> dict[str, Any]:
        """The sample's fields. Padding is an ignored label in `labels`, and is left out of `attention_mask`."""
        fields = named_inputs(batch.input)
        if batch.target is not None:
            fields.setdefault("labels", batch.target)
        first = next(iter(fields.values()))
        if isinstance(first, Padded) and "attention_mask" in self._keywords:
            fields.setdefault("attention_mask", first.mask.long())
        for parameter, name in self._masks.items():
            fields[parameter] = Padded.whole(fields[name]).mask
        labels = fields.get("labels")
        if isinstance(labels, Padded) and labels.values.ndim == 2:
            fields["labels"] = labels.values.masked_fill(~labels.mask, IGNORED)
        return {name: value.values if isinstance(value, Padded) else value for name, value in fields.items()}

    def _call(self, model: Callable[..., Any], fields: dict[str, Any]) -> Any:
        if self.schema.call == "keyword":
            return model(**fields)
        keywords = {name: value for name, value in fields.items() if name not in self.schema.inputs}
        return model(*(fields[name] for name in self.schema.inputs), **keywords)

    def _loss_in(self, output: Any) -> Tensor:
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        if isinstance(loss, tuple):
            loss = loss[0]
        if not isinstance(loss, Tensor) or loss.ndim != 0:
            raise Refused(
                f"task=model_loss: the model returns {describe_value(output)}, with no `loss` that is one number. "
                "Hugging Face models compute it only if the sample has `labels`."
            )
        return loss

    def _scored(self, labels: Tensor) -> Tensor:
        """A causal model shifts the labels itself, so it never scores the first."""
        return labels if self.findings.get("scores_first_label", True) else labels[:, 1:]

    def _scores_first_label(self, model: Callable[..., Any], batch: Batch) -> bool:
        """Found on the trial batch, by seeing whether the loss moves with that label."""
        fields, losses = self._fields(batch), []
        for first in (IGNORED, 0):
            labels = fields["labels"].clamp(min=0)
            labels[:, 0] = first
            devices = [] if labels.is_cpu else [labels.device]
            with torch.no_grad(), torch.random.fork_rng(devices, device_type=labels.device.type):
                losses.append(self._loss_in(self._call(model, fields | {"labels": labels})))
        return not torch.equal(*losses)


def _has_token_labels(fields: dict[str, Any]) -> bool:
    labels = fields.get("labels")
    return isinstance(labels, Tensor) and labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype == torch.int64
