"""The keys that a sweep varies, and the values that each may take."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainer.concealment import conceal_urls
from trainer.config.compose import compose
from trainer.config.draft import flatten
from trainer.config.files import SearchPath, is_packaged, map_text
from trainer.config.overrides import Override, Swept, parse_value
from trainer.config.project import Project
from trainer.config.settings import MAX_TRIALS
from trainer.errors import Refused

Setting = dict[str, Any]  # a value for each swept key


@dataclass(frozen=True)
class Dimension:
    key: str
    choices: list[Any] | None = None
    ordered: bool = False  # neighbouring choices are alike, as in a range
    interval: list[float] | None = None  # two whole numbers make it an interval of whole numbers
    log: bool = False
    add: bool = False  # written with +

    def at(self, share: float) -> Any:
        """The value this far along, from 0 up to 1."""
        if self.choices is not None:
            return self.choices[int(share * len(self.choices))]
        assert self.interval
        low, high = self.interval
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        return round(value) if isinstance(low, int) else value


def dimensions(overrides: Sequence[Override], project: Project) -> list[Dimension]:
    """From `sweep.space` in the config, and then from the command line, which wins key by key."""
    on_line = [override for override in overrides if isinstance(override.value, Swept) and override.key != "config"]
    # A swept group may be one that the config cannot be composed without, so its first option stands in.
    firsts = [replace(swept, value=_dimension(swept.key, swept.value, project.search).at(0)) for swept in on_line]
    single = [override for override in overrides if not isinstance(override.value, Swept)]
    written = compose([*single, *firsts], project=project).get(("sweep", "space")) or {}
    if not isinstance(written, dict):
        raise Refused("sweep.space: expected keys with the values to try, as in `optim.lr: [1e-3, 1e-2]`.")
    swept = {key: parse_value(key, value) if isinstance(value, str) else value for key, value in flatten(written)}
    for override in overrides:
        swept.pop(override.key, None)
        if isinstance(override.value, Swept):
            swept[override.key] = override.value
    if fixed := [key for key in swept if key.startswith(("sweep.", "run.")) or key == "config"]:
        raise Refused(f"{fixed[0]} takes one value for the whole sweep.")
    added = {override.key for override in overrides if override.add}
    return [replace(_dimension(key, value, project.search), add=key in added) for key, value in swept.items()]


def conceal_choices(space: Sequence[Dimension]) -> tuple[list[Dimension], dict[str, str]]:
    """The space as it may be stored and shown, and the URL that each concealed choice stands for."""
    urls: dict[str, str] = {}

    def conceal(text: str) -> str:
        label = conceal_urls(text)
        if label == text:
            return text
        if urls.setdefault(label, text) != text:  # two that differ only in what is hidden
            label = f"{label}#{len(urls) + 1}"
            urls[label] = text
        return label

    return [replace(dimension, choices=map_text(dimension.choices, conceal)) for dimension in space], urls


def grid_size(space: Sequence[Dimension]) -> int | None:
    """None if some dimension is an interval."""
    if any(dimension.interval for dimension in space):
        return None
    return math.prod(len(dimension.choices or ()) for dimension in space)


def grid_point(space: Sequence[Dimension], number: int) -> Setting:
    """The last key changes fastest."""
    setting = {}
    for dimension in reversed(space):
        assert dimension.choices
        number, index = divmod(number, len(dimension.choices))
        setting[dimension.key] = dimension.choices[index]
    return dict(reversed(setting.items()))


def _dimension(key: str, value: Any, search: SearchPath) -> Dimension:
    if not isinstance(value, Swept):
        return _choices(key, value if isinstance(value, list) else [value])
    from hydra.core.override_parser.types import Glob

    parsed, sweep = value.parsed, value.parsed.value()
    if isinstance(sweep, Glob):
        options = search.options(key.partition("@")[0])
        matches = sweep.filter(list(options))
        return _choices(key, [name for name in matches if not is_packaged(options[name])] or matches)
    if not parsed.is_interval_sweep():
        values = list(itertools.islice(parsed.sweep_iterator(_unquoted), MAX_TRIALS + 1))
        return _choices(key, values, ordered=parsed.is_range_sweep())
    log = "log" in sweep.tags
    if not (math.isfinite(sweep.end - sweep.start) and (0 if log else -math.inf) < sweep.start < sweep.end):
        bound = ", above zero" if log else ""
        raise Refused(f"{key}={value.expression}: the interval must go from low to high{bound}.")
    return Dimension(key, interval=[sweep.start, sweep.end], log=log)


def _unquoted(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unquoted(child) for name, child in value.items()}
    return list(map(_unquoted, value)) if isinstance(value, list) else getattr(value, "text", value)


def _choices(key: str, values: list[Any], ordered: bool = False) -> Dimension:
    if not 0 < len(values) <= MAX_TRIALS:
        raise Refused(f"{key} must have at least one value to try, and at most the limit of {MAX_TRIALS:,}.")
    return Dimension(key, list({repr(value): value for value in values}.values()), ordered)
