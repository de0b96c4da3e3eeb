"""Take a sweep's identity, by composing each variant of its config that could read other files."""

import copy
import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainer import urls
from trainer.config.build import checked_arguments
from trainer.config.component import components_in
from trainer.config.fields import Trait
from trainer.config.imports import expose_user_code, locate, user_module_digests
from trainer.config.options import option_name, rename_targets
from trainer.config.saved import leaves, to_values
from trainer.config.settings import DEFAULT_OPTIONS, PATH_KEYS, Config, has_trait
from trainer.engine.events import Observer
from trainer.engine.setup.prepare import load_data
from trainer.errors import Refused, Unwritable
from trainer.remote.copies import fetch
from trainer.sweep.identity import Fingerprints, Identity, content_digest
from trainer.sweep.plan import Plan
from trainer.sweep.space import Dimension, Setting

_MOST_COMBINATIONS = 1_000
_ANY_TRIAL = Path(os.sep, "any-trial")  # for `${hydra:runtime.output_dir}`
_SPLIT_KEYS = {*PATH_KEYS, *PATH_KEYS.values()}  # what these name is fingerprinted by loading it


def identify(plan: Plan, loaded: Config, fingerprints: Fingerprints, observer: Observer) -> Identity:
    """Call this in a child process: it loads each swept data set but the one that was `loaded` already."""
    space = [_described(dimension) for dimension in plan.space]
    identity = Identity({"space": space, "repeats": plan.repeats, "metric": plan.metric, "sampler": plan.sampler})
    # The time of day tells no sweep from another.
    timeless = copy.copy(plan)
    timeless.project = replace(plan.project, began=0)
    known_data = {_data_signature(loaded): fingerprints}
    first_values: dict[str, Any] = {}
    for number, setting in enumerate(_variants(plan)):
        suffix = f" [{number}]" if number else ""
        try:
            config = plan.trial_config(setting, _ANY_TRIAL)
        except Refused:  # its trials will fail, and the others go on
            identity.settings[f"setting{suffix}"] = "refused"
            continue
        values = _defining_values(timeless.config(setting, _ANY_TRIAL), paths=_paths(config))
        differing = {key: value for key, value in values.items() if (key, value) not in first_values.items()}
        identity.settings |= {key + suffix: value for key, value in differing.items()}
        first_values = first_values or values

        _import_targets(config)
        signature = _data_signature(config)
        if signature not in known_data:
            known_data[signature] = _data_fingerprints(config, observer)
        identity.inputs |= {key + suffix: fingerprint for key, fingerprint in known_data[signature].items()}
        _add_files(identity, config, suffix)
        for key, secret in config.secrets.items():
            if secret.is_argument and not has_trait(key, Trait.INCIDENTAL):
                identity.secrets |= secret.named_values(key + suffix)
    modules = user_module_digests(loaded.run.code)
    identity.own_files |= {f"Your module {name}": digest for name, digest in modules.items()}
    return identity


def _variants(plan: Plan) -> Iterator[Setting]:
    """The first setting; then each other choice of each key; then combinations of the keys that choose files."""
    seeds = [Dimension("seed", plan.seeds)] if plan.seeds else []
    first = plan.first_setting | plan.repeats[0]
    yield first
    choose_files = []
    for dimension in [*plan.space, *seeds]:
        others = [first | {dimension.key: choice} for choice in (dimension.choices or [])[1:]]
        # One number stands for the rest, so that a long range is not composed thousands of times.
        tried = others[:1] if _is_numeric(dimension) else others
        if any(_files_named(plan, setting) != _files_named(plan, first) for setting in tried):
            choose_files.append(dimension)
        if dimension in choose_files or not _is_numeric(dimension):
            yield from others
    if len(choose_files) > 1:
        keys = [dimension.key for dimension in choose_files]
        combinations = itertools.product(*(dimension.choices or [] for dimension in choose_files))
        for choices in itertools.islice(combinations, _MOST_COMBINATIONS):
            yield first | dict(zip(keys, choices, strict=True))


def _is_numeric(dimension: Dimension) -> bool:
    return all(isinstance(choice, int | float) for choice in dimension.choices or [])


def _described(dimension: Dimension) -> dict[str, Any]:
    """Choices that are not numbers may be one machine's paths. Their variants say what they stand for."""
    return asdict(dimension) | ({} if _is_numeric(dimension) else {"choices": len(dimension.choices or [])})


def _files_named(plan: Plan, setting: Setting) -> dict[str, Path]:
    try:
        return _paths(plan.trial_config(setting, _ANY_TRIAL))
    except Refused:
        return {}


def _paths(config: Config) -> dict[str, Path]:
    """The keys that name a file or a folder, but for those that never change a result."""
    values = dict(leaves(config))
    for slot in DEFAULT_OPTIONS:
        if (component := getattr(config, slot).component).is_ours:
            values |= leaves(checked_arguments(component), slot)  # which makes a path of a URL
    paths = {key: Path(value) for key, value in values.items() if isinstance(value, Path | str)}
    absolute = {key: path for key, path in paths.items() if path.is_absolute() and path.name}
    return {key: path for key, path in absolute.items() if not has_trait(key, Trait.INCIDENTAL)}


def _defining_values(config: Config, paths: dict[str, Path]) -> dict[str, Any]:
    values = leaves(rename_targets(to_values(config), option_name))
    return {key: value for key, value in values if key not in paths and not has_trait(key, Trait.INCIDENTAL)}


def _import_targets(config: Config) -> None:
    """So that the user's modules are among those that are digested."""
    with suppress(Exception):
        expose_user_code(config)
        for component in components_in(config):
            locate(component)


def _data_signature(config: Config) -> str:
    """Alike for two configs that read the same files: numbers do not choose them, but a path or a name may."""
    return repr([(key, value) for key, value in leaves(config.data) if isinstance(value, Path | str)])


def _data_fingerprints(config: Config, observer: Observer) -> Fingerprints:
    try:
        return load_data(config, observer).fingerprints
    except Unwritable:
        raise
    except Exception:  # its trials will fail, and the others go on
        return {"data": {"name": "unreadable", "digest": ""}}


def _add_files(identity: Identity, config: Config, suffix: str) -> None:
    """Weights and teachers must stay as they are. The user's own class may write to a file that it names."""
    for key, path in _paths(config).items():
        section, name, *deeper = [*key.split("."), ""]
        if section == "data" and name in _SPLIT_KEYS:
            if name in PATH_KEYS.values() and path.is_file() and path not in identity.watched:
                identity.watched[path] = content_digest(path)
            continue
        slot = getattr(config, section)
        is_ours = section in DEFAULT_OPTIONS and not any(deeper) and (hasattr(slot, name) or slot.component.is_ours)
        with suppress(Refused):  # it is not there, and the trials that need it will say so
            if is_ours:
                digest = identity.watched[path] = identity.watched.get(path) or content_digest(fetch(path))
                identity.inputs[key + suffix] = {"name": urls.shown(path), "digest": digest}
            else:
                identity.own_files[f"What {key}{suffix} names"] = content_digest(path, recursive=False)
