"""Fill in `${...}` with OmegaConf, and with the resolvers that Hydra adds to it."""

import itertools
import os
import re
import time
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from omegaconf import Container, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trainer.config.component import located
from trainer.config.files import map_text
from trainer.config.project import Project
from trainer.errors import Refused, suggest

# OmegaConf's resolvers are global, so ours go by other names: the calling program may have Hydra's.
_OUR_RESOLVERS = re.compile(r"(?<!\\)((?:\\\\)*\$\{)\s*(now|hydra)\s*:")


class Interpolator:
    """Resolves only the keys that are asked for, as Hydra does: an unused one may name a variable that is not set."""

    def __init__(
        self, values: dict[str, Any], origins: dict[str, str], project: Project, choices: dict[str, Any]
    ) -> None:
        self.origins, self.project, self.choices = origins, project, choices
        self.default_folder: str | None = None  # made up for `${hydra:runtime.output_dir}`, so it must be the run's
        self.is_finding_folder = False
        try:
            self.root = OmegaConf.create(map_text(values, lambda text: _OUR_RESOLVERS.sub(r"\1trainer.\2:", text)))
        except OmegaConfBaseException as error:
            raise self._refusal(error.full_key or "", error) from None

    def resolve(self, names: Iterable[str]) -> dict[str, Any]:
        """The values of these top-level keys."""
        OmegaConf.register_new_resolver("trainer.now", self._now, replace=True)
        OmegaConf.register_new_resolver("trainer.hydra", self._hydra, replace=True)
        return {name: self._value(self.root, name, name) for name in names}

    def _value(self, parent: Any, name: Any, key: str) -> Any:
        try:
            value = parent[name]
        except OmegaConfBaseException as error:
            raise self._refusal(key, error) from None
        if isinstance(value, DictConfig):
            return {child: self._value(value, child, f"{key}.{child!s}") for child in value}
        if isinstance(value, ListConfig):
            return [self._value(value, index, f"{key}.{index}") for index in range(len(value))]
        return value

    def _refusal(self, key: str, error: OmegaConfBaseException) -> Refused:
        if isinstance(error, MissingMandatoryValue):
            return missing_value(key, self.origins)
        reason = str(error).partition("\n")[0]
        return Refused(f"{located(key, self.origins)}: {reason.rpartition('while resolving interpolation: ')[2]}")

    def _now(self, pattern: str) -> str:
        return datetime.fromtimestamp(self.project.began).strftime(pattern)

    def _hydra(self, key: str) -> Any:
        if key in ("runtime.output_dir", "run.dir"):
            return self._output_folder()
        name = self.project.primary.stem if self.project.primary else "run"
        known = {"runtime.cwd": str(self.project.cwd), "job.name": name, "job.config_name": name}
        known |= {f"runtime.choices.{group}": option for group, option in self.choices.items()}
        written = OmegaConf.select(self.root, f"hydra.{key}")
        if written is None and key not in known:
            valid = [*known, "runtime.output_dir", "run.dir"]
            raise Refused(f"${{hydra:{key}}} has no meaning here. {suggest(key, valid)}")
        return known[key] if written is None else written

    def _output_folder(self) -> str:
        folder: Container | str | None = None
        if not self.is_finding_folder:  # `run.dir` may itself be written with the output folder
            self.is_finding_folder = True
            folder = OmegaConf.select(self.root, "run.dir")
            self.is_finding_folder = False
        if folder is None:
            self.default_folder = folder = self.default_folder or self._free_folder()
        return str(folder) if "://" in str(folder) else os.path.abspath(os.path.expanduser(str(folder)))

    def _free_folder(self) -> str:
        second = time.strftime("%Y%m%d-%H%M%S", time.localtime(self.project.began))
        stem = os.path.abspath(f"runs/{OmegaConf.select(self.root, 'run.name')}/{second}")
        candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(path for path in candidates if not os.path.lexists(path))


def missing_value(key: str, origins: dict[str, str]) -> Refused:
    return Refused(f"{located(key, origins)} needs a value. Add {key}=... to the command.")
