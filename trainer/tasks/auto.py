"""`task=auto`, and the choice of a task's class."""

from trainer.config.build import build, expect
from trainer.config.component import Component
from trainer.config.imports import locate
from trainer.data.source import TargetKind
from trainer.errors import Refused
from trainer.schema import Schema
from trainer.tasks.classification import Classification, MultiLabel
from trainer.tasks.regression import Regression
from trainer.tasks.task import Task


class Auto(Task):
    """Stands for classification or regression until the target has been seen."""

    target_kind = "infer"


def wanted_target(component: Component) -> TargetKind:
    return getattr(locate(component), "target_kind", "raw")


def build_task(component: Component, schema: Schema) -> Task:
    task: Task = expect(component, build(component, offered={"schema": schema}), Task, "a trainer.Task")
    if schema.target is None and task.target_kind != "raw":
        raise Refused("The target is not one tensor, number or label, so it takes a task class of your own.")
    if type(task) in (Auto, Classification) and schema.target and schema.target.multi_label:
        return MultiLabel()
    if type(task) is Auto:
        return Classification() if schema.target and schema.target.classes else Regression()
    return task
