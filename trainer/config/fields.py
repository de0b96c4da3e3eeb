"""What a config key may declare about itself, in its annotation, and how the rest of the package asks."""

import enum
import functools
from dataclasses import fields, is_dataclass
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")


class Trait(enum.Enum):
    CHANGEABLE = "may change when a run or a sweep resumes"
    INCIDENTAL = "never changes a result, so it is no part of a sweep's identity"
    LOADING = "says how samples are fed, and not how files are read"
    TRANSIENT = "describes one invocation and not the run, so it is not stored"
    FOLLOWS_TARGET = "suits one class only, and goes when its slot gets another"
    PATH_IF_IT_EXISTS = "is a name, unless a file or folder is called that"


# On a section, a trait holds for all of its keys.
Changeable = Annotated[T, Trait.CHANGEABLE]
Incidental = Annotated[T, Trait.INCIDENTAL, Trait.CHANGEABLE]
Loading = Annotated[T, Trait.LOADING]
Transient = Annotated[T, Trait.TRANSIENT, Trait.INCIDENTAL]
FollowsTarget = Annotated[T, Trait.FOLLOWS_TARGET]
NameOrPath = Annotated[T, Trait.PATH_IF_IT_EXISTS]


def setting_names(section: Any) -> list[str]:
    """The keys that a section has of its own, apart from the arguments of its class."""
    return [key.name for key in fields(section) if key.name != "component" and not key.metadata.get("internal")]


def declares(annotation: Any, trait: Trait) -> bool:
    return get_origin(annotation) is Annotated and trait in get_args(annotation)[1:]


def bare(annotation: Any) -> Any:
    """The type under the traits and bounds."""
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


@functools.cache
def annotations(section: type) -> dict[str, Any]:
    hints = get_type_hints(section, include_extras=True)
    return {name: hints[name] for name in setting_names(section)}


@functools.cache
def keys_with(section: type, trait: Trait) -> tuple[str, ...]:
    """The dotted keys, of settings or whole sections, that declare the trait."""
    keys = []
    for name, annotation in annotations(section).items():
        if declares(annotation, trait):
            keys.append(name)
        elif isinstance(kind := bare(annotation), type) and is_dataclass(kind):
            keys += [f"{name}.{key}" for key in keys_with(kind, trait)]
    return tuple(keys)
