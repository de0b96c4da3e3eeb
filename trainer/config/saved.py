"""A `Config` as plain values and as the YAML that a run keeps. Neither holds a secret."""

from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from trainer import urls
from trainer.config import files
from trainer.config.component import Component
from trainer.config.compose import compose
from trainer.config.draft import Draft, flatten
from trainer.config.fields import Trait, keys_with, setting_names
from trainer.config.options import class_path, option_name, rename_targets
from trainer.config.overrides import Override, escape, unescape
from trainer.config.secret import Secret
from trainer.config.settings import Config, Slot
from trainer.config.validate import validate


def to_values(config: Config) -> dict[str, Any]:
    """What defines the run, without the sweep around it or the keys that hold for one invocation."""
    return _with_templates(_defining_values(config), config.secrets)


def to_yaml(config: Config) -> str:
    """Text is escaped, so that the only interpolations are those that read a secret again."""
    values = files.map_text(rename_targets(_defining_values(config), option_name), escape)
    return OmegaConf.to_yaml(_with_templates(values, config.secrets))


def from_saved(file: files.ConfigFile, overrides: Sequence[Override], trusted: bool) -> Config:
    """A run's config under new overrides. It includes no file and, unless `trusted`, resolves nothing."""
    draft = Draft(file.values if trusted else files.map_text(file.values, lambda text: escape(unescape(text))))
    draft.origins = {".".join(keys): file.origin(keys) for keys in file.lines}
    draft = compose(overrides, start=draft)
    values = draft.resolved(may_lack_variables=not _reads_environment(overrides))
    # The machine that uses a model need not have the logger that it was trained with.
    return validate(values, draft.origins, checks_packages=any(override.key == "loggers" for override in overrides))


def with_values(config: Config, values: dict[str, Any]) -> Config:
    """The config with these `section.key` values, which are taken to be valid."""
    if values.keys() & {"train.epochs", "train.steps"}:
        values = {"train.epochs": None, "train.steps": None} | values
    for key, value in values.items():
        name, _, setting = key.partition(".")
        section = getattr(config, name)
        if not setting:
            section = value
        elif setting in setting_names(section):
            section = replace(section, **{setting: value})
        elif setting == "_target_":  # another class, which takes only the arguments that the user gave
            args = section.component.args
            given = {arg: args[arg] for arg in args if not is_packaged(config, f"{name}.{arg}")}
            section = replace(section, component=replace(section.component, target=class_path(value), args=given))
        else:
            component = replace(section.component, args=section.component.args | {setting: value})
            section = replace(section, component=component)
        config = replace(config, **{name: section})
    return config


def is_packaged(config: Config, key: str) -> bool:
    """Whether the key holds a default or a packaged config's value, and not one that the user gave."""
    return config.origins.get(key, "packaged ").startswith("packaged ")


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """Each key that differs between a stored config and a new one, with both values.

    A key that neither sets is left out: it is newer than the stored config, and holds its default.
    """
    before, after = dict(flatten(to_values(old))), dict(flatten(to_values(new)))
    keys = [key for key in before | after if _is_set(key, old) or _is_set(key, new)]
    pairs = {key: (before.get(key), after.get(key)) for key in keys}
    # A list of one may be written without its brackets.
    return {key: (was, now) for key, (was, now) in pairs.items() if was not in (now, [now]) and [was] != now}


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in a config, or in a part of one, with its dotted key. Paths stay paths, and lists are entered."""
    value = _as_mapping(value) if is_dataclass(value) and not isinstance(value, Secret) else value
    if isinstance(value, dict | list | tuple) and value:
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(child, f"{key}.{name}".lstrip("."))
    else:
        yield key, value


def _reads_environment(overrides: Sequence[Override]) -> bool:
    """A variable that a stored config names may be unset, but one that is named just now may not."""
    return any("${oc.env" in repr(override.value) for override in overrides)


def _is_set(key: str, config: Config) -> bool:
    """Whether a file or an override gave the key, the mapping that holds it, or an item of it."""
    setting = ".".join(key.split(".")[:2])
    return any(f"{given}.".startswith(f"{setting}.") for given in config.origins)


def _defining_values(config: Config) -> dict[str, Any]:
    draft = Draft(_plain(config))
    for key in (*keys_with(Config, Trait.TRANSIENT), "sweep"):
        if draft.has(keys := tuple(key.split("."))):
            draft.delete(keys)
    return draft.values


def _with_templates(value: Any, secrets: dict[str, Secret], key: str = "") -> Any:
    if key in secrets:
        return secrets[key].template
    if isinstance(value, dict):
        return {name: _with_templates(child, secrets, f"{key}.{name}".lstrip(".")) for name, child in value.items()}
    if not isinstance(value, list):
        return value
    if len(value) == 1 and not any(f"{name}.".startswith(f"{key}.0.") for name in secrets):
        return [_with_templates(value[0], secrets, key)]  # one item may have been written without the brackets
    return [_with_templates(child, secrets, f"{key}.{index}") for index, child in enumerate(value)]


def _as_mapping(node: Any) -> dict[str, Any]:
    """A component or a section as it is written in a config."""
    if isinstance(node, Component):
        return {"_target_": node.target, **({"_partial_": True} if node.partial else {}), **node.args}
    of_class = _as_mapping(node.component) if isinstance(node, Slot) else {}
    return of_class | {name: getattr(node, name) for name in setting_names(node)}


def _plain(value: Any) -> Any:
    if isinstance(value, Secret):
        return value.template
    if is_dataclass(value):
        value = _as_mapping(value)
    if isinstance(value, dict):
        return {name: _plain(child) for name, child in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(child) for child in value]
    return urls.shown(value) if isinstance(value, Path) else value
