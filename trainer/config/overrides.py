"""`key=value` arguments, in Hydra's override grammar."""

import csv
import os
import re
from dataclasses import dataclass
from typing import Any

from trainer.config.files import MAX_DEPTH
from trainer.errors import Refused

_ARGUMENT = re.compile(r"(\+{0,2}|~)([A-Za-z_][\w./@-]*)(?:=(.*))?", re.DOTALL)
# Paths, columns, names and URLs hold commas, brackets and spaces of their own.
_PATH_KEY = re.compile(
    r"config|out|run\.code|model\.weights|task\.teacher|data\.val_path\.\D.*|.*[._](path|dir|root|file|folder)"
)
_NAME_KEY = re.compile(
    r"keep|run\.name|sweep\.(storage|name)"
    r"|data\.(target|ignore|names|column|time|id|known|prompt|split|separator|sheet)"
)
_NOT_LITERAL = re.compile(r"""null|\[.*\]|choice\(.*\)|'.*'|".*\"""")


@dataclass(frozen=True)
class Override:
    key: str
    value: Any = None
    delete: bool = False
    origin: str = "on the command line"
    add: bool = False  # written with +, which a new key of the user's own needs


@dataclass(frozen=True)
class Swept:
    """The value of a key that takes several values: Hydra's parse of the expression."""

    expression: str
    parsed: Any


def is_override(argument: str) -> bool:
    """Whether the argument is `key=value` or `~key`, and not the name of a file."""
    match = _ARGUMENT.fullmatch(argument)
    return match is not None and (match[3] is not None or match[1] == "~") and not os.path.exists(argument)


def takes_path(key: str) -> bool:
    return bool(_PATH_KEY.fullmatch(key))


def parse(argument: str) -> Override:
    match = _ARGUMENT.fullmatch(argument)
    if not match or (match[3] is None and match[1] != "~"):
        raise Refused(f"Expected key=value, got {argument!r}.")
    prefix, key, text = match.groups()
    return Override(key, delete=True) if prefix == "~" else Override(key, parse_value(key, text), add=bool(prefix))


def parse_value(key: str, text: str) -> Any:
    """The value that the text gives this key. Paths, columns and prompts are taken as they are typed."""
    if key == "prompt" or (takes_path(key) and os.path.exists(text)):
        return escape(text)
    if key == "data.val_path" and re.fullmatch(r"\{\s*[\w-]+\s*:.*\}", text):  # several sets, by name
        named = (item.partition(":") for item in _items(text[1:-1]))
        return {name.strip(): path.strip(" '\"") for name, _, path in named}
    if key in ("data.types", "data.labels") and re.fullmatch(r"\{.*\}", text):
        pairs = (item.rpartition(":") for item in _items(text[1:-1]))
        return {name.strip(" '\""): escape(value.strip(" '\"")) for name, _, value in pairs}
    if _NAME_KEY.fullmatch(key) and re.fullmatch(r"\[.*\]", text):
        return [escape(item) for item in _items(text[1:-1])]
    if (takes_path(key) or _NAME_KEY.fullmatch(key)) and not _NOT_LITERAL.fullmatch(text):
        return text if takes_path(key) or key == "sweep.storage" else escape(text)
    # Hydra is slow to import, which a plain number or word need not wait for.
    if re.fullmatch(r"0|[1-9][0-9]{0,30}", text):
        return int(text)
    if re.fullmatch(r"(0|[1-9][0-9]*)(\.[0-9]+|(\.[0-9]+)?e-?[0-9]+)", text):
        return float(text)
    if re.fullmatch(r"[A-Za-z][A-Za-z0-9_.]*", text) and text.lower() not in ("inf", "nan"):
        return {"true": True, "false": False, "null": None}.get(text.lower(), text)
    if max(text.count("["), text.count("{"), text.count("(")) > 8 * MAX_DEPTH:
        raise Refused(f"{key} (on the command line) holds more than the limit of {8 * MAX_DEPTH} brackets.")
    return _parse_with_hydra(key, text)


def escape(text: str) -> str:
    """Text that OmegaConf resolves to itself."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)


def unescape(text: str) -> str:
    return re.sub(r"(\\*)\1\\\$\{", lambda match: match[1] + "${", text)


def _items(text: str) -> list[str]:
    """Names between commas. One that holds a comma goes in double quotes, as in a CSV file."""
    return [item.strip().strip("'") for item in next(csv.reader([text], skipinitialspace=True), [])]


def _parse_with_hydra(key: str, text: str) -> Any:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        parsed = OverridesParser.create().parse_overrides([f"key={text}"])[0]
    except (HydraException, RecursionError) as error:
        if os.path.exists(text) or not re.search(r"""[\[\]{}(),'"]""", text):
            return escape(text)
        reason = str(error).partition("\n")[0]
        raise Refused(f"Cannot read {key}={text} (on the command line): {reason}. Quote it if it is text.") from None
    return Swept(text, parsed) if parsed.is_sweep_override() else parsed.value()
