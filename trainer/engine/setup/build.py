"""`build`: from a config and its data to a state that is ready to step. Every verb that trains comes through here."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import nn

from trainer.config.component import located
from trainer.config.settings import Config
from trainer.data.loading.streamed import unaware_of_ranks
from trainer.data.source import Data
from trainer.engine.blending import Blending
from trainer.engine.callbacks import Callbacks, build_callbacks
from trainer.engine.dry_run.dry_run import DryRun
from trainer.engine.events import Observer
from trainer.engine.loader import Loader, steps_per_epoch
from trainer.engine.means import RunningMeans
from trainer.engine.modes import Modes
from trainer.engine.objective import LossTraits, Objective
from trainer.engine.profiling import Profiler
from trainer.engine.progress import Progress
from trainer.engine.setup import fine_tuning, warm_start
from trainer.engine.setup.build_and_try import build_and_try
from trainer.engine.setup.distribute import distribute
from trainer.engine.setup.monitor import monitor_direction
from trainer.engine.shortcuts.frozen_features import use_frozen_features
from trainer.engine.shortcuts.length_groups import group_by_length
from trainer.engine.show_generations import ShowGenerations
from trainer.engine.state import TrainState, load_part, receive
from trainer.errors import Refused, abridge
from trainer.models.blend.model import Blend
from trainer.optim.averaging import WeightAverage
from trainer.optim.groups import NamedParameters
from trainer.optim.optimizer import Optimizer
from trainer.optim.phases import Phase, plan_phases
from trainer.optim.scheduler import Length, build_scheduler, refuse_doubts
from trainer.runner.determinism import settling_determinism
from trainer.runner.runner import Runner
from trainer.runner.strategies.auto import memory_for_each
from trainer.schema import Schema
from trainer.seeding import derive, seed_everything
from trainer.store.checkpoints import Stored


def build(
    config: Config, data: Data, runner: Runner, observer: Observer, checkpoint: Stored | None = None
) -> TrainState:
    """Every replica calls this at the same time. Whatever cannot work is refused here, before anything is written."""
    group, length = runner.group, _length(config, data)
    memory = memory_for_each(runner)
    with group.sharing_errors(), unaware_of_ranks():
        with _settling_kernels(config, runner, observer.notice):
            loader, objective, dry_run = build_and_try(config, data, runner, length.steps, memory, checkpoint)
        model, task, modes = objective.model, objective.task, Modes(objective)
        if config.model.weights and not checkpoint:
            warm_start.start_from_weights(model, config, loader.data, observer.notice)
        unsaved_base = fine_tuning.base_to_store(model) if group.is_leader and not checkpoint else {}
        if runner.half_type:
            fine_tuning.narrow_frozen_weights(model, runner.half_type)
        _refuse_uncuttable(config, objective.traits, loader)
        for notice in _notices(loader.data.schema, objective, modes, dry_run):
            observer.notice(notice)

    strategy = distribute(config, objective, dry_run, memory, observer.notice)
    parts = receive(checkpoint, objective, strategy) if checkpoint else {}

    with group.sharing_errors(), unaware_of_ranks():
        load_part("model", model, parts)
        load_part("task_tensors", objective.task_tensors, parts)
        group_by_length(objective)
        loader = use_frozen_features(config, objective, loader, observer)
        if runner.choices.compile:
            objective.compile_training()

    with group.sharing_errors():
        monitor, where = config.train.monitor, located("train.monitor", config.origins)
        splits = loader.validation_splits
        higher_is_better = monitor_direction(monitor, config.train.monitor_mode, where, task, dry_run, splits)
        parameters = NamedParameters(model, objective.task_tensors)
        callbacks = _build_callbacks(config, model, loader, length, observer.notice)
        state = TrainState(
            config=config,
            runner=runner,
            strategy=strategy,
            loader=loader,
            length=length,
            higher_is_better=higher_is_better,
            dry_run=dry_run,
            model=model,
            task=task,
            objective=objective,
            modes=modes,
            parameters=parameters,
            phases=_build_phases(config, parameters, length, higher_is_better, objective.traits),
            average=WeightAverage(model, config.train.ema) if config.train.ema else None,
            callbacks=callbacks,
            progress=Progress(),
            means=RunningMeans(group),
            unsaved_base=unsaved_base,
        )
        _refuse_unworkable(state)
        state.load_state_dict(parts)
    return state


def _settling_kernels(config: Config, runner: Runner, notice: Callable[[str], None]) -> AbstractContextManager[None]:
    """A CPU's kernels repeat exactly as they are."""
    wanted = config.runner.deterministic
    return settling_determinism(wanted is True, notice) if wanted and runner.device.type == "cuda" else nullcontext()


