"""Call a component's target, after checking its arguments against the signature."""

import functools
import inspect
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from inspect import Parameter
from pathlib import Path
from typing import Any

from trainer import urls
from trainer.config.coerce import Mismatch, coerce, complaint, takes_component
from trainer.config.component import Component
from trainer.config.fields import Trait, declares
from trainer.config.imports import locate
from trainer.config.secret import Secret
from trainer.errors import Refused, TrainerError, suggest, user_frames
from trainer.remote.copies import fetch
from trainer.schema import SIZE_NAMES

_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def build(component: Component, *positional: Any, offered: Mapping[str, Any] | None = None, instead: Any = None) -> Any:
    """Call the target, or a subclass `instead`. `offered` fills the arguments it names that the config leaves unset."""
    target = locate(component)
    wanted = parameters(target)
    arguments = {name: _build_nested(value, wanted.get(name)) for name, value in checked_arguments(component).items()}
    for name, value in (offered or {}).items():
        if name in wanted and arguments.get(name) is None and value is not None:
            arguments[name] = value
    # Hydra's users mark optimizers and schedulers as partial, and here they are given what they were waiting for.
    if component.partial and not positional:
        return functools.partial(target, *arguments.pop("_args_", ()), **arguments)
    for name, parameter in list(wanted.items())[len(positional) :]:
        if parameter.default is Parameter.empty and name not in arguments:
            reason = ", which this data does not settle" if name in (offered or {}) else ""
            raise Refused(f"{component.target} needs a value for {component.key}.{name}{reason}.")
    try:
        return (instead or target)(*positional, *arguments.pop("_args_", ()), **arguments)
    except TrainerError:
        raise
    except Exception as error:
        if isinstance(error, TypeError):
            _refuse_unlike_defaults(component, wanted)
        if user_frames(error):
            raise
        given = ", ".join(f"{component.where(name)} = {value!r}" for name, value in component.args.items())
        refusal = f"{component.key}: {component.name} refused: {error}"
        raise Refused(f"{refusal}\nIt was given {given or 'nothing'}.") from None


def build_function(component: Component) -> Any:
    """A callable that is to be called later: an instance of a class, a factory's result, or the function itself."""
    target = locate(component)
    required = [name for name, parameter in parameters(target).items() if parameter.default is Parameter.empty]
    waits_for_more = any(name not in component.args for name in required)
    is_function = not isinstance(target, type) and (component.partial or waits_for_more or inspect.isbuiltin(target))
    return expect(component, build(replace(component, partial=is_function)), None, "a callable")


def expect(component: Component, built: Any, kind: Any, description: str) -> Any:
    """`built`, if it suits its slot. A `kind` of None asks for any callable."""
    if not (callable(built) if kind is None else isinstance(built, kind)):
        where = component.where("_target_")
        raise Refused(f"{where}: expected {description}, but {component.target} gave {type(built).__name__}.")
    return built


def checked_arguments(component: Component) -> dict[str, Any]:
    """The arguments as the types that the target asks for. An unknown or unfit one is refused."""
    target = locate(component)
    wanted = parameters(target)
    arguments = {}
    is_well_annotated = component.is_ours or component.target.startswith("torch.optim.")
    for name, value in component.args.items():
        _refuse_lacking_secrets(value, f"{component.key}.{name}")
        if name not in wanted and name != "_args_" and not _takes_any_keyword(target):
            hint = suggest(name, [*wanted, *component.siblings], f"{component.key}.")
            raise Refused(f"Unknown key {component.where(name)}: {component.name} takes no such argument. {hint}")
        # Users' classes often take None without saying so, and a size that is null is left to the data.
        is_checked = value is not None or (is_well_annotated and name not in SIZE_NAMES)
        annotation: Any = list if name == "_args_" else Any
        if name in wanted and is_checked:
            annotation = _annotation(target, wanted[name])
        try:
            arguments[name] = coerce(value, annotation)
        except Mismatch:
            raise Refused(f"{component.where(name)}: {complaint(value, annotation)}") from None
        if urls.is_url(value) and isinstance(arguments[name], Path):  # one that takes text gets the URL as it is
            fetch(arguments[name])
        if name in wanted and _defaults_to_integer(wanted[name]) and isinstance(value, float) and value.is_integer():
            arguments[name] = int(value)
    return arguments


