"""`task=auto`, and the choice of a task's class."""

from torch import nn

from trainer.config.build import build, expect
from trainer.config.component import Component
from trainer.config.imports import locate
from trainer.config.settings import TaskConfig
from trainer.data.source import TargetKind
from trainer.errors import Refused
from trainer.schema import Schema
from trainer.tasks.classification import Classification
from trainer.tasks.forecasting import Forecasting
from trainer.tasks.language_model import LanguageModel
from trainer.tasks.losses import Loss
from trainer.tasks.multi_label import MultiLabel
from trainer.tasks.regression import DISTANCES, Regression
from trainer.tasks.task import Task

_FOR_VALUES = (*DISTANCES, nn.PoissonNLLLoss, nn.KLDivLoss, nn.SoftMarginLoss, nn.HingeEmbeddingLoss)


class Auto(Task):
    """Stands for the task that the target calls for, until that has been seen."""

    target_kind = "infer"


def wanted_target(config: TaskConfig) -> TargetKind:
    """Where the task is left to be inferred, a loss that takes only values or only classes settles it."""
    kind: TargetKind = getattr(locate(config.component), "target_kind", "raw")
    if kind != "infer" or not config.loss:
        return kind
    loss = Loss.named(config.loss)
    return "values" if loss.is_a(*_FOR_VALUES) else "classes" if loss.is_a(nn.NLLLoss, nn.MultiMarginLoss) else kind


def build_task(component: Component, schema: Schema) -> Task:
    task: Task = expect(component, build(component, offered={"schema": schema}), Task, "a trainer.Task")
    if schema.target is None and task.target_kind not in ("raw", "unused"):
        raise Refused("The target is not one tensor, number or label, so it takes a task class of your own.")
    if type(task) in (Auto, Classification) and schema.target and schema.target.multi_label:
        return MultiLabel()
    if type(task) is not Auto or not schema.target:
        return task
    if schema.target.vocab_size:
        return LanguageModel()
    if schema.target.classes:
        return Classification()
    return Forecasting() if "time" in schema.target.dims else Regression()
