"""Build the data, the model and the task from a config, and make sure that they fit together."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from trainer.config.build import build, expect, parameters, with_defaults
from trainer.config.imports import expose_user_code, locate
from trainer.config.saved import with_values
from trainer.config.settings import DEFAULT_OPTIONS, Config
from trainer.data.batch import Batch
from trainer.data.encoders.encoder import Encoder
from trainer.data.loading.streamed import unaware_of_ranks
from trainer.data.source import Data, Epoch, Request, Source, Step
from trainer.engine import warm_start
from trainer.engine.dry_run import Layer, disposable_copy, try_batch
from trainer.engine.events import Observer
from trainer.engine.recipes import apply_recipe
from trainer.engine.shortcuts.convolutions import speed_up
from trainer.errors import Refused
from trainer.optim.groups import freeze
from trainer.runner.group import Group
from trainer.runner.runner import Runner
from trainer.schema import Schema
from trainer.seeding import seed_everything
from trainer.tasks.auto import build_task, wanted_target
from trainer.tasks.task import Task

_TRIAL_SAMPLES = 5  # more than one and unlike most layer sizes, so that a confusion of dimensions shows
_CHECKED_TARGETS = 64


@dataclass
class Assembly:
    config: Config
    runner: Runner
    data: Data
    model: nn.Module
    task: Task
    layers: list[Layer] = field(default_factory=list)
    derived: dict[str, Any] = field(default_factory=dict)  # the keys that the recipe set
    called: nn.Module | None = None  # what batches go through, where that is only a part of the model

    def steps(self, split: str, **position: Any) -> Generator[Step, None, None]:
        """One pass over a split. `position` gives the fields of `Epoch` that differ from a plain evaluation's."""
        data, runner = self.config.data, self.runner
        usual: Any = {"batch_size": data.batch_size, "workers": data.workers, "memory_limit": data.memory_limit}
        place = {"replicas": runner.group, "dtype": runner.dtype, "device": runner.device}
        epoch = Epoch(self.data.schema, seed=self.config.seed, **(usual | place | position))
        return self.data.splits[split].steps(epoch)


def with_every_default(config: Config) -> Config:
    """The config with its targets imported, their arguments checked, and our classes' defaults written out."""
    expose_user_code(config)
    if wants_range_test(config):
        return with_values(with_every_default(with_values(config, {"optim.lr": 1.0})), {"optim.lr": "auto"})
    slots = {name: getattr(config, name) for name in DEFAULT_OPTIONS}
    filled: Any = {name: replace(slot, component=with_defaults(slot.component)) for name, slot in slots.items()}
    return replace(config, **filled)


def wants_range_test(config: Config) -> bool:
    return config.optim.component.args.get("lr") == "auto"


def assemble(
    config: Config, runner: Runner, observer: Observer, encoder: Encoder | None = None, has_weights: bool = False
) -> Assembly:
    """Every replica does this alone and comes to the same result. A run that goes on brings its `encoder`."""
    with unaware_of_ranks():
        source, request = open_source(config, observer)
        data = source.load(replace(request, encoder=encoder or warm_start.earlier_encoder(config)))
        config, derived = apply_recipe(config, data)
        try:
            assembly = _assemble_and_try(config, runner, data)
        except Refused as refusal:
            if not data.other_reading:
                raise
            try:
                assembly = _assemble_and_try(config, runner, replace(data, schema=data.other_reading))
            except Refused:
                raise refusal from None
    if config.model.weights and not has_weights:
        warm_start.start_from_weights(assembly.model, config, assembly.data, observer.notice)
    if any(each.has_mask for each in data.schema.inputs.values()) and not assembly.task.takes_mask:
        observer.notice("Inputs of different lengths are padded with zeros. A `mask` argument of forward shows where.")
    return replace(assembly, derived=derived)


def open_source(config: Config, observer: Observer) -> tuple[Source, Request]:
    data, model = config.data.component, config.model.component
    source = expect(data, build(data), Source, "a data source; a Dataset goes under data.train, with data=custom")
    sized = {"num_classes", "out_features", "schema"} & parameters(locate(model)).keys() - model.args.keys()
    pretrained = model.args.get("name") if getattr(locate(model), "brings_preprocessing", False) else None
    request = Request(config.data, config.seed, wanted_target(config.task), observer.notice, observer.preparing)
    return source, replace(
        request, needs_classes=bool(sized), pretrained=pretrained, earlier_rows=warm_start.earlier_rows(config)
    )


def build_model(config: Config, schema: Schema, runner: Runner) -> nn.Module:
    component, sizes = config.model.component, build_task(config.task.component, schema).model_sizes(schema)
    seed_everything(config.seed)
    model: nn.Module = expect(component, build(component, offered=sizes), nn.Module, "an nn.Module")
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # the same gradient, in the form that every optimizer and reduction takes
    return model.to(runner.device).double() if runner.dtype == torch.float64 else model.to(runner.device)


def bind_task(config: Config, schema: Schema, model: nn.Module, runner: Runner) -> Task:
    task = build_task(config.task.component, schema)
    task.bind(schema, config.task, model)
    if task.criterion:
        task.criterion.to(runner.device, runner.dtype)
    return task


def _assemble_and_try(config: Config, runner: Runner, data: Data) -> Assembly:
    model = build_model(config, data.schema, runner)
    assembly = Assembly(config, runner, data, model, bind_task(config, data.schema, model, runner))
    micro = config.train.micro_batch_size
    size = min(_TRIAL_SAMPLES, config.data.batch_size, micro if isinstance(micro, int) else _TRIAL_SAMPLES)
    batches = {split: _first_batch(assembly, split, size) for split in data.splits}
    if config.task.loss and assembly.task.criterion and assembly.task.target_kind in ("classes", "values"):
        assembly.task.criterion.check_target(_first_batch(assembly, "train", _CHECKED_TARGETS).target)

    def attempt(candidate: nn.Module, splits: list[str]) -> list[Layer]:
        task = bind_task(config, data.schema, candidate, runner)
        layers = try_batch(candidate, task, batches["train"], runner)
        for split in splits:
            try_batch(candidate, task, batches[split], runner, training=False)
        return layers

    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        seed_everything(config.seed)
        try_batch(model, assembly.task, batches["train"], runner, training=False)
    freeze(model, config.optim)
    candidate = disposable_copy(model, lambda: build_model(config, data.schema, runner))
    evaluated = [split for split in batches if split != "train"]
    assembly.layers = attempt(candidate, evaluated)
    speed_up(model, candidate, lambda changed: attempt(changed, evaluated[:1]))
    return assembly


def _first_batch(assembly: Assembly, split: str, size: int) -> Batch:
    augmented = split == "train" and assembly.data.splits[split].augments
    with closing(assembly.steps(split, batch_size=size, replicas=Group(), workers=0, training=augmented)) as steps:
        step = next(steps, None)
    if step is None:
        raise Refused(f"data.{split} has no samples the second time it is read. Its __iter__ must start afresh.")
    return assembly.runner.place(step.batch)
