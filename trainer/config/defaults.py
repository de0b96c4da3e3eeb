"""Expand Hydra's defaults lists into the files to apply, in order, each with the key that it is placed under.

Hydra's own expansion is private, names no line in its errors, and refuses what configs here rely on: choosing a group
again, choosing one that no list mentions, and a file that extends the packaged one of its name. Wherever Hydra accepts
a tree, this gives its result, and test_hydra_trees.py holds it to that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.files import ConfigFile, SearchPath, is_packaged
from trainer.config.overrides import Override
from trainer.config.settings import DEFAULT_OPTIONS
from trainer.errors import Refused, suggest

MAX_FILES, MAX_INCLUDE_DEPTH = 1_000, 100


@dataclass(frozen=True)
class Layer:
    """A file's own keys, to be laid under `package`."""

    file: ConfigFile
    package: str


@dataclass(frozen=True)
class SlotChoice:
    """Stands before the layers of a slot's option."""

    slot: str
    option: str
    starts_afresh: bool  # the arguments so far go, even if no class was chosen for them


Step = Layer | SlotChoice


@dataclass(frozen=True)
class Entry:
    """An item of a defaults list, or a choice on the command line."""

    name: str  # a group or, if `is_file`, a file; relative to the parent's group unless it starts with /
    option: str | tuple[str, ...] | None
    origin: str
    package: str | None = None  # what follows the @
    parent_group: str = ""
    parent_package: str = ""
    is_file: bool = False
    is_optional: bool = False
    is_override: bool = False
    is_added: bool = False  # with + on the command line
    follows_self: bool = False

    @property
    def path(self) -> str:
        """From the root of the tree."""
        return self.name[1:] if self.name.startswith("/") else f"{self.parent_group}/{self.name}".lstrip("/")

    @property
    def group(self) -> str:
        return self.path.rpartition("/")[0] if self.is_file else self.path

    @property
    def key(self) -> str:
        """What an override must say to mean this entry: the group, and its package where that is not the usual one."""
        package = self.final_package(None)
        return self.group if package == self.group.replace("/", ".") else f"{self.group}@{package or '_global_'}"

    def final_package(self, header: str | None) -> str:
        """The package after the @, or else the file's `# @package`, or else the group under the parent's package."""
        if self.package is not None:
            package = self.package.replace("_here_", "")
        elif header is not None:
            package = f"_global_.{header}"
        else:
            package = self.name.rpartition("/")[0] if self.is_file else self.name
        package = package.replace("_group_", f"_global_.{self.group}")
        absolute = f"{self.parent_package}.{package}".rpartition("_global_")[2]
        return ".".join(filter(None, absolute.replace("/", ".").split(".")))


@dataclass
class Expansion:
    steps: list[Step] = field(default_factory=list)
    chosen: dict[str, Any] = field(default_factory=dict)  # the option of each group
    overrides: dict[str, Entry] = field(default_factory=dict)  # for each key, the override that wins
    matched: set[str] = field(default_factory=set)  # the keys whose override took the place of an entry


def expand(search: SearchPath, primary: Path | None, choices: Sequence[Override]) -> Expansion:
    """An override takes the place of the entry for its group. One that finds no such place applies where it stands."""
    standalone: list[Entry] = []
    while True:
        expansion = _Expander(search, standalone).run(primary, [_command_line_entry(choice) for choice in choices])
        unmatched = [entry for key, entry in expansion.overrides.items() if key not in expansion.matched]
        unplaced = [entry for entry in unmatched if entry.option is not None and entry not in standalone]
        if not unplaced:
            return expansion
        # One at a time, since the files of one may hold the entry that another is meant for.
        standalone.append(min(unplaced, key=_placing_order))


def _placing_order(entry: Entry) -> tuple[bool, int, bool]:
    """Overrides with + come first, then outer groups before nested ones, and our slots last."""
    return not entry.is_added, entry.group.count("/") + ("@" in entry.key), entry.key in DEFAULT_OPTIONS


