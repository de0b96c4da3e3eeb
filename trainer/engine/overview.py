"""What is being trained on what, in words, and the versions and hardware that a result records."""

import platform
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer import __version__
from trainer.engine.events import Overview
from trainer.engine.state import Session
from trainer.processes import cores
from trainer.runner.runner import Runner


def of(session: Session, folder: Path) -> Overview:
    steps, epochs, details = session.length.steps, session.length.epochs, session.assembly.data.details
    step = session.progress.step
    return Overview(folder, session.config, facts(session), details, step, steps, epochs, session.validates)


def facts(session: Session) -> dict[str, str]:
    assembly, config = session.assembly, session.config
    schema, task, choices = assembly.data.schema, assembly.task, assembly.runner.choices
    splits = assembly.data.splits
    sizes = {name: splits[name].size for name in ("train", "val", "test") if name in splits}
    trained = sum(each.numel() for each in assembly.model.parameters() if each.requires_grad)
    frozen = sum(each.numel() for each in assembly.model.parameters()) - trained
    length = _plural(config.train.epochs, "epoch") if config.train.epochs else _plural(config.train.steps or 0, "step")
    return {
        "data": ", ".join(f"{'a stream of' if size is None else f'{size:,}'} {name}" for name, size in sizes.items()),
        "input": schema.describe_inputs(),
        "target": str(schema.target or "not one tensor"),
        "model": f"{config.model.component.name}, {trained:,} parameters" + f" and {frozen:,} frozen" * (frozen > 0),
        "task": task.describe() + (f", {task.criterion.name}" if task.criterion else ""),
        "recipe": f"{config.optim.component.name}, {config.schedule.component.name} schedule, "
        f"{length} in batches of {config.data.batch_size}",
        "runner": f"{choices.device}, {choices.precision}, {_plural(choices.replicas, 'replica')}, "
        f"{_plural(choices.threads, 'thread')}{', compiled' * choices.compile}",
    }


def versions() -> dict[str, str]:
    return {
        "trainer": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }


def hardware(runner: Runner) -> dict[str, Any]:
    name = torch.cuda.get_device_name(runner.device) if runner.device.type == "cuda" else platform.machine()
    chosen = {key: value for key, value in vars(runner.choices).items() if key != "indices"}
    return {"system": platform.system(), "name": name, "cores": cores(), **chosen}


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