def with_defaults(component: Component) -> Component:
    """The component checked, with its paths absolute and, for one of our classes, with its defaults written out.

    A saved run then depends neither on the working directory nor on the defaults of a later release.
    """
    target, checked = locate(component), checked_arguments(component)
    defaults, paths = {}, {}
    for name, parameter in parameters(target).items():
        if component.is_ours and isinstance(parameter.default, int | float | str | tuple):
            defaults[name] = parameter.default
        value = checked.get(name)
        may_be_path = declares(_annotation(target, parameter), Trait.PATH_IF_IT_EXISTS)
        if isinstance(value, Path) and not urls.is_url(component.args[name]):
            paths[name] = str(value)
        elif may_be_path and isinstance(value, str) and os.path.exists(value):
            paths[name] = os.path.abspath(value)
    return replace(component, args=defaults | component.args | paths)


def parameters(target: Any) -> dict[str, Parameter]:
    """The arguments that can be given by name, with those that a class passes on to its parents as `**kwargs`."""
    found: dict[str, Parameter] = {}
    for index, signature in enumerate(_signatures(target)):
        for name, parameter in signature.parameters.items():
            if parameter.kind in _NAMED:
                # The subclass may fill a parent's argument itself, so it is never required.
                optional = index > 0 and parameter.default is Parameter.empty
                found.setdefault(name, parameter.replace(default=None) if optional else parameter)
    return found


def _signatures(target: Any) -> list[inspect.Signature]:
    """The target's signature and, for as long as a class passes `**kwargs` on, those of its parents."""
    is_class = isinstance(target, type)
    functions = [target]
    if is_class:
        functions = [vars(base)["__init__"] for base in target.__mro__ if "__init__" in vars(base)]
    signatures: list[inspect.Signature] = []
    for function in functions:
        if function is object.__init__ or getattr(function, "__qualname__", "") == "Module.__init__":
            return signatures or [inspect.Signature()]
        try:
            signatures.append(inspect.signature(functools.partial(function, None) if is_class else function))
        except ValueError:  # a builtin
            return [inspect.Signature([Parameter("kwargs", Parameter.VAR_KEYWORD)])]
        if not _has_kwargs(signatures[-1]):
            break
    return signatures


def _defaults_to_integer(parameter: Parameter) -> bool:
    """Whether it has no annotation and a whole number as its default. `1e3` must then arrive as 1000."""
    return parameter.annotation is Parameter.empty and type(parameter.default) is int


def _refuse_lacking_secrets(value: Any, key: str) -> None:
    """Refuse an argument that a stored config left out as a secret. Nested components are checked when built."""
    if isinstance(value, Secret):
        raise Refused(value.lack(key))
    if isinstance(value, dict | list):
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_lacking_secrets(child, f"{key}.{name}")


def _has_kwargs(signature: inspect.Signature) -> bool:
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def _takes_any_keyword(target: Any) -> bool:
    return _has_kwargs(_signatures(target)[-1])


def _annotation(target: Any, parameter: Parameter) -> Any:
    annotation = parameter.annotation
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation, vars(sys.modules[target.__module__]))  # as typing.get_type_hints does
        except Exception:
            return Any
    if annotation is Parameter.empty:  # any word would count as true, so a flag is known by its default
        return bool | int if isinstance(parameter.default, bool) else Any
    return annotation


def _refuse_unlike_defaults(component: Component, wanted: dict[str, Parameter]) -> None:
    """Once a constructor has failed, blame an argument that is no number though its default is one."""
    for name, value in component.args.items():
        if name in wanted and type(kind := wanted[name].default) in (int, float):
            try:
                coerce(value, type(kind) | None)
            except Mismatch:
                raise Refused(f"{component.where(name)}: {complaint(value, type(kind))}") from None


def _build_nested(value: Any, parameter: Parameter | None) -> Any:
    if isinstance(value, Component):
        # An argument declared as a Component is built by the class that takes it.
        return value if parameter and takes_component(parameter.annotation) else _build_or_take(value)
    if isinstance(value, dict):
        return {name: _build_nested(child, parameter) for name, child in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_build_nested(child, parameter) for child in value)
    return value


def _build_or_take(component: Component) -> Any:
    """Build the component, unless it names an object that is built already, such as a transform in a module."""
    target = locate(component)
    return build(component) if hasattr(target, "__qualname__") or component.args else target