class _Expander:
    """Walks each list backwards, as Hydra does, so that an override is known before the entries that it replaces."""

    def __init__(self, search: SearchPath, standalone: list[Entry]) -> None:
        self.search = search
        self.standalone = standalone
        self.found = Expansion()
        self.including: list[Path] = []
        self.files_read = 0

    def run(self, primary: Path | None, choices: list[Entry]) -> Expansion:
        self.found.overrides = {entry.key: entry for entry in choices}  # of two for one group, the last wins
        last = self._list([entry for entry in choices if entry in self.standalone])
        root = Entry("", None, "", is_file=True)
        self.found.steps = [*(self._file(primary, root) if primary else []), *last]
        return self.found

    def _file(self, path: Path, entry: Entry) -> list[Step]:
        """The steps of a file: those of its defaults list, with its own layer among them."""
        self.files_read += 1
        if self.files_read > MAX_FILES or len(self.including) > MAX_INCLUDE_DEPTH:
            limit = f"{MAX_FILES:,} files, {MAX_INCLUDE_DEPTH} deep"
            raise Refused(f"defaults ({entry.origin}): past the limit of {limit}.")
        file = self.search.read(path)
        layer = Layer(file, entry.final_package(file.package))
        self.including.append(path)
        steps = self._list(_parse_list(layer, entry.group))
        self.including.pop()
        return steps

    def _list(self, items: Sequence[Entry | Layer]) -> list[Step]:
        for item in items:
            if isinstance(item, Entry) and item.is_override:
                self.found.overrides.setdefault(item.key, item)
        expanded: dict[int, list[Step]] = {}
        interpolated: dict[int, Entry] = {}  # these wait for the choices of the entries around them
        for index, item in reversed(list(enumerate(items))):
            if isinstance(item, Layer):
                expanded[index] = [item]
            elif not item.is_override or item in self.standalone:
                entry = self._overridden(item)
                if "${" in f"{entry.name} {entry.option}":
                    interpolated[index] = entry
                else:
                    expanded[index] = self._entry(entry)
        for index, entry in interpolated.items():
            expanded[index] = self._entry(self._interpolated(entry))
        return [step for index in sorted(expanded) for step in expanded[index]]

    def _overridden(self, entry: Entry) -> Entry:
        """The entry, with the option of the override that takes its place if there is one."""
        override = self.found.overrides.get(entry.key)
        if entry.is_file or override is None or override in self.standalone or self._replaces_class(entry, override):
            return entry
        self.found.matched.add(entry.key)
        return replace(entry, option=override.option, origin=override.origin)

    def _replaces_class(self, entry: Entry, override: Entry) -> bool:
        """Whether the override changes a slot to or from a packaged option, and must drop the old one's arguments.

        It does that by applying where it stands, after the files that set them.
        """
        if entry.key not in DEFAULT_OPTIONS or entry.option == "???" or override.option is None:
            return False
        paths = [self.search.find(f"{entry.group}/{option}") for option in (entry.option, override.option)]
        return any(path and is_packaged(path) for path in paths)

    def _interpolated(self, entry: Entry) -> Entry:
        try:
            node = OmegaConf.create(self.found.chosen | {"_name_": entry.name, "_option_": entry.option})
            return replace(entry, name=str(node["_name_"]), option=_as_option(node["_option_"]))
        except OmegaConfBaseException as error:
            reason = str(error).partition("\n")[0]
            raise Refused(f"defaults ({entry.origin}): {reason}. Only groups can be named here.") from None

    def _entry(self, entry: Entry) -> list[Step]:
        """The steps of the file or files that the entry names."""
        if isinstance(entry.option, tuple):
            files = [replace(entry, name=f"{entry.name}/{name}", option=None, is_file=True) for name in entry.option]
            return self._list([replace(file, is_override=False) for file in files])
        if not entry.is_file:
            self.found.chosen.setdefault(entry.key, entry.option)
            if entry.option is None:
                return []
        name = entry.path if entry.is_file else f"{entry.group}/{entry.option}"
        # Skipping the files being read lets a user's mnist.yaml start from the packaged one.
        path = self.search.find(name, skip=self.including)
        if path is None:
            if entry.is_optional or name.startswith("hydra/"):  # Hydra's own options, such as its logging
                return []
            raise self._not_found(entry, name)
        steps = self._file(path, entry)
        names_option = not entry.is_file or ("/" in entry.name and is_packaged(path))
        if entry.key in DEFAULT_OPTIONS and names_option:
            starts_afresh = is_packaged(path) and (entry.is_override or not entry.follows_self)
            return [SlotChoice(entry.key, path.stem, starts_afresh), *steps]
        return steps

    def _not_found(self, entry: Entry, name: str) -> Refused:
        group, option = entry.group, name.removeprefix(f"{entry.group}/")
        where = f"defaults ({entry.origin})" if entry.is_file else f"{entry.key}={option} ({entry.origin})"
        options = self.search.options(group)
        if self.search.find(name):
            return Refused(f"{where}: {name} includes itself.")
        if group and not options:
            return Refused(f"{group} ({entry.origin}) is not a config group. {suggest(group, self.search.groups())}")
        if option == "???":
            return Refused(f"{entry.key} ({entry.origin}) needs a choice: add {entry.key}=... {suggest('', options)}")
        hint = f" For a class of your own, set {group}._target_={option}." if group and "." in option else ""
        return Refused(f"{where}: there is no {name}.yaml. {suggest(option, options)}{hint}")


def _parse_list(layer: Layer, group: str) -> list[Entry | Layer]:
    """A file's defaults list, with its own layer in place of `_self_`, or else at the end."""
    file = layer.file
    written = (file.values.get("defaults") if isinstance(file.values, dict) else None) or []
    if not isinstance(written, list):
        raise Refused(f"defaults ({file.origin(('defaults',))}): expected a list, got {written!r}.")
    items: list[Entry | Layer] = []
    has_self = False
    for index, item in enumerate(written):
        if item == "_self_":
            items.append(layer)
            has_self = True
        else:
            entry = _parse_entry(item, file.origin(("defaults", str(index))))
            items.append(replace(entry, parent_group=group, parent_package=layer.package, follows_self=has_self))
    return items if has_self else [*items, layer]


def _parse_entry(item: Any, origin: str) -> Entry:
    """`file[@package]` or `[override] [optional] group[@package]: option`."""
    if isinstance(item, str):
        name, has_package, package = item.partition("@")
        return Entry(name, None, origin, package if has_package else None, is_file=True)
    if not isinstance(item, dict) or len(item) != 1:
        raise Refused(f"defaults ({origin}): expected `name` or `group: option`, got {item!r}.")
    ((head, option),) = item.items()
    *keywords, key = str(head).split() or [""]
    name, has_package, package = key.partition("@")
    entry = Entry(name, _as_option(option), origin, package if has_package else None)
    return replace(entry, is_optional="optional" in keywords, is_override="override" in keywords)


def _command_line_entry(choice: Override) -> Entry:
    entry = _parse_entry({f"override {choice.key}": choice.value}, choice.origin)
    return replace(entry, is_added=choice.add)


def _as_option(value: Any) -> str | tuple[str, ...] | None:
    if isinstance(value, list):
        return tuple(map(str, value))
    return None if value is None else str(value)
