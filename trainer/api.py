"""`trainer.fit` and `trainer.load`: the command line, from Python."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer import urls
from trainer.config.compose import compose
from trainer.config.overrides import Override, escape, is_override, parse
from trainer.config.settings import Config
from trainer.config.validate import validate
from trainer.data.readers.frames import is_frame
from trainer.errors import Refused
from trainer.inference.predictor import Predictor
from trainer.inference.runs import open_run
from trainer.launch.fit import fit as fit_config
from trainer.launch.mirror import Mirror
from trainer.remote.copies import fetch
from trainer.report.loggers import WithLoggers
from trainer.report.terminal import Terminal
from trainer.signals import Interrupted
from trainer.store.folder import new_folder
from trainer.store.given_tables import stored_tables
from trainer.store.result import Result


def fit(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None, *overrides: str, quiet: bool = False, **keys: Any
) -> Result:
    """Train, as `trainer fit` does, and return the result.

    `config` is a name, a file or a dict. `overrides` are spelt as on the command line, and `keys` as in a config, where
    a class or function may stand for its `_target_`: `fit("mnist", "optim.lr=1e-3", model=Net, train={"epochs": 1})`.
    A pandas, Polars or Arrow table may stand for a table's path: `fit("table", data={"path": frame, "target": "y"})`.
    """
    if isinstance(config, str) and is_override(config):
        overrides, config = (config, *overrides), None
    call = _Call(config, overrides, keys)
    checked, notices = call.compose()
    if checked.launcher.name == "slurm":
        raise Refused("launcher=slurm is for the `trainer` command. `trainer.fit` trains on this machine.")
    folder = checked.run.dir or (new_folder(checked.run.name) if call.tables else None)
    try:
        with ExitStack() as stack:
            mirror = stack.enter_context(Mirror(folder, checked.run.resume))
            terminal = stack.enter_context(Terminal(quiet=quiet))
            observer = stack.enter_context(WithLoggers(terminal))
            for text in notices:
                observer.notice(text)
            mirror.wait_until_ready()
            if folder and call.tables:
                call.table_paths = stack.enter_context(stored_tables(call.tables, folder))
                checked, _ = call.compose()
                checked = replace(checked, run=replace(checked.run, dir=folder))
            return mirror.end(fit_config(lambda: checked, observer, start_method="spawn"))
    except Interrupted:
        raise KeyboardInterrupt from None


def load(run: str | os.PathLike[str], *overrides: str, checkpoint: int | str = "final", **keys: Any) -> Predictor:
    """A run's model with its preprocessing, on the CPU unless `runner.device` is given."""
    return open_run(fetch(urls.to_path(run)), checkpoint, _Call(None, overrides, keys).overrides())


@dataclass
class _Call:
    """The arguments of a call, as the overrides that the command line would have had."""

    config: str | os.PathLike[str] | Mapping[str, Any] | None
    words: Sequence[str]
    keys: Mapping[str, Any]
    tables: dict[int, Any] = field(default_factory=dict)  # the DataFrames among the values, by their id
    table_paths: dict[int, Path] = field(default_factory=dict)  # once they are stored

    def compose(self) -> tuple[Config, list[str]]:
        """The config, and what the user should know about how it came about."""
        draft = compose(self.overrides())
        return validate(draft.resolved(), draft.origins), draft.notices

    def overrides(self) -> list[Override]:
        if isinstance(self.config, Mapping):
            first = self._as_overrides(self.config)
        else:
            first = [Override("config", escape(os.fspath(self.config)))] if self.config else []
        return [*first, *map(parse, self.words), *self._as_overrides(self.keys)]

    def _as_overrides(self, values: Mapping[str, Any]) -> list[Override]:
        return [Override(key, self._plain(value, key), origin="in the call") for key, value in values.items()]

    def _plain(self, value: Any, key: str) -> Any:
        if is_frame(value):
            self.tables[id(value)] = value
            value = self.table_paths.get(id(value), "table.parquet")
        if isinstance(value, Mapping):
            return {name: self._plain(child, f"{key}.{name}") for name, child in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(child, key) for child in value]
        if isinstance(value, os.PathLike):
            return escape(os.fspath(value))
        if isinstance(value, np.generic):  # as from a loop over np.logspace
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if "<" in getattr(value, "__qualname__", "<"):
            raise Refused(
                f"{key}: a run must be able to build everything again to resume, so it takes plain values and classes "
                f"or functions from the top level of a module, not {value!r}."
            )
        name = f"{value.__module__}.{value.__qualname__}"
        return name if key.endswith("._target_") else {"_target_": name}
