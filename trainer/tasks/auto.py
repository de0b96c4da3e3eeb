"""`task=auto`, and the choice of a task's class."""

from torch import nn

from trainer.config.build import build, expect
from trainer.config.imports import locate
from trainer.config.settings import TaskConfig
from trainer.data.encoders.targets import IGNORED
from trainer.data.source import TargetKind
from trainer.errors import Refused
from trainer.schema import Schema
from trainer.tasks.classification import Classification
from trainer.tasks.forecasting import Forecasting
from trainer.tasks.language_model import LanguageModel
from trainer.tasks.losses import Loss
from trainer.tasks.model_loss import ModelLoss
from trainer.tasks.multi_label import MultiLabel
from trainer.tasks.quantiles import Levels
from trainer.tasks.regression import DISTANCES, Regression
from trainer.tasks.task import Task

_FOR_VALUES = (*DISTANCES, nn.PoissonNLLLoss, nn.KLDivLoss, nn.SoftMarginLoss, nn.HingeEmbeddingLoss)


class Auto(Task):
    """Stands for the task that the target calls for, until that has been seen."""

    target_kind = "infer"

    def __init__(self, quantiles: Levels = ()) -> None:
        self.quantiles = quantiles


def wanted_target(config: TaskConfig) -> TargetKind:
    """Where the task is left to be inferred, a loss that takes only values or only classes settles it."""
    if _takes_models_loss(config):
        return ModelLoss.target_kind
    kind: TargetKind = getattr(locate(config.component), "target_kind", "raw")
    if kind == "infer" and config.component.args.get("quantiles"):
        return "values"
    if kind != "infer" or not config.loss:
        return kind
    loss = Loss.named(config.loss)
    if loss.is_a(*_FOR_VALUES):
        return "values"
    return "classes" if loss.is_a(nn.NLLLoss, nn.MultiMarginLoss) or loss.ignore_index != IGNORED else kind


def ignored_label(config: TaskConfig) -> int:
    """The label that the loss leaves out, which is no class."""
    return Loss.named(config.loss).ignore_index if config.loss else IGNORED


def build_task(config: TaskConfig, schema: Schema) -> Task:
    """The task that the config names or, for `auto`, the one that the target calls for. It is not bound yet."""
    if _takes_models_loss(config):
        return ModelLoss()
    component = config.component
    task: Task = expect(component, build(component, offered={"schema": schema}), Task, "a trainer.Task")
    if schema.target is None and task.target_kind not in ("raw", "unused"):
        raise Refused(
            "The samples have no target that is one tensor, number or label. "
            "Use task=model_loss, task=reconstruction or a task class of your own."
        )
    if type(task) is Auto and task.quantiles and schema.target and (schema.target.classes or schema.target.vocab_size):
        raise Refused(f"task.quantiles needs a target of numbers, but it is {schema.target}.")
    if type(task) in (Auto, Classification) and schema.target and schema.target.multi_label:
        return MultiLabel()
    if type(task) is not Auto or not schema.target:
        return task
    if schema.target.vocab_size:
        return LanguageModel()
    if schema.target.classes:
        return Classification()
    return Forecasting(task.quantiles) if "time" in schema.target.dims else Regression(task.quantiles)


def _takes_models_loss(config: TaskConfig) -> bool:
    return config.output == "loss" and not config.loss and locate(config.component) is Auto
