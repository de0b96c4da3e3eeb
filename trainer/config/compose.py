"""Compose a draft from files and overrides, following Hydra's defaults lists and config groups.

Hydra's own merge would leak one option's arguments into the next (Adam's `betas` into SGD) and cannot tell where a key
was set, so the layers are applied here, one at a time.
"""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trainer.config import files
from trainer.config.draft import Draft, Keys
from trainer.config.files import PACKAGED, SearchPath
from trainer.config.overrides import Override, Swept, escape, unescape
from trainer.config.settings import DEFAULT_OPTIONS
from trainer.errors import Refused, suggest

_LENGTHS = (("train", "epochs"), ("train", "steps"))


def compose(overrides: Sequence[Override], start: Draft | None = None) -> Draft:
    """Defaults or `start`, then the file that `config=` names, then the other overrides."""
    name = next((each.value for each in reversed(overrides) if each.key == "config"), None)
    path = None if name is None else _find_config(name)
    own_folder = [path.parent] if path and not path.is_relative_to(PACKAGED) else []
    composer = _Composer(copy.deepcopy(start) or Draft(folder=next(map(str, own_folder), None)))
    if start is None:
        for group, option in DEFAULT_OPTIONS.items():
            composer.include(PACKAGED / group / f"{option}.yaml", group)
        code = [escape(str(folder)) for folder in dict.fromkeys([*own_folder, Path.cwd()])]
        run = {"name": escape(path.stem) if path else "run", "code": code}
        composer.draft.merge(("run",), run, lambda _: "default")
    if path:
        composer.include(path)
    composer.override([each for each in overrides if each.key != "config"])
    return composer.draft


def _find_config(name: Any) -> Path:
    if not isinstance(name, str):
        raise Refused("config= takes one name or file.")
    search, name = SearchPath.usual(), unescape(name)
    as_file = Path(name).expanduser().absolute()
    is_path = name.endswith(files.SUFFIXES) or "/" in name
    path = as_file if is_path and as_file.is_file() else search.find(name) or SearchPath((Path.cwd(),)).find(name)
    if path is None:
        known = [*search.options(), *(each.name for each in SearchPath((Path.cwd(),)).options().values())]
        raise Refused(f"config={name}: no such config or file. {suggest(name, known, 'config=')}")
    return path


class _Composer:
    def __init__(self, draft: Draft) -> None:
        self.search = draft.search
        self.draft = draft
        self.including: list[Path] = []

    def include(self, path: Path, group: str = "") -> None:
        file = files.read(path)
        package = {None: group, "_group_": group, "_global_": ""}.get(file.package, file.package) or ""
        prefix = tuple(filter(None, package.replace("/", ".").split(".")))
        own = dict(file.values)
        entries = own.pop("defaults", None) or []
        if not isinstance(entries, list):
            raise Refused(f"defaults ({file.origin(('defaults',))}): expected a list, got {entries!r}.")
        self.including.append(path)
        for index, entry in enumerate(entries if "_self_" in entries else [*entries, "_self_"]):
            if entry == "_self_":
                self._apply(prefix, own, lambda keys: file.origin(keys[len(prefix) :]))
            else:
                self._follow(entry, group, file.origin(("defaults", str(index))))
        self.including.pop()

    def override(self, overrides: Sequence[Override]) -> None:
        """Apply one layer of overrides. Choices come first wherever they stand, so that they clear no later value."""
        for each in overrides:
            if isinstance(each.value, Swept):
                raise Refused(
                    f"{each.key}={each.value.expression} ({each.origin}) gives several values. "
                    "Use `trainer sweep` to try each, [brackets] for a list, or quotes for text."
                )
        self._settle_length({tuple(each.key.split(".")): each.value for each in overrides}, "on the command line")
        for each in sorted(overrides, key=lambda each: (not self._is_choice(each), "_target_" not in each.key)):
            keys = tuple(each.key.split("."))
            if each.delete:
                self.draft.delete(keys)
            elif self._is_choice(each):
                self._choose(each.key, each.value, each.origin)
            else:
                self._apply(keys[:-1], {keys[-1]: each.value}, lambda _, origin=each.origin: origin)  # type: ignore[misc]

    def _is_choice(self, override: Override) -> bool:
        named = isinstance(override.value, str) and "." not in override.key
        return named and bool(self.search.options(override.key))

    def _apply(self, prefix: Keys, values: dict[str, Any], origin: Callable[[Keys], str]) -> None:
        layer = Draft()
        layer.merge(("layer", *prefix), {k: v for k, v in values.items() if "train" in (*prefix, k)}, lambda _: "")
        self._settle_length({keys: layer.get(("layer", *keys)) for keys in _LENGTHS}, origin(_LENGTHS[1]))
        for name, value in values.items():
            if not prefix and name in DEFAULT_OPTIONS and isinstance(value, str):
                self._choose(name, value, origin((name,)))
            elif prefix or value is not None:  # a section whose keys are all commented out reads as null
                keys = (*prefix, str(name)) if prefix else tuple(str(name).split("."))
                self.draft.merge(keys, copy.deepcopy(value), origin)

    def _settle_length(self, layer: dict[Keys, Any], origin: str) -> None:
        """A layer that sets the epochs clears the steps of earlier layers, and the other way round."""
        given = [keys for keys in _LENGTHS if layer.get(keys) is not None]
        if len(given) == 2:
            raise Refused(f"train.epochs and train.steps are both set ({origin}). Set one of them.")
        if given:
            self.draft.merge(_LENGTHS[1 - _LENGTHS.index(given[0])], None, lambda _: origin)

    def _follow(self, entry: Any, group: str, origin: str) -> None:
        """One entry of a defaults list: `name` or `[override|optional] group: option`."""
        if isinstance(entry, str) and "/" in entry.strip("/") and not entry.startswith("."):
            entry = dict([entry.rsplit("/", 1)])
        if isinstance(entry, str):
            folder = "" if entry.startswith("/") else group
            self.include(self._find(folder, entry.lstrip("/"), f"defaults ({origin})"), folder)
        elif isinstance(entry, dict) and len(entry) == 1:
            ((head, option),) = entry.items()
            *keywords, name = str(head).split() or [""]
            name = name[1:] if name.startswith("/") else f"{group}/{name}".lstrip("/")
            if option is not None and ("optional" not in keywords or self.search.find(f"{name}/{option}")):
                self._choose(name, str(option), origin)
        else:
            raise Refused(f"defaults ({origin}): expected `name` or `group: option`, got {entry!r}.")

    def _choose(self, group: str, option: str, origin: str) -> None:
        if not self.search.options(group):
            raise Refused(f"{group} ({origin}) is not a config group. {suggest(group, self.search.groups())}")
        path = self._find(group, option, f"{group}={option} ({origin})")
        if group in DEFAULT_OPTIONS:
            self.draft.clear_arguments((group,), f"{group}={option}")
        self.include(path, group)

    def _find(self, group: str, option: str, where: str) -> Path:
        # Skipping the files being read lets a user's mnist.yaml start from the packaged one.
        name = f"{group}/{option}".lstrip("/")
        if path := self.search.find(name, skip=self.including):
            return path
        if self.search.find(name):
            raise Refused(f"{where}: {name} includes itself.")
        hint = f" For a class of your own, set {group}._target_={option}." if group and "." in option else ""
        raise Refused(f"{where}: there is no {name}.yaml. {suggest(option, self.search.options(group))}{hint}")
