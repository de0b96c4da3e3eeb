"""Stable names for our own classes.

A stored config says `_target_: data/table`, after the packaged option, so that moving a file breaks no run.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from trainer.config.files import PACKAGED
from trainer.config.settings import DEFAULT_OPTIONS

# Configs written by 0.1.0 and 0.2.0 hold module paths. These are the ones that have moved since.
_FORMER_PATHS = {
    "trainer.data.arrays.Arrays": "data/arrays",
    "trainer.data.custom.Custom": "data/custom",
    "trainer.data.images.Images": "data/images",
    "trainer.data.mnist.Mnist": "data/mnist",
    "trainer.data.series.Series": "data/series",
    "trainer.data.table.source.Table": "data/table",
    "trainer.data.text.Text": "data/text",
    "trainer.training.distillation.Distillation": "task/distillation",
}


@functools.cache
def _packaged_classes() -> dict[str, str]:
    """For each packaged option, such as `model/mlp`, the dotted path of its class."""
    classes = {}
    for file in sorted(PACKAGED.glob("*/*.yaml")):
        # Every command that reads a config comes here, and parsing sixty files as YAML would be felt.
        if line := re.search(r"^_target_: ([\w.]+)", file.read_text(encoding="utf-8"), re.MULTILINE):
            classes[f"{file.parent.name}/{file.stem}"] = line[1]
    return classes


@functools.cache
def our_classes() -> dict[str, str]:
    """The dotted path of each option whose class is ours. Torch's classes have stable paths of their own."""
    return {name: path for name, path in _packaged_classes().items() if path.startswith("trainer.")}


def default_class(slot: str) -> str:
    return _packaged_classes()[f"{slot}/{DEFAULT_OPTIONS[slot]}"]


def class_path(target: str) -> str:
    """Where the class is today, given its option name or a former path. Any other target is returned as it is."""
    name = _FORMER_PATHS.get(target, target)
    return our_classes().get(name, target) if "/" in name else target


def option_name(target: str) -> str:
    """The stable name of one of our classes. Any other target is returned as it is."""
    path = class_path(target)
    return next((name for name, ours in our_classes().items() if ours == path), target)


def rename_targets(value: Any, rename: Callable[[str], str]) -> Any:
    """A copy of plain config values with every `_target_` passed through `rename`."""
    if isinstance(value, list):
        return [rename_targets(child, rename) for child in value]
    if not isinstance(value, dict):
        return value
    renamed = {name: rename_targets(child, rename) for name, child in value.items()}
    if isinstance(value.get("_target_"), str):
        renamed["_target_"] = rename(value["_target_"])
    return renamed
