"""The config files that a command composes from, and where and when it was given."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from trainer import urls
from trainer.config.files import PACKAGED, SUFFIXES, ConfigFile, SearchPath, is_packaged, map_text
from trainer.config.overrides import Override, unescape
from trainer.errors import Refused, suggest
from trainer.remote.copies import fetch


@dataclass
class Project:
    """Where a command finds its configs. A sweep stores this, so that each trial sees the files as they first were."""

    search: SearchPath = field(default_factory=SearchPath.usual)
    primary: Path | None = None  # the file that `config=` names
    cwd: Path = field(default_factory=Path.cwd)
    began: float = field(default_factory=time.time)  # what `${now:}` reads
    is_sweep: bool = False

    @classmethod
    def of(cls, overrides: Sequence[Override]) -> "Project":
        names = [override.value for override in overrides if override.key == "config"]
        if not names or names[-1] is None:
            return cls()
        primary = _find_config(names[-1])
        return cls(SearchPath.usual() if is_packaged(primary) else SearchPath.usual(primary.parent), primary)

    @property
    def code(self) -> list[Path]:
        """Where the user's modules are looked for: beside the config, and in the working directory."""
        beside = [self.primary.parent] if self.primary and not is_packaged(self.primary) else []
        return list(dict.fromkeys([*beside, self.cwd]))

    def to_json(self, conceal: Callable[[str], str]) -> dict[str, Any]:
        """The project and each file read so far, through `conceal`. Values are YAML text, as keys may be numbers."""
        return {
            "folders": [_portable(folder) for folder in self.search.folders],
            "primary": self.primary and _portable(self.primary),
            "cwd": str(self.cwd),
            "began": self.began,
            "files": {
                _portable(path): {
                    "values": yaml.safe_dump(map_text(file.values, conceal), sort_keys=False),
                    "lines": list(file.lines.items()),
                    "package": file.package,
                }
                for path, file in self.search.files.items()
            },
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Project":
        # The user's paths are absolute, and joining leaves those as they are.
        search = SearchPath(tuple(PACKAGED / folder for folder in saved["folders"]))
        for name, copy in saved["files"].items():
            path, lines = PACKAGED / name, {tuple(keys): line for keys, line in copy["lines"]}
            search.files[path] = ConfigFile(path, yaml.safe_load(copy["values"]), lines, copy["package"])
        primary = saved["primary"] and PACKAGED / saved["primary"]
        return cls(search, primary, Path(saved["cwd"]), saved["began"], is_sweep=True)


def _portable(path: Path) -> str:
    """The path as text. A packaged one is relative, since the package may be installed elsewhere later."""
    return str(path.relative_to(PACKAGED) if is_packaged(path) else path)


def _find_config(name: Any) -> Path:
    if not isinstance(name, str):
        raise Refused("config= takes one name or file.")
    search, here, name = SearchPath.usual(), SearchPath((Path.cwd(),)), unescape(name)
    as_file = fetch(urls.to_path(name)).expanduser().absolute()
    if (name.endswith(SUFFIXES) or "/" in name) and as_file.is_file():
        return as_file
    if path := search.find(name) or here.find(name):
        return path
    known = [*search.options(), *(path.name for path in here.options().values())]
    raise Refused(f"config={name}: no such config or file. {suggest(name, known, 'config=')}")
