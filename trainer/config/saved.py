"""A `Config` as plain values and as the YAML that a run keeps."""

from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from trainer import urls
from trainer.config import files
from trainer.config.component import Component
from trainer.config.compose import compose
from trainer.config.draft import Draft, flatten
from trainer.config.fields import setting_names
from trainer.config.options import option_name, rename_targets
from trainer.config.overrides import Override, escape, unescape
from trainer.config.settings import TRANSIENT_KEYS, Config, Slot
from trainer.config.validate import validate


def to_values(config: Config) -> dict[str, Any]:
    """What defines the run, without the sweep around it or the keys that hold for one invocation."""
    draft = Draft(_plain(config))
    for key in (*TRANSIENT_KEYS, "sweep"):
        draft.delete(tuple(key.split(".")))
    return draft.values


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(files.map_text(rename_targets(to_values(config), option_name), escape))


def read_saved(path: Path, overrides: Sequence[Override] = ()) -> Config:
    return from_saved(files.read(path), overrides)


def from_saved(file: files.ConfigFile, overrides: Sequence[Override] = ()) -> Config:
    """A run's config under new overrides. It may be a stranger's, so it includes nothing and resolves nothing."""
    draft = Draft(files.map_text(file.values, lambda text: escape(unescape(text))))
    draft.origins = {".".join(keys): file.origin(keys) for keys in file.lines}
    draft = compose(overrides, start=draft)
    return validate(draft.resolved(), draft.origins)


def with_values(config: Config, values: dict[str, Any]) -> Config:
    """The config with these `section.key` values, which are taken to be valid."""
    if values.keys() & {"train.epochs", "train.steps"}:
        values = {"train.epochs": None, "train.steps": None} | values
    for key, value in values.items():
        name, _, setting = key.partition(".")
        section = getattr(config, name)
        if setting in setting_names(section):
            section = replace(section, **{setting: value})
        else:
            component = replace(section.component, args=section.component.args | {setting: value})
            section = replace(section, component=component)
        config = replace(config, **{name: section})
    return config


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """Each key that differs between a stored config and a new one, with both values.

    A key that neither sets is left out: it is newer than the stored config, and holds its default.
    """
    before, after = dict(flatten(to_values(old))), dict(flatten(to_values(new)))
    keys = [key for key in before | after if _is_set(key, old) or _is_set(key, new)]
    return {key: (before.get(key), after.get(key)) for key in keys if before.get(key) != after.get(key)}


def _is_set(key: str, config: Config) -> bool:
    """Whether a file or an override gave the key, the mapping that holds it, or an item of it."""
    setting = ".".join(key.split(".")[:2])
    return any(f"{given}.".startswith(f"{setting}.") for given in config.origins)


def _plain(value: Any) -> Any:
    if isinstance(value, Component):
        return {"_target_": value.target, **({"_partial_": True} if value.partial else {}), **_plain(value.args)}
    if is_dataclass(value):
        own = _plain(value.component) if isinstance(value, Slot) else {}
        return own | {name: _plain(getattr(value, name)) for name in setting_names(value)}
    if isinstance(value, dict):
        return {name: _plain(child) for name, child in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(child) for child in value]
    return urls.shown(value) if isinstance(value, Path) else value
