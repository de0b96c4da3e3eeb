"""Compose a draft from config files and overrides, one layer at a time.

Hydra's own merge would leak one option's arguments into the next (Adam's `betas` into SGD) and cannot tell where a key
was set, so the layers are applied here.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from trainer.config import own_keys
from trainer.config.defaults import Layer, SlotChoice, Step, expand
from trainer.config.draft import Draft, Keys, flatten
from trainer.config.files import is_packaged
from trainer.config.options import default_class
from trainer.config.overrides import Override, Swept, escape
from trainer.config.project import Project
from trainer.config.settings import DEFAULT_OPTIONS, SECTIONS, TOP_LEVEL_KEYS
from trainer.errors import Refused, suggest

_LENGTHS = (("train", "epochs"), ("train", "steps"))


def compose(overrides: Sequence[Override], start: Draft | None = None, project: Project | None = None) -> Draft:
    """The file that `config=` names or a draft to `start` from, then the chosen options, then the other overrides."""
    for override in overrides:
        _refuse_swept(override)
    project = project or Project.of(overrides)
    overrides = [override for override in overrides if override.key != "config"]
    draft = copy.deepcopy(start) or _first_draft(project)
    draft.project = project
    composer = _Composer(draft, takes_own_keys=start is None)

    choices = [override for override in overrides if _is_choice(override, project)]
    expansion = expand(project.search, project.primary, choices)
    draft.choices = expansion.chosen
    composer.apply(expansion.steps)
    composer.fill_empty_slots()

    # `~name` and `name=null` are about the key, unless a defaults list has an entry for a group of that name.
    chosen = [choice for choice in choices if choice.value is not None or choice.key in expansion.matched]
    composer.override([override for override in overrides if override not in chosen])
    composer.take_hydras_folder()
    draft.note_dropped_keys()
    draft.notices += own_keys.notices(draft.values, draft.own_keys)
    return draft


def _first_draft(project: Project) -> Draft:
    name = escape(project.primary.stem) if project.primary else "run"
    draft = Draft()
    draft.merge(("run",), {"name": name, "code": [escape(str(folder)) for folder in project.code]}, lambda _: "default")
    return draft


def _refuse_swept(override: Override) -> None:
    if isinstance(override.value, Swept):
        raise Refused(
            f"{override.key}={override.value.expression} ({override.origin}) gives several values. "
            "Use `trainer sweep` to try each, [brackets] for a list, or quotes for text."
        )


def _is_choice(override: Override, project: Project) -> bool:
    """Whether the override picks options of a config group, and does not set a key."""
    group = override.key.partition("@")[0]
    if "@" in override.key or "/" in group:
        return True
    values = override.value if isinstance(override.value, list) else [override.value]
    options = project.search.options(group) if "." not in group else {}
    are_names = all(isinstance(value, str) or str(value) in options for value in values)
    return bool(options) and (override.value is None or are_names)


class _Composer:
    def __init__(self, draft: Draft, takes_own_keys: bool) -> None:
        self.draft = draft
        self.takes_own_keys = takes_own_keys  # a stored config is resolved already, so nothing could use them
        self.chosen_slots = {slot for slot in DEFAULT_OPTIONS if draft.get((slot,))}

    def apply(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, SlotChoice):
                if step.starts_afresh or step.slot in self.chosen_slots:
                    self.draft.clear_arguments((step.slot,), f"{step.slot}={step.option}")
                self.chosen_slots.add(step.slot)
            else:
                self._apply_layer(step)

    def fill_empty_slots(self) -> None:
        """Give the default class to each slot that has none. Doing it late keeps the arguments written before one."""
        for slot, option in DEFAULT_OPTIONS.items():
            node = self.draft.get((slot,))
            if node is None or (isinstance(node, dict) and "_target_" not in node):
                self.draft.set((slot, "_target_"), default_class(slot), f"packaged {slot}/{option}.yaml")

    def override(self, overrides: Sequence[Override]) -> None:
        """Set and delete the keys that the command line names."""
        lengths = {tuple(override.key.split(".")): override.value for override in overrides}
        self._settle_length(lengths, "on the command line")
        # A new class comes first wherever it stands, so that it clears none of the other values.
        for override in sorted(overrides, key=lambda override: "_target_" not in override.key):
            keys = tuple(override.key.split("."))
            if override.delete:
                self.draft.delete(keys)
                continue
            if "@" in override.key or "/" in override.key:
                raise Refused(f"{override.key} ({override.origin}): no defaults list has an entry for this group.")
            is_new = override.add or keys[0] == "hydra"  # Hydra's own section needs no +
            if not is_new and keys[0] in self.draft.own_keys:
                self._refuse_new_key(keys, override)
            self._merge(keys, override.value, _same_for_all(override.origin), declares=is_new)

    def take_hydras_folder(self) -> None:
        """Where `run.dir` is not set, `hydra.run.dir` stands for it, or `hydra.sweep.dir` in a sweep."""
        keys = ("hydra", "sweep" if self.draft.project.is_sweep else "run", "dir")
        if self.draft.get(keys) and not self.draft.get(("run", "dir")):
            self.draft.set(("run", "dir"), self.draft.get(keys), self.draft.origins.get(".".join(keys), "hydra"))

    def _apply_layer(self, layer: Layer) -> None:
        file, package = layer.file, tuple(filter(None, layer.package.split(".")))

        def origin(keys: Keys) -> str:
            return file.origin(keys[len(package) :])

        if not isinstance(file.values, dict):
            if not package:
                raise Refused(f"{file.path} must hold keys and values, such as `seed: 0`.")
            self._merge(package, file.values, origin, declares=True)
            return
        values = {name: value for name, value in file.values.items() if name != "defaults"}
        lengths = {(*package, *key.split(".")): value for key, value in flatten(values)}
        self._settle_length(lengths, origin(_LENGTHS[1]))
        if package:
            self._merge(package, values, origin, declares=True)
            return
        for name, value in values.items():
            if name in (*DEFAULT_OPTIONS, "launcher") and isinstance(value, str) and "${" not in value:  # `optim: sgd`
                choice = Override(name, value, origin=origin((name,)))
                self.apply(expand(self.draft.project.search, None, [choice]).steps)
            elif value is None and name in TOP_LEVEL_KEYS:
                self._reset(name)
            else:
                self._merge(tuple(str(name).split(".")), value, origin, declares=True)
        if is_packaged(file.path):  # its arguments are for the default classes, and go when another is chosen
            self.fill_empty_slots()
            self.chosen_slots |= DEFAULT_OPTIONS.keys()

    def _merge(self, keys: Keys, value: Any, origin: Callable[[Keys], str], declares: bool) -> None:
        """Lay a value over the draft. With `declares`, an unknown top-level key becomes one of the user's own."""
        if declares and self.takes_own_keys and keys[0] not in TOP_LEVEL_KEYS:
            self.draft.own_keys.append(keys[0])
        if not declares and keys == ("train",) and isinstance(value, dict):
            self._settle_length({("train", name): child for name, child in value.items()}, origin(keys))
        self.draft.merge(keys, copy.deepcopy(value), origin, keeps_given=declares)

    def _reset(self, name: str) -> None:
        """Undo earlier layers for a null. Not for a section, which reads as null if its keys are commented out."""
        if name not in SECTIONS and name in self.draft.values:
            self.draft.delete((name,))

    def _refuse_new_key(self, keys: Keys, override: Override) -> None:
        """Refuse a key that the user's own section lacks. Nothing checks those later, so a typo would go unnoticed."""
        for depth, name in enumerate(keys):
            node = self.draft.get(keys[:depth])
            if isinstance(node, dict) and name not in node:
                hint = suggest(name, map(str, node), "".join(f"{parent}." for parent in keys[:depth]))
                raise Refused(f"Unknown key {override.key} ({override.origin}). {hint} To add it: +{override.key}=...")

    def _settle_length(self, layer: dict[Keys, Any], origin: str) -> None:
        """Clear the steps of earlier layers if this one sets the epochs, and the other way round."""
        given = [keys for keys in _LENGTHS if layer.get(keys) is not None]
        if len(given) == 2:
            raise Refused(f"train.epochs and train.steps are both set ({origin}). Set one of them.")
        for keys in _LENGTHS:
            if given and keys not in given:
                self.draft.set(keys, None, origin)


def _same_for_all(origin: str) -> Callable[[Keys], str]:
    return lambda _: origin
