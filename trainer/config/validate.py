"""Turn plain values into a typed `Config`, refusing whatever does not fit."""

import os
from dataclasses import MISSING, fields, is_dataclass, replace
from typing import Any, get_args, get_origin

from trainer.config.coerce import Mismatch, coerce, complaint, takes_component
from trainer.config.component import Component, located
from trainer.config.fields import Trait, annotations, bare, declares, setting_names
from trainer.config.find_secrets import find_secrets
from trainer.config.options import class_path
from trainer.config.own_keys import intended_key
from trainer.config.paths import names_existing_path
from trainer.config.settings import Config, Slot
from trainer.errors import Refused, require, suggest


def validate(values: dict[str, Any], origins: dict[str, str], checks_packages: bool = True) -> Config:
    """The config of these resolved values. `origins` says where each key was set, for the messages."""
    values, secrets = find_secrets(values)
    config: Config = replace(_Validator(origins).section(Config, values, ""), origins=origins, secrets=secrets)
    train = config.train
    if train.epochs is None and train.steps is None:
        raise Refused(f"{located('train.epochs', origins)}: set either train.epochs or train.steps.")
    if config.run.resume and config.run.dir is None:
        raise Refused(f"{located('run.resume', origins)} needs run.dir, the folder to start or continue.")
    if (config.data.val_fraction or 0) + (config.data.test_fraction or 0) >= 1:
        raise Refused(f"{located('data.val_fraction', origins)} and data.test_fraction leave nothing to train on.")
    if checks_packages:
        _require_packages(config)
    if "/" not in train.monitor:
        config = replace(config, train=replace(train, monitor=f"val/{train.monitor}"))
    return config


def _require_packages(config: Config) -> None:
    """Name what has to be installed at once, and before anything is downloaded."""
    if config.model.component.target == class_path("model/huggingface"):
        require("model=huggingface", "transformers", *(["peft"] if config.lora.rank else []))
    for name in config.loggers:
        if isinstance(name, str):
            require(f"{located('loggers', config.origins)}: {name}", name)


class _Validator:
    def __init__(self, origins: dict[str, str]) -> None:
        self.origins = origins

    def section(self, kind: Any, values: Any, key: str) -> Any:
        if not isinstance(values, dict):
            raise Refused(f"{located(key, self.origins)}: expected keys and values, got {values!r}.")
        prefix = f"{key}." if key else ""
        names, hints = setting_names(kind), annotations(kind)
        settings = {name: self._value(values[name], hints[name], prefix + name) for name in names if name in values}
        rest = {name: value for name, value in values.items() if name not in names}
        if issubclass(kind, Slot):
            settings["component"] = replace(self._component(rest, key), siblings=tuple(names))
        elif rest:
            name, value = next(iter(rest.items()))
            hint = _hint(str(name), value, names, prefix)
            raise Refused(f"Unknown key {located(f'{prefix}{name}', self.origins)}. {hint}")
        for field in fields(kind):
            if field.name not in settings and field.default is MISSING and field.default_factory is MISSING:
                raise Refused(f"{located(prefix + field.name, self.origins)} needs a value.")
        return kind(**settings)

    def _value(self, value: Any, annotation: Any, key: str) -> Any:
        kind = bare(annotation)
        if is_dataclass(kind):
            return self.section(kind, value, key)
        if get_origin(kind) is tuple and is_dataclass(item_kind := get_args(kind)[0]):
            items = value if isinstance(value, list) else [value]
            return tuple(self.section(item_kind, item, f"{key}.{index}") for index, item in enumerate(items))
        if declares(annotation, Trait.PATH_IF_IT_EXISTS):
            value = self._argument(value, key)
        try:
            return coerce(self._argument(value, key) if takes_component(annotation) else value, annotation)
        except Mismatch:
            raise Refused(f"{located(key, self.origins)}: {complaint(value, annotation)}") from None

    def _component(self, values: dict[str, Any], key: str) -> Component:
        arguments = dict(values)
        target, partial = arguments.pop("_target_", None), arguments.pop("_partial_", False)
        target = class_path(target) if isinstance(target, str) else target
        if not isinstance(target, str) or not all(part.isidentifier() for part in target.split(".")):
            where = located(f"{key}._target_", self.origins)
            raise Refused(f"{where}: expected a dotted name such as nets.Mlp, got {target!r}.")
        guess_paths = not target.startswith("trainer.")  # our classes declare theirs
        arguments = {name: self._argument(value, f"{key}.{name}", guess_paths) for name, value in arguments.items()}
        return Component(target, arguments, self._value(partial, bool, f"{key}._partial_"), key, self.origins)

    def _argument(self, value: Any, key: str, guess_paths: bool = True) -> Any:
        """The value with each `_target_` in it as a component and, with `guess_paths`, each path made absolute."""
        if isinstance(value, dict) and "_target_" in value:
            return self._component(value, key)
        if isinstance(value, dict):
            return {name: self._argument(child, f"{key}.{name}", guess_paths) for name, child in value.items()}
        if isinstance(value, list):
            return [self._argument(child, f"{key}.{index}", guess_paths) for index, child in enumerate(value)]
        if guess_paths and isinstance(value, str) and names_existing_path(value, key):
            return os.path.abspath(value)  # so that the run resumes from any folder
        return value


def _hint(unknown: str, value: Any, names: list[str], prefix: str) -> str:
    """The nearest name, or the full key of a setting that was put in the wrong section or has another tool's name."""
    intended = intended_key(unknown)
    if unknown == "trainer" and isinstance(value, dict):  # Lightning's section
        intended = next(filter(None, map(intended_key, value)), None)
    return f"Did you mean {intended}?" if intended else suggest(unknown, names, prefix)
