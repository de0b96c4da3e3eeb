"""Try the optimizers and metrics that a user brings, which would otherwise fail only after training had begun."""

import warnings
from typing import Any

import torch

from trainer.data.batch import Batch, map_tensors
from trainer.engine.dry_run.tracing import MISFITS
from trainer.engine.objective import Objective
from trainer.errors import Refused, user_frames
from trainer.optim.groups import NamedParameters
from trainer.optim.optimizer import Optimizer
from trainer.optim.phases import PhasePlan
from trainer.tasks.task import Task
from trainer.tasks.terms import describe_value


def try_own_optimizer(phase: PhasePlan, objective: Objective) -> None:
    """Refuse one that is not torch's and wants what a step does not give, such as second derivatives."""
    component = phase.config.component
    if component.target.startswith("torch.optim."):
        return
    optimizer = Optimizer(phase.config, NamedParameters(objective.model, objective.task_tensors), phase.parameters)
    if optimizer.needs_closure:
        return
    for parameter in optimizer.parameters:
        parameter.grad = torch.full_like(parameter, 1e-3) if parameter.requires_grad else None
    weights = [parameter.detach().clone() for parameter in optimizer.parameters]
    try:
        optimizer.step()
    except Exception as error:
        refusal = f"{component.where('_target_')}: {component.name} cannot take a plain step(): {error}"
        raise Refused(f"{refusal}\n{user_frames(error)}".strip()) from None
    optimizer.zero_grad()
    for parameter, weight in zip(optimizer.parameters, weights, strict=True):
        parameter.detach().copy_(weight)


def try_metrics(task: Task, output: Any, batch: Batch) -> None:
    """Refuse a metric that does not fit this output and target."""
    for name, metric in task.metrics.items():
        if metric.takes_quantiles:
            continue
        given: tuple[Any, ...] = (output, batch.target)
        try:
            given = task.given_to(metric, output, task.compared(output, batch))
            rows = map_tensors(lambda tensor: tensor.detach().cpu(), metric.measure(*given))
            with warnings.catch_warnings(action="ignore"):  # a few samples leave some metrics undefined
                if metric.accumulator is not None:
                    metric.accumulator.reset()
                    metric.accumulator.update(*rows)
                metric.compute(rows)
        except ValueError:
            continue  # which is how scikit-learn's say that they are undefined
        except MISFITS as error:
            shapes = " and the target ".join(map(describe_value, given))
            refusal = f"task.metrics: {name} does not fit the output {shapes}: {error}"
            raise Refused(f"{refusal}\n{user_frames(error)}".strip()) from None
