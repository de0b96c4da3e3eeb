"""`trainer.fit` and `trainer.load`: the command line, from Python."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config.compose import compose
from trainer.config.overrides import Override, escape, is_override, parse
from trainer.config.validate import validate
from trainer.errors import Refused
from trainer.inference import predictor
from trainer.launch.fit import fit as fit_config
from trainer.report.loggers import WithLoggers
from trainer.report.terminal import Terminal
from trainer.signals import Interrupted
from trainer.store.result import Result


def fit(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None, *overrides: str, quiet: bool = False, **keys: Any
) -> Result:
    """Train, as `trainer fit` does, and return the result.

    `config` is a name, a file or a dict. `overrides` are spelt as on the command line, and `keys` as in a config, where
    a class or function may stand for its `_target_`: `fit("mnist", "optim.lr=1e-3", model=Net, train={"epochs": 1})`.
    """
    if isinstance(config, str) and is_override(config):
        overrides, config = (config, *overrides), None
    if isinstance(config, Mapping):
        first = _as_overrides(config)
    else:
        first = [Override("config", escape(os.fspath(config)))] if config else []
    draft = compose([*first, *map(parse, overrides), *_as_overrides(keys)])
    checked = validate(draft.resolved(), draft.origins)
    try:
        with Terminal(quiet=quiet) as terminal, WithLoggers(terminal) as observer:
            for text in draft.notices:
                observer.notice(text)
            return fit_config(lambda: checked, observer, start_method="spawn")
    except Interrupted:
        raise KeyboardInterrupt from None


def load(
    run: str | os.PathLike[str], *overrides: str, checkpoint: int | str = "best", **keys: Any
) -> predictor.Predictor:
    """A run's model with its preprocessing, on the CPU unless `runner.device` is given."""
    return predictor.load(Path(run), checkpoint, [*map(parse, overrides), *_as_overrides(keys)])


def _as_overrides(values: Mapping[str, Any]) -> list[Override]:
    return [Override(key, _plain(value, key), origin="in the call") for key, value in values.items()]


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(child, f"{key}.{name}") for name, child in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(child, key) for child in value]
    if isinstance(value, os.PathLike):
        return escape(os.fspath(value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if "<" in getattr(value, "__qualname__", "<"):
        raise Refused(
            f"{key}: a run must be able to build everything again to resume, so it takes plain values and classes or "
            f"functions from the top level of a module, not {value!r}."
        )
    name = f"{value.__module__}.{value.__qualname__}"
    return name if key.endswith("._target_") else {"_target_": name}