def _build_callbacks(
    config: Config, model: nn.Module, loader: Loader, length: Length, notice: Callable[[str], None]
) -> Callbacks:
    """The user's, and then those of ours that the config calls for."""
    seed_everything(derive(config.seed, "callbacks"))
    callbacks = build_callbacks(config.callbacks)
    if config.train.profile and loader.runner.group.is_leader:
        callbacks["train.profile"] = Profiler(length.steps, notice)
    if isinstance(model, Blend):
        callbacks["model=blend"] = Blending(model, config, loader, length)
    if count := config.train.show_generations:
        callbacks["train.show_generations"] = ShowGenerations(count, loader, notice)
    return Callbacks(callbacks)


def _build_phases(
    config: Config, parameters: NamedParameters, length: Length, higher_is_better: bool, traits: LossTraits
) -> list[Phase]:
    refuse_doubts(config.schedule, higher_is_better)
    phases = []
    for plan in plan_phases(config.optim, parameters):
        optimizer = Optimizer(plan.config, parameters, plan.parameters, is_private=not config.callbacks)
        scheduler = build_scheduler(optimizer, config.schedule, length, higher_is_better)
        others = [parameter for parameter in parameters.names if parameter not in plan.parameters]
        spared = others if traits.freezes_other_phases else []
        phases.append(Phase(plan.name, plan.repeat, optimizer, scheduler, spared))
    return phases


def _length(config: Config, data: Data) -> Length:
    per_epoch = steps_per_epoch(data, config.data)
    if per_epoch is None:
        return Length(config.train.steps, config.train.epochs)
    steps = config.train.steps or (config.train.epochs or 0) * per_epoch
    return Length(steps, math.ceil(steps / per_epoch))


def _refuse_uncuttable(config: Config, traits: LossTraits, loader: Loader) -> None:
    micro = config.train.micro_batch_size
    batch_size = math.inf if loader.has_ready_batches else config.data.batch_size
    is_cut = loader.runner.choices.replicas > 1 or micro == "auto" or (micro or math.inf) < batch_size
    if is_cut and traits.whole_batch and traits.output_axes is None:
        remedy = "Use one replica and no train.micro_batch_size"
        if not config.optim.phases:
            remedy += ", or give your task a forward(model, batch) with a row for each sample and a loss(output, batch)"
        raise Refused(
            "The loss couples the samples of a batch, or is not their mean, so micro-batches and replicas would change "
            f"it. {remedy}. If each part's own loss is what you want, set task.whole_batch=false."
        )


def _refuse_unworkable(state: TrainState) -> None:
    config = state.config
    if state.runner.scaler.is_enabled() and any(phase.optimizer.needs_closure for phase in state.phases):
        raise Refused(f"{config.optim.component.name} cannot run in fp16. Set runner.precision=fp32 or bf16.")
    needs = {
        "train.patience": config.train.patience,
        "The plateau schedule": state.phases[0].scheduler.needs_validation,
    }
    for what, needs_validation in needs.items():
        if needs_validation and not state.loader.validation_splits:
            raise Refused(f"{located(what, config.origins)} needs a validation split, and this data has none.")


def _notices(schema: Schema, objective: Objective, modes: Modes, dry_run: DryRun) -> list[str]:
    notices = [*objective.runner.choices.gpu_faults, *dry_run.notices]
    if modes.kept_in_eval_mode:
        notices.append(f"Staying in eval mode, as the constructor left them: {abridge(modes.kept_in_eval_mode, 6)}.")
    is_padded = any(field.has_mask for field in schema.inputs.values())
    if is_padded and not objective.task.takes_mask and not objective.calls_model_itself:
        notices.append("Inputs of different lengths are padded with zeros. A `mask` argument of forward shows where.")
    return notices
