"""Find config files and read them, with the line of each key."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.errors import Refused

PACKAGED = Path(str(resources.files("trainer.configs")))
SUFFIXES = (".yaml", ".yml")
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1_000_000, 20_000, 32


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    values: Any  # a mapping; an option of a group may also be a list
    lines: dict[tuple[str, ...], int]
    package: str | None  # from Hydra's `# @package` header

    def origin(self, keys: tuple[str, ...]) -> str:
        """The file and the line of a key, for a message."""
        name = str(self.path)
        if is_packaged(self.path):
            name = f"packaged {self.path.relative_to(PACKAGED)}"
        elif self.path.is_relative_to(Path.cwd()):
            name = str(self.path.relative_to(Path.cwd()))
        return f"{name}, line {self.lines[keys]}" if keys in self.lines else name


@dataclass(frozen=True)
class SearchPath:
    """The folders that hold configs, the first of which wins."""

    folders: tuple[Path, ...] = ()
    files: dict[Path, ConfigFile] = field(default_factory=dict)  # each as first read, whatever has become of it

    @classmethod
    def usual(cls, *first: Path) -> "SearchPath":
        return cls((*first, Path.cwd() / "configs", PACKAGED))

    def find(self, name: str, skip: Collection[Path] = ()) -> Path | None:
        """The first file of this name, which may lack its ending."""
        names = [name] if name.endswith(SUFFIXES) else [name + suffix for suffix in SUFFIXES]
        candidates = [folder / file for folder in self.folders for file in names if folder / file not in skip]
        return next((path for path in candidates if path in self.files or os.path.isfile(path)), None)

    def read(self, path: Path) -> ConfigFile:
        if path not in self.files:
            self.files[path] = _parse(path)
        return self.files[path]

    def options(self, group: str = "") -> dict[str, Path]:
        """The file of each option of the group or, with no group, of each whole config."""
        options: dict[str, Path] = {}
        for folder in reversed(self.folders):
            kept = [path for path in self.files if path.parent == folder / group]
            options |= {path.stem: path for path in [*kept, *(folder / group).glob("*.y*ml")]}
        return dict(sorted(options.items()))

    def groups(self) -> list[str]:
        names = {path.name for folder in self.folders if folder.is_dir() for path in folder.iterdir() if path.is_dir()}
        return sorted(name for name in names if self.options(name))


def is_packaged(path: Path) -> bool:
    return path.is_relative_to(PACKAGED)


def read(path: Path) -> ConfigFile:
    """Parse a file of keys and values. Interpolations are left as they are written."""
    file = _parse(path)
    if not isinstance(file.values, dict):
        raise Refused(f"{path} must hold keys and values, such as `seed: 0`.")
    return file


def _parse(path: Path) -> ConfigFile:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Refused(f"{path} is larger than the limit for a config, {MAX_BYTES:,} bytes.")
        text = path.read_text(encoding="utf-8-sig")
        root = yaml.compose(text, yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.CollectionNode):
            raise Refused(f"{path} must hold keys and values, such as `seed: 0`.")
        lines = {}
        for count, (keys, line) in enumerate(_walk(root, ()), start=1):
            if count > MAX_VALUES or len(keys) > MAX_DEPTH:
                raise Refused(f"{path} is past the limits for a config: {MAX_VALUES:,} values, {MAX_DEPTH} levels.")
            lines[keys] = line
        values: Any = OmegaConf.to_container(OmegaConf.create(text))
    except RecursionError:
        raise Refused(f"{path} is nested deeper than the limit for a config, {MAX_DEPTH} levels.") from None
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise Refused(f"Cannot read {path}: {str(error).replace('<unicode string>', path.name)}") from None
    header = re.search(r"^#\s*@package\s+(\S+)", text, re.MULTILINE)
    return ConfigFile(path, values, lines, header and header[1])


def map_text(value: Any, change: Callable[[str], Any]) -> Any:
    """A copy of plain values with every string passed through `change`."""
    if isinstance(value, dict):
        return {name: map_text(child, change) for name, child in value.items()}
    if isinstance(value, list):
        return [map_text(child, change) for child in value]
    return change(value) if isinstance(value, str) else value


def summary(path: Path) -> str:
    """The comment that a config file opens with."""
    first_line = path.read_text(encoding="utf-8-sig", errors="replace").partition("\n")[0]
    return first_line.lstrip("# ") if first_line.startswith("#") else ""


def _walk(node: yaml.Node | None, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], int]]:
    """The keys and the line of each value under the node."""
    children = []
    if isinstance(node, yaml.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(str(index), item, item) for index, item in enumerate(node.value)]
    for name, marked, child in children:
        yield (*keys, name), marked.start_mark.line + 1
        yield from _walk(child, (*keys, name))


def read_quickly(path: Path) -> dict[str, Any]:
    """The values of a run's config, for display only. One with aliases or deep nesting is left to `read`'s checks."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        text, depth = path.read_bytes()[:MAX_BYTES], 0
        is_harmless = len(text) < 4_000 and b"*" not in text  # too short to nest dangerously, and with no alias
        for event in () if is_harmless else yaml.parse(text, loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
                return read(path).values
        values = yaml.load(text, loader)
    except (OSError, yaml.YAMLError):
        return read(path).values
    return values if isinstance(values, dict) else {}
