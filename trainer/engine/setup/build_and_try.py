"""Build the objective that is to train, and have a throwaway copy of it tried on the data."""

import copy
import gc
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from trainer.config.settings import Config, ModelConfig
from trainer.data.source import Data
from trainer.engine.dry_run.auto_precision import settle_precision
from trainer.engine.dry_run.call_pattern import find_call_pattern
from trainer.engine.dry_run.dry_run import DryRun, DryRunner
from trainer.engine.dry_run.tracing import traced
from trainer.engine.loader import Loader
from trainer.engine.modes import freeze_helpers, in_eval_mode
from trainer.engine.objective import LossTraits, Objective
from trainer.engine.setup.build_objective import build_objective, has_lazy_layers
from trainer.engine.shortcuts.convolutions import speed_up_convolutions
from trainer.errors import Refused
from trainer.optim.groups import NamedParameters, freeze
from trainer.runner.host import return_freed_memory
from trainer.runner.recompute import recompute_activations
from trainer.runner.runner import Runner
from trainer.runner.strategies.auto import training_bytes, wants_sharding
from trainer.seeding import seed_everything
from trainer.store.checkpoints import Stored
from trainer.torch_internals import has_hooks


def build_and_try(
    config: Config, data: Data, runner: Runner, total_steps: int | None, memory: float, checkpoint: Stored | None
) -> tuple[Loader, Objective, DryRun]:
    """Some data can be presented in two ways, of which a model may take only the second."""
    refusals = []
    for schema in filter(None, (data.schema, data.other_reading)):
        loader = Loader(replace(data, schema=schema), config.data, config.seed, runner)
        try:
            return loader, *_build_and_try(config, loader, total_steps, memory, checkpoint)
        except Refused as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _build_and_try(
    config: Config, loader: Loader, total_steps: int | None, memory: float, checkpoint: Stored | None
) -> tuple[Objective, DryRun]:
    runner, traits = loader.runner, LossTraits(total_steps=total_steps)
    is_resumed = checkpoint is not None
    pin = checkpoint.plain_part("pin") if checkpoint else None

    def make(model: nn.Module | None = None) -> Objective:
        made = build_objective(config, loader.data.schema, runner, traits, model, pin, is_new_run=not is_resumed)
        if has_lazy_layers(made):
            _size_lazy_layers(made, config, loader)
        freeze_helpers(made.task_tensors)
        freeze(NamedParameters(made.model, made.task_tensors), config.optim)
        return made

    objective = make()
    if wants_sharding(runner, objective, memory):
        return_freed_memory(training_bytes(objective))
        # There is no room for a copy, so the first one is the throwaway, and the seed gives the same again.
        dry_run = _dry_run(DryRunner(objective, config, loader), shards=True, is_resumed=is_resumed)
        del objective
        gc.collect()
        objective = make()
    else:
        dry_runner = _try_a_copy(make, objective.model, config, loader, is_resumed)
        dry_run = dry_runner.result
        speed_up_convolutions(objective.model, dry_runner.objective.model, dry_runner.try_batches, config)
    recompute_activations(objective.model, config.runner.recompute)
    return objective, dry_run


def _try_a_copy(
    make: Callable[[nn.Module | None], Objective], model: nn.Module, config: Config, loader: Loader, is_resumed: bool
) -> DryRunner:
    """`make` builds an objective around a model or, given None, around a new one."""
    dry_runner = DryRunner(make(_copy_of(model, config.model)), config, loader)
    try:
        _dry_run(dry_runner, shards=False, is_resumed=is_resumed)
    except Exception as failure:
        if not _has_own_code(config):
            raise
        # It may work only at the real batch size, or only as its constructor made it and not as a copy.
        try:
            dry_runner = DryRunner(make(None), config, loader, at_full_size=True)
            _dry_run(dry_runner, shards=False, is_resumed=is_resumed)
        except Exception:
            raise failure from None
        dry_runner.try_short_batch()
    return dry_runner


def _dry_run(dry_runner: DryRunner, shards: bool, is_resumed: bool) -> DryRun:
    """Try the batches, settle the precision and, where replicas must keep in step, watch the modules' calls."""
    objective, choices = dry_runner.objective, dry_runner.objective.runner.choices
    recompute_activations(objective.model, dry_runner.config.runner.recompute)
    phases = [phase.name for phase in dry_runner.phases]
    written = []
    if choices.replicas > 1 and _has_own_code(
        dry_runner.config
    ):  # first, since an initialisation from data happens once
        written = find_call_pattern(objective, dry_runner.modes, dry_runner.samples, phases, passes=1).written
    dry_run = dry_runner.run()
    if notice := settle_precision(dry_runner, is_resumed):
        dry_run.notices.append(notice)
    if choices.replicas > 1 and (shards or choices.strategy == "ddp" or choices.device == "cuda"):
        dry_run.calls = find_call_pattern(objective, dry_runner.modes, dry_runner.samples, phases)
    dry_run.calls.written = sorted({*written, *dry_run.calls.written})
    return dry_run


def _has_own_code(config: Config) -> bool:
    return not (config.model.component.is_ours and config.task.component.is_ours)


def _copy_of(model: nn.Module, config: ModelConfig) -> nn.Module | None:
    """None if it holds something that cannot be copied, such as a lock, or a hook that may point at the original."""
    if not config.component.is_ours and any(map(has_hooks, model.modules())):
        return None
    # Our own models never write to a frozen weight, so a large one need not be held twice.
    frozen = [weight for weight in model.parameters() if not weight.requires_grad and config.component.is_ours]
    try:
        return copy.deepcopy(model, {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in frozen})
    except Exception:
        return None


def _size_lazy_layers(objective: Objective, config: Config, loader: Loader) -> None:
    """Run a batch in eval mode, from which lazy layers take their shapes."""
    batch = loader.first_batch("train", 2)
    seed_everything(config.seed)
    with in_eval_mode(objective), traced(objective.model, batch, []):
        for phase in config.optim.phases or [None]:
            objective.context.phase = phase
            (objective if objective.calls_model_itself else objective.output)(batch.map(torch.Tensor.clone))
    objective.context.logged.clear()
