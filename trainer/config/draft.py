"""A config in the making: plain values, laid down one layer at a time, each key with the place that set it."""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from trainer.config import own_keys
from trainer.config.component import located
from trainer.config.fields import Trait, keys_with, setting_names
from trainer.config.interpolation import Environment, Interpolator, missing_value
from trainer.config.options import class_path
from trainer.config.project import Project
from trainer.config.settings import DEFAULT_OPTIONS, SECTIONS, TOP_LEVEL_KEYS
from trainer.errors import Refused, abridge

Keys = tuple[str, ...]

_MAPPINGS = (("data", "types"), ("data", "labels"))  # their keys are the user's own columns and labels
_SLOT_KEYS = {  # those that stay when the slot gets another class
    slot: set(setting_names(SECTIONS[slot])) - set(keys_with(SECTIONS[slot], Trait.FOLLOWS_TARGET))
    for slot in DEFAULT_OPTIONS
}


@dataclass
class Draft:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    dropped: list[tuple[str, dict[str, str]]] = field(default_factory=list)  # a cause, and where each key was set
    own_keys: list[str] = field(default_factory=list)  # unknown top-level keys that a file or a + gave
    choices: dict[str, Any] = field(default_factory=dict)  # the option of each group
    project: Project = field(default_factory=Project)

    def get(self, keys: Keys) -> Any:
        """The value at these keys, which may also be positions in a list; None if there is none."""
        node: Any = self.values
        for key in keys:
            if isinstance(node, list) and key.isdecimal() and int(key) < len(node):
                node = node[int(key)]
            else:
                node = node.get(key) if isinstance(node, dict) else None
        return node

    def has(self, keys: Keys) -> bool:
        parent = self.get(keys[:-1])
        return isinstance(parent, dict) and keys[-1] in parent

    def merge(self, keys: Keys, value: Any, origin: Callable[[Keys], str], keeps_given: bool = False) -> None:
        """Lay a value over what is there: a mapping key by key, anything else whole.

        With `keeps_given`, as between files, `???` asks for a value only where there is none yet.
        """
        if keeps_given and value == "???" and self.has(keys):
            return
        has_other_keys = isinstance(value, dict) and not all(isinstance(name, str) for name in value)
        if has_other_keys and ".".join(keys) in SECTIONS:
            raise Refused(f"{keys[0]} ({origin(keys)}): every key must be text, got {abridge(value)}.")
        if not isinstance(value, dict) or has_other_keys or keys in _MAPPINGS:
            self.set(keys, value, origin(keys))
            return
        if not isinstance(self.get(keys), dict):
            self.set(keys, self._mapping_named_at(keys), origin(keys))
        # A new target clears the old one's arguments, so it must come before its own.
        for name in sorted(value, key=lambda name: name != "_target_"):
            self.merge((*keys, name), value[name], origin, keeps_given)

    def delete(self, keys: Keys) -> None:
        if not self.has(keys):
            raise Refused(f"Cannot delete {'.'.join(keys)}: the config does not set it.")
        del self.get(keys[:-1])[keys[-1]]
        self._forget(".".join(keys))

    def clear_arguments(self, keys: Keys, cause: str) -> None:
        """Empty a node for a new target, but for the keys that belong to its slot."""
        kept = _SLOT_KEYS.get(".".join(keys), ())
        node = self.get(keys)
        names = [name for name in node if name not in kept] if isinstance(node, dict) else []
        arguments = [".".join((*keys, name)) for name in names if name != "_target_"]
        # What the old option itself set is not worth a notice.
        options = tuple(f"packaged {slot}/" for slot in DEFAULT_OPTIONS)
        given = [key for key in arguments if not self.origins.get(key, "").startswith(options)]
        self.dropped.append((cause, {key: located(key, self.origins) for key in given}))
        for name in names:
            self.delete((*keys, name))

    def note_dropped_keys(self) -> None:
        """Add a notice for the arguments that went with their class, unless a later layer has set them again."""
        for cause, places in self.dropped:
            if lost := [place for key, place in places.items() if not self.has(tuple(key.split(".")))]:
                self.notices.append(f"{cause} dropped {'; '.join(lost)}.")
        self.dropped.clear()

    def resolved(self, may_lack_variables: bool = False) -> dict[str, Any]:
        """The values with every `${...}` filled in, less the user's own keys, which have then done their work."""
        accepted = own_keys.accepted(self.values, self.own_keys)
        values = {name: value for name, value in self.values.items() if name not in accepted}
        for key, value in flatten(values):
            if value == "???":
                raise missing_value(key, self.origins)
        if "${" not in repr(values):
            return values
        environment = Environment(may_lack_variables)
        interpolator = Interpolator(self.values, self.origins, self.project, self.choices, environment)
        values |= interpolator.resolve(name for name in values if name in TOP_LEVEL_KEYS)
        if interpolator.default_folder and isinstance(values.get("run"), dict):
            values["run"]["dir"] = values["run"].get("dir") or interpolator.default_folder
        return values

    def set(self, keys: Keys, value: Any, origin: str) -> None:
        """Replace whatever is at these keys, making the mappings above it as needed."""
        for depth in range(1, len(keys)):
            if not isinstance(self.get(keys[:depth]), dict | list):
                self.set(keys[:depth], self._mapping_named_at(keys[:depth]), origin)
        parent, key = self.get(keys[:-1]), ".".join(keys)
        if isinstance(self.get(keys), dict | list):
            self._forget(key)
        if isinstance(parent, list):
            if not keys[-1].isdecimal() or int(keys[-1]) >= len(parent):
                raise Refused(f"{key} ({origin}): expected a position in a list of {len(parent)}.")
            parent[int(keys[-1])] = value
        else:
            if keys[-1] == "_target_" and _is_another_class(parent.get("_target_"), value):
                self.clear_arguments(keys[:-1], f"{key}={value}")
            parent[keys[-1]] = value
        self.origins[key] = origin

    def _mapping_named_at(self, keys: Keys) -> dict[str, Any]:
        """A copy of the mapping that a `${name}` here stands for, to lay keys over. Otherwise an empty one."""
        reference = re.fullmatch(r"\$\{([\w.]+)\}", str(self.get(keys)))
        mapping = reference and self.get(tuple(reference[1].split(".")))
        return copy.deepcopy(mapping) if isinstance(mapping, dict) else {}

    def _forget(self, key: str) -> None:
        """Drop the origins of the key and of all keys under it."""
        for stale in [known for known in self.origins if f"{known}.".startswith(f"{key}.")]:
            del self.origins[stale]


def _is_another_class(old: Any, new: Any) -> bool:
    return old is not None and class_path(str(old)) != class_path(str(new))


def flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value. A list counts as one value."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
