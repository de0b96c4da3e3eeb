"""A config node that names something to build."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any


@dataclass(frozen=True)
class Component:
    """A `_target_` with its arguments, which may hold further components."""

    target: str
    args: dict[str, Any] = field(default_factory=dict)
    partial: bool = False
    key: str = field(default="", compare=False)  # its place in the config
    origins: dict[str, str] = field(default_factory=dict, compare=False, repr=False)  # where each key was set
    siblings: tuple[str, ...] = field(default=(), compare=False, repr=False)  # the keys of its slot

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2]

    @property
    def is_ours(self) -> bool:
        return self.target.startswith("trainer.")

    def where(self, argument: str) -> str:
        return located(f"{self.key}.{argument}", self.origins)


def is_our_class(instance: object) -> bool:
    """Whether this package defines the object's own class. A user's subclass of one of ours is not."""
    return type(instance).__module__.startswith("trainer.")


def located(key: str, origins: dict[str, str]) -> str:
    """The key and where it was set, as an error message begins."""
    setter = key
    while setter and setter not in origins:
        setter = setter.rpartition(".")[0]
    setter = setter or next((child for child in origins if child.startswith(f"{key}.")), "")
    return f"{key} ({origins[setter]})" if setter else key


def components_in(value: Any) -> Iterator[Component]:
    """Every component in a config or a part of one, nested ones too."""
    if isinstance(value, Component):
        yield value
        value = value.args
    elif is_dataclass(value):
        value = [getattr(value, member.name) for member in fields(value)]
    if isinstance(value, dict | list | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            yield from components_in(child)
