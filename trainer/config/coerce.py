"""Check a value from YAML or the command line against a type annotation, converting where nothing is lost."""

import math
import os
import re
import types
from collections import abc
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from trainer import urls
from trainer.config.component import Component
from trainer.errors import suggest

_SEQUENCES = (tuple, list, abc.Sequence, abc.Iterable)
_HUGE = 2**62  # a bound this large guards against overflow, and is not worth telling
_SCALARS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "a path"}

# Durations, each with a group for the days, hours, minutes and seconds.
_NUMBER = r"(\d+(?:\.\d*)?(?:e-?\d+)?)"
_WITH_UNITS = re.compile(rf"(?:{_NUMBER}d)? ?(?:{_NUMBER}h)? ?(?:{_NUMBER}m(?:in)?)? ?(?:{_NUMBER}s?)?")
# Days need all three parts after them, since Slurm reads `1-12:00` as hours and minutes.
_AS_A_CLOCK = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)")


class Mismatch(Exception):
    """The value does not fit the annotation."""


@dataclass(frozen=True)
class Within:
    """Bounds on a number, for use in `Annotated`."""

    at_least: float = -math.inf
    above: float = -math.inf
    below: float = math.inf

    def __str__(self) -> str:
        bounds = {"at least": self.at_least, "above": self.above, "below": self.below}
        return " and ".join(f"{word} {bound}" for word, bound in bounds.items() if abs(bound) < _HUGE)

    def admits(self, number: float) -> bool:
        return number >= self.at_least and self.above < number < self.below


class Seconds(float):
    """A length of time, written as `90`, `90s`, `15m`, `1h30m` or `1:30:00`."""


class Bytes(int):
    """An amount of memory, written as `512MB` or `2GiB`."""


def coerce(value: Any, annotation: Any) -> Any:
    """The value as the annotation's type. A type that a config cannot spell accepts anything."""
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        result = coerce(value, args[0])
        if any(isinstance(rule, Within) and not rule.admits(result) for rule in args[1:]):
            raise Mismatch
        return result
    if origin in (Union, types.UnionType):
        return _coerce_union(value, args)
    if origin is Literal:
        if not any(value == option and type(value) is type(option) for option in args):
            raise Mismatch
        return value
    if (origin or annotation) in _SEQUENCES:
        return _coerce_sequence(value, origin or annotation, args)
    if (origin or annotation) is dict:
        if not isinstance(value, dict):
            raise Mismatch
        return {key: coerce(item, args[1] if args else Any) for key, item in value.items()}
    if annotation is Seconds:
        return _seconds(value)
    if annotation is Bytes:
        return _bytes(value)
    if annotation in (types.NoneType, Component) and not isinstance(value, annotation):
        raise Mismatch
    return _coerce_scalar(value, annotation) if annotation in tuple(_SCALARS) else value


def complaint(value: Any, annotation: Any) -> str:
    """Why the value does not fit, with the nearest valid word where the annotation lists some."""
    words = [word for word in literals(annotation) if isinstance(word, str)]
    hint = ""
    if isinstance(value, str) and len(words) > 1:
        hint = f" {suggest(value, words)}"
    elif isinstance(value, int | float) and value >= _HUGE:
        hint = " That is too large."
    return f"expected {describe(annotation)}, got {'null' if value is None else repr(value)}.{hint}"


def _coerce_union(value: Any, options: tuple[Any, ...]) -> Any:
    if type(value) in options:
        return value
    # `float | Tensor` must refuse a word, so a plain value is held to the options that a config can spell.
    spelled = [option for option in options if describe(option)]
    plain = value is None or isinstance(value, int | float | str | list)
    if len(spelled) < len(options) and (not plain or spelled in ([], [types.NoneType])):
        return value
    for option in spelled:
        try:
            return coerce(value, option)
        except Mismatch:
            continue
    raise Mismatch


def _coerce_sequence(value: Any, kind: Any, args: tuple[Any, ...]) -> Any:
    if value is None:
        raise Mismatch
    items = value if isinstance(value, list | tuple) else [value]
    if kind is tuple and args and Ellipsis not in args:
        if len(items) != len(args):
            raise Mismatch
        return tuple(coerce(item, arg) for item, arg in zip(items, args, strict=True))
    coerced = [coerce(item, args[0] if args else Any) for item in items]
    return tuple(coerced) if kind is tuple else coerced


def _coerce_scalar(value: Any, kind: type) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind is bool and isinstance(value, bool):
        return value
    if kind is int and is_number and value % 1 == 0:
        return int(value)
    if kind is float and is_number and not math.isnan(value):
        return float(value)
    if kind is str and (isinstance(value, str) or (is_number and isinstance(value, int))):
        return str(value)
    if kind is Path and urls.is_url(value):
        return urls.local_path(str(value))
    if kind is Path and (isinstance(value, str | Path) or is_number) and value != "":
        return Path(os.path.abspath(os.path.expanduser(str(value))))
    raise Mismatch


def _seconds(value: Any) -> float:
    text = str(value).strip().lower()
    match = _WITH_UNITS.fullmatch(text) or _AS_A_CLOCK.fullmatch(text)
    if not match or not text:
        raise Mismatch
    return sum(float(amount or 0) * unit for amount, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def _bytes(value: Any) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d*)?) ?(?:([kmgt])(i?))?b?", str(value).strip().lower())):
        raise Mismatch
    amount, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return max(1, round(float(amount) * (1024 if is_binary else 1000) ** power))


def literals(annotation: Any) -> list[Any]:
    """The values that the annotation lists, at any depth, with true and false for a `bool`."""
    if annotation is bool:
        return [True, False]
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for option in get_args(annotation) for value in literals(option)]


def takes_component(annotation: Any) -> bool:
    """Whether the annotation asks for a `Component` at any depth, and not for what one builds."""
    return annotation is Component or any(map(takes_component, get_args(annotation)))


def describe(annotation: Any) -> str:
    """The annotation in words; empty for a type that a config cannot spell."""
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return ", ".join([describe(args[0]), *(str(rule) for rule in args[1:] if isinstance(rule, Within))])
    if origin in (Union, types.UnionType):
        return " or ".join(filter(None, map(describe, args)))
    if origin is Literal:
        return " or ".join(map(str, args))
    if (origin or annotation) in _SEQUENCES:
        length = f" of {len(args)}" if origin is tuple and args and Ellipsis not in args else ""
        return f"a list{length}" + (f" (each {describe(args[0])})" if args and describe(args[0]) else "")
    if origin is dict and describe(args[1]):
        return f"a mapping (each value {describe(args[1])})"
    named = {**_SCALARS, types.NoneType: "null", dict: "a mapping", Seconds: "a duration such as 90s, 15m or 2h"}
    named |= {Bytes: "a size such as 512MB", Component: "a `_target_`"}
    return next((words for kind, words in named.items() if kind is (origin or annotation)), "")
