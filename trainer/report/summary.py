"""Runs as they lie on disk, side by side. Nothing here builds or imports anything that a run names."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.draft import flatten
from trainer.config.files import read_quickly
from trainer.config.options import class_path
from trainer.report.text import duration, number, value
from trainer.store.folder import is_ensemble, is_sweep
from trainer.store.result import Result


@dataclass
class Summary:
    path: Path
    name: str
    config: dict[str, Any]  # by dotted key; empty for a sweep
    result: Result


def summarise(paths: Sequence[Path]) -> list[Summary]:
    common = os.path.commonpath([path.absolute().parent for path in paths])
    return [
        Summary(path, os.path.relpath(path, common), {} if is_sweep(path) else _config(path), Result.read(path))
        for path in paths
    ]


def differing_keys(runs: Sequence[Summary]) -> list[str]:
    """The keys whose values differ, but for arguments that are absent only because a run chose another class."""
    configs = [run.config for run in runs if run.config]
    keys = dict.fromkeys(key for config in configs for key in config if not key.startswith("run."))
    varies = {key: len({repr(config.get(key)) for config in configs}) > 1 for key in keys}

    def matters(key: str) -> bool:
        present = {repr(config[key]) for config in configs if key in config}
        return varies[key] and (len(present) > 1 or not varies.get(key.rpartition(".")[0]))

    return list(filter(matters, keys))


def table_rows(runs: Sequence[Summary]) -> list[dict[str, str]]:
    """For each run: how it ended, the keys that differ, and its loss and foremost metric."""
    keys = differing_keys(runs)
    metrics: dict[str, None] = {}
    for run in runs:
        for split in ("val/", "test/"):
            named = [key for key in run.result.metrics if key.startswith(split) and not key.endswith("/count")]
            monitored = [key for key in named if key == run.config.get("train.monitor")]
            metrics |= dict.fromkeys([*monitored, *(named[:2] if split == "val/" else named[1:2] or named)])
    return [
        {
            "run": run.name,
            "status": _status(run),
            "steps": number(run.result.steps or None),
            "time": duration(run.result.seconds),
            **{key: value(run.config[key]) if key in run.config else "" for key in keys},
            **{key: number(run.result.metrics.get(key)) for key in metrics},
        }
        for run in runs
    ]


def _status(run: Summary) -> str:
    if is_ensemble(run.path):
        return "ensemble"
    return run.result.status if run.config else f"sweep, {run.result.status}"


def _config(path: Path) -> dict[str, Any]:
    """A run's config by dotted key, with each `_target_` shortened to its class and put under its slot's name."""
    flat = dict(flatten(read_quickly(path / "config.yaml")))
    classes = {key: class_path(str(flat[key])).rpartition(".")[2] for key in flat if key.endswith("._target_")}
    return {key.removesuffix("._target_"): setting for key, setting in (flat | classes).items()}
