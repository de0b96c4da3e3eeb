"""A task that learns from an earlier run. It lives here, and not with the others, because it opens a run."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from trainer.config.coerce import Within
from trainer.config.settings import Positive
from trainer.data.batch import Batch
from trainer.errors import Refused
from trainer.inference.predictor import Predictor
from trainer.inference.runs import open_run
from trainer.tasks.classification import Classification
from trainer.tasks.terms import Count


@dataclass
class Distillation(Classification):
    """The share `alpha` of the training loss is the divergence from the teacher's softened scores."""

    teacher: Path
    temperature: Positive = 2.0
    alpha: Annotated[float, Within(at_least=0, below=1.000001)] = 0.7

    _teacher_step = None  # of the teacher's checkpoint when this run began

    def describe(self) -> str:
        return f"distillation from {self.teacher.name}"

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, Count]:
        """Evaluation reports the loss on the labels alone, which compares with that of any other run."""
        total, count = super().loss(output, batch)
        if not self.training:
            return total, count
        student = (self.logits(output, batch) / self.temperature).log_softmax(1)
        teacher = (self._teacher_logits(batch, output) / self.temperature).log_softmax(1)
        divergences = nn.functional.kl_div(student, teacher, reduction="none", log_target=True).reshape(batch.size, -1)
        divergence = divergences.sum() if batch.weight is None else divergences.sum(1) @ batch.weight.to(student.dtype)
        return (1 - self.alpha) * total + self.alpha * self.temperature**2 * divergence, count

    def check(self, output: Any, batch: Batch) -> None:
        super().check(output, batch)
        theirs, ours = (
            (schema.describe_inputs(), schema.target and schema.target.classes)
            for schema in (self._teacher.schema, self.schema)
        )
        if theirs != ours:
            raise Refused(f"task.teacher was trained on inputs and classes {theirs}, but this data has {ours}.")

    def state_dict(self) -> dict[str, int]:  # type: ignore[override]
        return {"teacher_step": self._teacher.step}

    def load_state_dict(self, state: dict[str, int]) -> None:  # type: ignore[override]
        """The teacher is not opened here, since a student that only predicts does without it."""
        self._teacher_step = state["teacher_step"]
        vars(self).pop("_teacher", None)

    @torch.no_grad()
    def _teacher_logits(self, batch: Batch, output: Tensor) -> Tensor:
        """Read by the teacher's own task, whose model may give probabilities where this one gives logits."""
        teacher = self._teacher
        scores = teacher.task.forward(teacher.objective.to(output.device).model, batch)
        members = len(output) // len(scores)  # of a student that is an ensemble
        scores = scores.repeat(members, *[1] * (scores.ndim - 1))
        return (teacher.task if isinstance(teacher.task, Classification) else self).logits(scores, batch)

    @cached_property
    def _teacher(self) -> Predictor:
        teacher = open_run(self.teacher)
        if self._teacher_step not in (None, teacher.step):
            raise Refused(f"task.teacher has changed: its best step went from {self._teacher_step} to {teacher.step}.")
        return teacher
