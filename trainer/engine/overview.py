"""What is being trained on what, in words, and the versions and hardware that a result records."""

import platform
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer import __version__
from trainer.data.source import Split
from trainer.engine.events import Overview
from trainer.engine.state import TrainState
from trainer.optim.groups import is_frozen
from trainer.processes import cores
from trainer.runner.runner import Runner
from trainer.tasks.losses import Loss


def of(state: TrainState, folder: Path) -> Overview:
    length, loader = state.length, state.loader
    details, validates = loader.data.details, bool(loader.validation_splits)
    return Overview(
        folder, state.config, facts(state), details, state.progress.step, length.steps, length.epochs, validates
    )


def facts(state: TrainState) -> dict[str, str]:
    """A line for each heading."""
    schema, splits = state.loader.data.schema, state.loader.data.splits
    names = [name for name in ("train", *state.loader.validation_splits, "test") if name in splits]
    return {
        "data": ", ".join(_split(name, splits[name]) for name in names),
        "input": schema.describe_inputs(),
        "target": str(schema.target or "none, or not one tensor"),
        "model": _model(state),
        "task": _task(state),
        "recipe": _recipe(state),
        "runner": _runner(state.runner),
    }


def _split(name: str, split: Split) -> str:
    if split.size is not None:
        return f"{split.size:,} {name}"
    batches = split.steps_per_epoch(1)  # known without the samples' count only if the batches come ready
    return f"a {name} stream" if batches is None else f"{batches:,} {name} batch{'es' * (batches != 1)}"


def _model(state: TrainState) -> str:
    trained, frozen = _count_parameters(state.model)
    line = f"{state.config.model.component.name}, {trained:,} parameters"
    return f"{line} and {frozen:,} frozen{_eval_mode_remark(state.model)}" if frozen else line


def _task(state: TrainState) -> str:
    parts = [state.task.describe()]
    if isinstance(state.task.criterion, Loss):
        parts.append(state.task.criterion.name)
    trained, frozen = _count_parameters(state.objective.task_tensors)
    if trained:
        parts.append(f"{_plural(trained, 'parameter')} of its own")
    if frozen:
        parts.append(_plural(frozen, "frozen parameter") + _eval_mode_remark(state.objective.task_tensors))
    if state.objective.traits.whole_batch:
        parts.append("computed over the whole step")
    return ", ".join(parts)


def _eval_mode_remark(module: torch.nn.Module) -> str:
    return ", in eval mode" if any(map(is_frozen, module.modules())) else ""


def _count_parameters(module: torch.nn.Module) -> tuple[int, int]:
    """How many train, and how many are frozen."""
    trained = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    return trained, sum(parameter.numel() for parameter in module.parameters()) - trained


def _recipe(state: TrainState) -> str:
    config = state.config
    optimizer = config.optim.component.name
    if config.optim.phases:
        optimizer = " then ".join(
            f"{phase.name} ({type(phase.optimizer.members[0]).__name__})" for phase in state.phases
        )
    if any(phase.optimizer.decays for phase in state.phases):
        optimizer += " with no decay on norms and biases"
    length = _plural(config.train.epochs, "epoch") if config.train.epochs else _plural(config.train.steps or 0, "step")
    batches = "the dataset's batches" if state.loader.has_ready_batches else f"batches of {config.data.batch_size}"
    return f"{optimizer}, {config.schedule.component.name} schedule, {length} in {batches}"


def _runner(runner: Runner) -> str:
    choices = runner.choices
    parts = [
        choices.device,
        choices.precision,
        _plural(choices.replicas, "replica"),
        _plural(choices.threads, "thread"),
    ]
    if choices.replicas > 1:
        parts.append(choices.strategy)
    if choices.compile:
        parts.append("compiled")
    return ", ".join(parts)


def versions() -> dict[str, str]:
    return {
        "trainer": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }


def hardware(runner: Runner) -> dict[str, Any]:
    name = torch.cuda.get_device_name(runner.device) if runner.device.type == "cuda" else platform.machine()
    chosen = {key: value for key, value in vars(runner.choices).items() if key not in ("indices", "gpu_faults")}
    return {"system": platform.system(), "name": name, "cores": cores(), **chosen}


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
