"""A config in the making: plain values, laid down one layer at a time, each key with the place that set it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_type_hints

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.component import located
from trainer.config.files import SearchPath
from trainer.config.options import class_path
from trainer.config.settings import DEFAULT_OPTIONS, Config
from trainer.errors import Refused

Keys = tuple[str, ...]

_MAPPINGS = (("data", "types"), ("data", "labels"))  # their keys are the user's own columns and labels
_SLOT_KEYS = {
    name: {each.name for each in fields(slot) if not each.metadata.get("follows_target")}
    for name, slot in get_type_hints(Config).items()
    if name in DEFAULT_OPTIONS
}


@dataclass
class Draft:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    folder: str | None = None  # of the user's config file

    @property
    def search(self) -> SearchPath:
        return SearchPath.usual(Path(self.folder)) if self.folder else SearchPath.usual()

    def get(self, keys: Keys) -> Any:
        node: Any = self.values
        for key in keys:
            if isinstance(node, list) and key.isdecimal() and int(key) < len(node):
                node = node[int(key)]
            else:
                node = node.get(key) if isinstance(node, dict) else None
        return node

    def merge(self, keys: Keys, value: Any, origin: Callable[[Keys], str]) -> None:
        """Lay a value over what is there: a mapping key by key, anything else whole."""
        if not isinstance(value, dict) or keys in _MAPPINGS:
            self._set(keys, value, origin(keys))
            return
        if not isinstance(self.get(keys), dict):
            self._set(keys, {}, origin(keys))
        # A new target clears the old one's arguments, so it must come before its own.
        for name in sorted(value, key=lambda name: name != "_target_"):
            if not isinstance(name, str):
                raise Refused(f"{'.'.join(keys)} ({origin(keys)}): a key must be text, got {name!r}.")
            self.merge((*keys, name), value[name], origin)

    def delete(self, keys: Keys) -> None:
        parent = self.get(keys[:-1])
        if not isinstance(parent, dict) or keys[-1] not in parent:
            raise Refused(f"Cannot delete {'.'.join(keys)}: the config does not set it.")
        del parent[keys[-1]]
        self._forget(".".join(keys))

    def clear_arguments(self, keys: Keys, cause: str) -> None:
        """Empty a node for a new target, but for the keys that belong to its slot."""
        kept = _SLOT_KEYS.get(".".join(keys), set())
        names = [name for name in self.get(keys) or () if name not in kept]
        options = tuple(f"packaged {group}/" for group in DEFAULT_OPTIONS)
        dropped = [located(".".join((*keys, name)), self.origins) for name in names if name != "_target_"]
        if dropped := [key for key in dropped if not key.partition(" (")[2].startswith(options)]:
            self.notices.append(f"{cause} dropped {'; '.join(dropped)}.")
        for name in names:
            self.delete((*keys, name))

    def resolved(self) -> dict[str, Any]:
        """The values with every `${...}` filled in."""
        for key, value in flatten(self.values):
            if value == "???":
                raise Refused(f"{located(key, self.origins)} needs a value. Add {key}=... to the command.")
        if "${" not in repr(self.values):
            return self.values
        try:
            values: Any = OmegaConf.to_container(OmegaConf.create(self.values), resolve=True)
        except OmegaConfBaseException as error:
            reason = str(error).partition("\n")[0]
            raise Refused(f"{located(error.full_key or '', self.origins)}: {reason}") from None
        return values

    def _set(self, keys: Keys, value: Any, origin: str) -> None:
        for depth in range(1, len(keys)):
            if not isinstance(self.get(keys[:depth]), dict | list):
                self._set(keys[:depth], {}, origin)
        parent, key = self.get(keys[:-1]), ".".join(keys)
        if isinstance(parent, list):
            if not keys[-1].isdecimal() or int(keys[-1]) >= len(parent):
                raise Refused(f"{key} ({origin}): expected a position in a list of {len(parent)}.")
            parent[int(keys[-1])] = value
        else:
            if keys[-1] == "_target_" and _is_another_class(parent.get("_target_"), value):
                self.clear_arguments(keys[:-1], f"{key}={value}")
            parent[keys[-1]] = value
        self._forget(key)
        self.origins[key] = origin

    def _forget(self, key: str) -> None:
        for stale in [each for each in self.origins if f"{each}.".startswith(f"{key}.")]:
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
