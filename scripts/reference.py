"""Print docs/reference.md from the dataclasses and constructors: `.venv/bin/python scripts/reference.py`."""

import dataclasses
import inspect
import json
import re
from typing import get_type_hints

from trainer.config import files
from trainer.config.build import parameters
from trainer.config.coerce import describe
from trainer.config.component import Component
from trainer.config.imports import locate
from trainer.config.settings import DEFAULT_OPTIONS, Config
from trainer.config.validate import setting_names
from trainer.data.readers.table.layout import Format
from trainer.schema import SIZE_NAMES

INTRODUCTION = """# Config reference

Every key, with its type and default. `scripts/reference.py` writes this page from the source. [Configs](configs.md)
says how keys are set, and `trainer check config=...` prints the values that a config ends up with."""
PACKAGED = files.SearchPath((files.PACKAGED,))


def meaning(kind, name):
    """The comment beside a field or above it."""
    pattern = rf"^    (?:# (.*)\n    {name}: |{name}: .*  # (.*))"
    found = (re.search(pattern, inspect.getsource(each), re.M) for each in kind.__mro__ if name in own_fields(each))
    return next((match[1] or match[2] for match in found if match), "")


def own_fields(kind):
    return vars(kind).get("__annotations__", {})


def default(value):
    if value is inspect.Parameter.empty:
        return "required"
    is_empty = value in (None, ()) or repr(value) == "<factory>"
    return "" if is_empty else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def table(kind, names, prefix):
    wanted, hints = parameters(kind), get_type_hints(kind, include_extras=True)
    rows = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    for name in names:
        takes = describe(hints[name]).removesuffix(" or null")
        rows.append(f"| `{prefix}{name}` | {takes} | {default(wanted[name].default)} | {meaning(kind, name)} |")
    return "\n".join(rows)


def options(slot):
    """Each option of a slot. A model's sizes need no more than their names."""
    for option, path in PACKAGED.options(slot).items():
        kind = locate(Component(files.read(path).values["_target_"]))
        names = [name for name in parameters(kind) if slot != "model" or name not in (*SIZE_NAMES, "pin")]
        heading = f"`{slot}={option}`{' (the default)' * (option == DEFAULT_OPTIONS[slot])}"
        if not kind.__module__.startswith("trainer."):
            yield f"- {heading}: {files.summary(path)}"
        elif slot == "data":
            own = [name for name in names if name not in own_fields(Format)]
            also = " It also takes the [keys about files](#keys-about-files)." * (own != names)
            yield f"\n### {heading}\n\n{files.summary(path)}{also}\n\n{table(kind, own, 'data.')}"
        else:
            arguments = [f"`{name}` {default(parameters(kind)[name].default)}".replace("` `", "=") for name in names]
            yield f"- {heading}: {files.summary(path)} {', '.join(map(str.strip, arguments))}".rstrip()


def reference():
    sections = {name: kind for name, kind in get_type_hints(Config).items() if dataclasses.is_dataclass(kind)}
    parts = [INTRODUCTION, table(Config, [name for name in setting_names(Config) if name not in sections], "")]
    for name, kind in sections.items():
        parts += [f"## {name}", table(kind, setting_names(kind), f"{name}.")]
        parts += ["\n".join(options(name)).strip()] if name in DEFAULT_OPTIONS else []
        parts += ["### Keys about files", table(Format, own_fields(Format), "data.")] if name == "data" else []
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(reference())
