"""Several models as one: a module that averages their probabilities or values, and a task that reads its output."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.settings import TaskConfig
from trainer.data.batch import Batch, leaves
from trainer.data.loading.gathered import arrange
from trainer.data.loading.samples import named_inputs
from trainer.engine.objective import Objective
from trainer.errors import Refused
from trainer.schema import Field, Schema
from trainer.tasks.classification import Classification
from trainer.tasks.forecasting import Forecasting
from trainer.tasks.multi_label import MultiLabel
from trainer.tasks.regression import Regression
from trainer.tasks.task import Task

_LEAST_PROBABILITY = 1e-7


class Average(nn.Module):
    """`starts` says where each member's own inputs begin among the ensemble's."""

    def __init__(
        self, members: Sequence[Objective], weights: Sequence[float], starts: Sequence[int], target: Field
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.weights, self.starts, self.target = list(weights), list(starts), target

    def forward(self, inputs: Any) -> Tensor:
        fields, size = list(named_inputs(inputs).values()), next(leaves(inputs)).shape[0]
        answers = []
        for member, weight, start in zip(self.members, self.weights, self.starts, strict=True):
            assert isinstance(member, Objective)
            own = arrange(fields[start : start + len(member.task.schema.inputs)], member.task.schema)
            answers.append(weight * answer(member.task, member.output(Batch(own, None, size))))
        return as_output(torch.stack(answers).sum(0), self.target)


class _TakesAverage(Task):
    """The members' own tasks have called their models and read the outputs, so there is little left to do."""

    masks_inputs = False

    def forward(self, model: Callable[..., Any], batch: Batch) -> Any:
        return model(batch.input)

    @property
    def takes_mask(self) -> bool:
        return self.masks_inputs


class AveragedClasses(_TakesAverage, Classification):
    pass


class AveragedLabels(_TakesAverage, MultiLabel):
    pass


class AveragedValues(_TakesAverage, Regression):
    pass


class AveragedForecasts(_TakesAverage, Forecasting):
    pass


def task_for(members: Sequence[Task], schema: Schema, config: TaskConfig, model: nn.Module) -> Task:
    """A task of the members' kind, with its default loss whatever theirs were."""
    first, target = members[0], schema.target
    task: _TakesAverage
    if isinstance(first, Regression):
        task = (AveragedForecasts if isinstance(first, Forecasting) else AveragedValues)(first.quantiles)
    elif isinstance(first, MultiLabel):
        task = AveragedLabels()
    elif isinstance(first, Classification) and target and target.numel == 1:
        task = AveragedClasses()
    else:
        raise Refused(f"An ensemble averages classes, labels, values or forecasts, and this is {first.describe()}.")
    task.masks_inputs = any(member.takes_mask for member in members)
    task.bind(schema, replace(config, loss=None, output=None), model)
    return task


def answer(task: Task, output: Any) -> Tensor:
    """What is averaged: probabilities, or values in the target's units with any quantiles along a last dimension."""
    if isinstance(task, Regression):
        columns = list(task.predict(output).values())
        return torch.stack(columns, -1) if task.quantiles else columns[0]
    is_logits = task.output_meaning()["activation"] is not None
    scores = output.reshape(output.shape[0], -1)
    if isinstance(task, Classification) and scores.shape[1] > 1:
        return scores.softmax(1) if is_logits else scores / scores.sum(1, keepdim=True)
    probabilities = scores.sigmoid() if is_logits else scores
    return probabilities if isinstance(task, MultiLabel) else torch.cat([1 - probabilities, probabilities], 1)


def as_output(mean: Tensor, target: Field) -> Tensor:
    """An average of answers as the ensemble's task takes it: logits, or values in standard deviations."""
    if target.multi_label:
        return mean.clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY).logit()
    if target.classes:
        return mean.clamp(min=1e-30).log()
    if not target.scale:
        return mean
    has_quantiles = mean.ndim > 1 + len(target.shape)
    centre, scale = (mean.new_tensor(numbers) for numbers in (target.mean, target.scale))
    return (mean - centre[:, None]) / scale[:, None] if has_quantiles else (mean - centre) / scale
