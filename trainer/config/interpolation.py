"""Fill in `${...}` with OmegaConf and the resolvers that Hydra adds, noting what came from the environment."""

import itertools
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from omegaconf import Container, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, MissingMandatoryValue, OmegaConfBaseException

from trainer.concealment import HIDDEN
from trainer.config.component import located
from trainer.config.files import map_text
from trainer.config.find_secrets import FromEnvironment
from trainer.config.overrides import escape
from trainer.config.project import Project
from trainer.errors import Refused, suggest

# OmegaConf's resolvers are global, so ours go by other names: the calling program may have Hydra's.
_OUR_RESOLVERS = re.compile(r"(?<!\\)((?:\\\\)*\$\{)\s*(now|hydra|oc\.env)\s*:")


class Environment:
    """`${oc.env:NAME}`, with a note of each variable that is read."""

    def __init__(self, may_lack: bool) -> None:
        self.may_lack = may_lack  # a stored run opens without the variables that only training needs
        self.read: dict[str, str | None] = {}
        self.marks: dict[str, str] = {}  # words to give in place of values, which show where those end up

    def __call__(self, name: str, *default: Any) -> str | None:
        if name in self.marks:
            return self.marks[name]
        if name not in os.environ and default:
            return None if default[0] is None else str(default[0])
        if name not in os.environ and not self.may_lack:
            raise Refused(f"The environment variable {name} is not set.")
        self.read[name] = os.environ.get(name)
        return os.environ.get(name, f"unset-variable-{name}")

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Within this block, variables give their real values and are not noted."""
        read, marks = self.read, self.marks
        self.read, self.marks = {}, {}
        try:
            yield
        finally:
            self.read, self.marks = read, marks


class Interpolator:
    """Resolves only the keys that are asked for, as Hydra does: an unused one may name a variable that is not set."""

    def __init__(
        self,
        values: dict[str, Any],
        origins: dict[str, str],
        project: Project,
        choices: dict[str, Any],
        environment: Environment,
    ) -> None:
        self.environment = environment
        self.origins = origins
        self.project = project
        self.choices = choices
        self.default_folder: str | None = None  # made up for `${hydra:runtime.output_dir}`, so it must be the run's
        self.is_finding_folder = False
        try:
            self.root = OmegaConf.create(map_text(values, _with_our_resolvers))
        except OmegaConfBaseException as error:
            raise self._refusal(error.full_key or "", error) from None

    def resolve(self, names: Iterable[str]) -> dict[str, Any]:
        """The values of these top-level keys."""
        OmegaConf.register_new_resolver("trainer.now", self._now, replace=True)
        OmegaConf.register_new_resolver("trainer.hydra", self._hydra, replace=True)
        OmegaConf.register_new_resolver("trainer.oc.env", self.environment.__call__, replace=True)
        return {name: self._value(self.root, name, name) for name in names}

    def _value(self, parent: Any, name: Any, key: str) -> Any:
        self.environment.read = {}
        try:
            value = parent[name]
        except OmegaConfBaseException as error:
            raise self._refusal(key, error) from None
        if self.environment.read and (traced := self._trace(parent, name, value)):
            return traced
        if isinstance(value, DictConfig):
            return {child: self._value(value, child, f"{key}.{child!s}") for child in value}
        if isinstance(value, ListConfig):
            return [self._value(value, index, f"{key}.{index}") for index in range(len(value))]
        return value

    def _trace(self, parent: Any, name: Any, value: Any) -> FromEnvironment | None:
        """Resolve the key again with a mark for each variable, to find the text that gives its value from them.

        None if the variables only chose among values that the config holds.
        """
        variables = self.environment.read
        marks = self.environment.marks = {variable: f"x{uuid.uuid4().hex}" for variable in variables}
        try:
            marked = str(parent[name])
        except InterpolationKeyError:
            return None
        except OmegaConfBaseException:
            marked = HIDDEN  # a resolver that needs the real value made something of it
        finally:
            self.environment.marks = {}
        if marked == str(value):
            return None
        template = escape(marked)
        for variable, mark in marks.items():
            template = template.replace(mark, f"${{oc.env:{variable}}}")
        value = OmegaConf.to_container(value, resolve=True) if isinstance(value, Container) else value
        candidates = (template, f"${{oc.decode:'{template}'}}")
        faithful = next((text for text in candidates if self._resolves_to(text, value)), HIDDEN)
        used = {variable: text for variable, text in variables.items() if marks[variable] in marked}
        return FromEnvironment(value, faithful, used or variables)

    def _resolves_to(self, text: str, value: Any) -> bool:
        try:
            return OmegaConf.create({"key": _with_our_resolvers(text)}).key == value
        except OmegaConfBaseException:
            return False

    def _refusal(self, key: str, error: OmegaConfBaseException) -> Refused:
        if isinstance(error, MissingMandatoryValue):
            return missing_value(key, self.origins)
        reason = str(error).partition("\n")[0]
        return Refused(f"{located(key, self.origins)}: {reason.rpartition('while resolving interpolation: ')[2]}")

    def _now(self, pattern: str) -> str:
        return datetime.fromtimestamp(self.project.began).strftime(pattern)

    def _hydra(self, key: str) -> Any:
        if key in ("runtime.output_dir", "run.dir"):
            with self.environment.unwatched():  # it is one of our own keys, wherever it came from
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


def _with_our_resolvers(text: str) -> str:
    return _OUR_RESOLVERS.sub(r"\1trainer.\2:", text)


def missing_value(key: str, origins: dict[str, str]) -> Refused:
    return Refused(f"{located(key, origins)} needs a value. Add {key}=... to the command.")
