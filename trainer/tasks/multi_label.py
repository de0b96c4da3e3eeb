"""Any number of labels for each sample."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.batch import Batch
from trainer.errors import Refused
from trainer.tasks import metrics
from trainer.tasks.classification import training_shares
from trainer.tasks.task import Task, wide
from trainer.tasks.terms import Count, describe_value


class MultiLabel(Task):
    """The model gives one logit for each label, and any number of the labels may hold."""

    target_kind = "classes"
    default_loss = "BCEWithLogitsLoss"
    known_metrics = metrics.FOR_LABELS
    trivial_name = "the commoner answer"

    def describe(self) -> str:
        return "multi-label classification"

    def default_metrics(self) -> tuple[str, ...]:
        return ("accuracy", "f1", "auroc")

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, Count]:
        assert self.criterion
        if not self.criterion.is_a(nn.MultiLabelMarginLoss):
            return self.criterion(wide(output), batch.target, batch.size, batch.weight)
        holds, places = batch.target.sort(dim=1, descending=True, stable=True)  # it takes the labels' indices, then -1
        return self.criterion(wide(output), places.masked_fill(holds == 0, -1), batch.size, batch.weight)

    def output_meaning(self) -> dict[str, Any]:
        return {"activation": None if self.loss_is(nn.BCELoss) else "sigmoid"}

    def trivial_output(self, batch: Batch) -> Tensor:
        shares = training_shares(self.schema, batch)
        return shares if self.loss_is(nn.BCELoss) else shares.logit()

    def compared(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._as_logits(output), batch.target

    def predict(self, output: Any) -> dict[str, Any]:
        assert self.schema.target and self.schema.target.classes
        labels, logits = self.schema.target.classes, self._as_logits(output)
        chosen = [[label for label, holds in zip(labels, row, strict=True) if holds] for row in (logits > 0).tolist()]
        return {"prediction": chosen, "probabilities": torch.sigmoid(logits)}

    def check(self, output: Any, batch: Batch) -> None:
        if wide(output).shape != batch.target.shape:
            found, wanted = describe_value(output), describe_value(batch.target)
            raise Refused(f"The model's output is {found}, but the target is {wanted}, and each label takes a logit.")
        assert self.criterion
        self.criterion.check_activation(output)

    def _as_logits(self, output: Any) -> Tensor:
        return wide(output).logit(eps=1e-7) if self.loss_is(nn.BCELoss) else wide(output)
