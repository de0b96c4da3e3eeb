"""Print docs/reference.md from the source: `.venv/bin/python scripts/reference.py > docs/reference.md`."""

import inspect
import json
import re
from typing import get_type_hints

from trainer.cli.verbs import VERBS
from trainer.config import files
from trainer.config.build import parameters
from trainer.config.coerce import describe
from trainer.config.component import Component
from trainer.config.fields import setting_names
from trainer.config.imports import locate
from trainer.config.settings import DEFAULT_OPTIONS, SECTIONS, TOP_LEVEL_KEYS, Config
from trainer.data.readers.table.layout import Format
from trainer.schema import SIZE_NAMES

INTRODUCTION = """# Reference

Every config key with its type and default, and then [every command](#commands). To see the values that a config ends up
with, run `trainer check config=NAME`. [Configs](configs.md) says how keys are set.

A list of one item needs no brackets. A key with a blank default is unset. `scripts/reference.py` writes this page from
the source."""
PACKAGED = files.SearchPath((files.PACKAGED,))


def own_fields(kind):
    """The fields that the class declares itself, and does not inherit."""
    return inspect.get_annotations(kind)


def meaning(kind, name):
    """The comment beside a field or above it."""
    pattern = rf"^    (?:# (.*)\n    {name}: |{name}: .*  # (.*))"
    for base in kind.__mro__:
        if name in own_fields(base) and (match := re.search(pattern, inspect.getsource(base), re.MULTILINE)):
            return match[1] or match[2]
    return ""


def written(value):
    """A default as a config would spell it; empty if it is unset."""
    if value in (None, ()) or repr(value) == "<factory>":
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def table(kind, names, prefix):
    hints = get_type_hints(kind, include_extras=True)
    rows = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    for name in names:
        takes = describe(hints[name]).removesuffix(" or null")
        default = parameters(kind)[name].default
        default = "required" if default is inspect.Parameter.empty else written(default) and f"`{written(default)}`"
        rows.append(f"| `{prefix}{name}` | {takes} | {default} | {meaning(kind, name)} |")
    return "\n".join(rows)


def options(slot):
    """The heading, the summary and the class of each option of a slot."""
    for option, path in PACKAGED.options(slot).items():
        heading = f"`{slot}={option}`" + (" (the default)" if option == DEFAULT_OPTIONS[slot] else "")
        yield heading, files.summary(path), locate(Component(files.read(path).values["_target_"]))


def data_options():
    """A section for each kind of data, and one for the keys that several of them share."""
    for heading, summary, kind in options("data"):
        if issubclass(kind, Format):
            summary += " It also takes the [keys about files](#keys-about-files)."
        names = [name for name in parameters(kind) if name not in own_fields(Format)]
        yield from (f"### {heading}", summary, table(kind, names, "data."))
    yield from ("### Keys about files", table(Format, own_fields(Format), "data."))


def option_list(slot):
    """A line for each option, with the arguments of our own classes. Torch documents its own."""
    lines = []
    for heading, summary, kind in options(slot):
        wanted = parameters(kind) if kind.__module__.startswith("trainer.") else {}
        filled_in = (*SIZE_NAMES, "pin") if slot == "model" else ()
        arguments = [argument(parameter) for name, parameter in wanted.items() if name not in filled_in]
        lines.append(f"- {heading}: {summary} {', '.join(arguments)}".rstrip())
    return "\n".join(lines)


def argument(parameter):
    if parameter.default is inspect.Parameter.empty:
        return f"`{parameter.name}` (required)"
    default = written(parameter.default)
    return f"`{parameter.name}={default}`" if default else f"`{parameter.name}`"


def commands():
    yield "## Commands"
    for name, verb in VERBS.items():
        usage = f"trainer {name} {verb.usage}".rstrip()
        yield f"### {name}"
        yield f"`{usage}`: {verb.summary}"
        if verb.keys:
            yield "\n".join(f"- `{form}`: {text}" for form, text in verb.keys.items())


def reference():
    parts = [INTRODUCTION, table(Config, [name for name in TOP_LEVEL_KEYS if name not in SECTIONS], "")]
    for name, kind in SECTIONS.items():
        parts += [f"## {name}", table(kind, setting_names(kind), f"{name}.")]
        if name == "data":
            parts += data_options()
        elif name in DEFAULT_OPTIONS:
            parts.append(option_list(name))
    return "\n\n".join([*parts, *commands()])


if __name__ == "__main__":
    print(reference())
