"""Find what a `_target_` names, in a library or in the user's own files."""

import hashlib
import importlib
import re
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from trainer.config.component import Component, components_in
from trainer.config.options import our_classes
from trainer.config.settings import Config
from trainer.errors import Refused, suggest

# Classes only, and no deeper than this: a longer name could walk from a module's imports to any function.
_STOCK = re.compile(r"(trainer\.(models|optim|tasks)\.[a-z_]+|torch\.(nn|optim|optim\.lr_scheduler))\.[A-Z]\w*")
_STOCK_MODULES = ("trainer.", "torch.nn.modules.", "torch.optim")
_BUILDABLE = {"Module", "Optimizer", "LRScheduler", "Task", "Schedule"}

_user_folders: list[str] = []


def locate(component: Component) -> Any:
    """The class or function that the component names, imported as far as need be."""
    parts, where = component.target.split("."), component.where("_target_")
    found: Any = None
    for depth, part in enumerate(parts):
        name = ".".join(parts[: depth + 1])
        if depth and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            found = importlib.import_module(name)
        except SystemExit:
            advice = 'Put its script, argument parsing included, under `if __name__ == "__main__":`.'
            raise Refused(f"{where}: {name} exits when it is imported. {advice}") from None
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # an import inside the user's module
            if depth:
                public = [attribute for attribute in dir(found) if not attribute.startswith("_")]
                raise Refused(f"{where}: {'.'.join(parts[:depth])} has no {part}. {suggest(part, public)}") from None
            places = "".join(f" in {folder} or" for folder in _user_folders)
            raise Refused(
                f"{where}: there is no module {part}{places} among the installed packages. "
                "If your code is elsewhere, set run.code to its folder."
            ) from None
    if not callable(found):
        raise Refused(f"{where}: expected a class or function, but {component.target} is {type(found).__name__}.")
    return found


def own_targets(config: Config) -> list[str]:
    """The targets that are not this package's classes or torch's layers, losses and optimizers."""
    # A function may be given as a bare dotted name too.
    bare = (config.task.loss, *(config.task.metrics or ()), config.data.component.args.get("collate"))
    named = [name for name in bare if isinstance(name, str) and "." in name]
    components = [*components_in(config), *map(Component, named)]
    return [component.target for component in components if not is_stock(component)]


def expose_user_code(config: Config) -> None:
    """Put `run.code` on the import path, in place of an earlier run's folders, if the config has any use for it."""
    if not (targets := own_targets(config)):
        return
    folders = [str(folder) for folder in config.run.code]
    sys.path[:] = folders + [entry for entry in sys.path if entry not in _user_folders]
    importlib.invalidate_caches()
    for top in {target.partition(".")[0] for target in targets}:
        spec, loaded = PathFinder.find_spec(top, folders), getattr(sys.modules.get(top), "__file__", None)
        if spec and spec.origin and loaded and loaded != spec.origin and loaded.startswith(tuple(_user_folders)):
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                del sys.modules[name]  # another run's module of the same name
    _user_folders[:] = folders


def user_module_digests(folders: Sequence[Path]) -> dict[str, str]:
    """A digest of each module that was imported from these folders."""
    digests = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        top = name.partition(".")[0]
        if top != "trainer" and any(file.startswith((f"{folder}/{top}/", f"{folder}/{top}.py")) for folder in folders):
            digests[name] = hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return digests


def is_stock(component: Component) -> bool:
    """Whether the target is safe to build for a stranger: an option of ours, or a layer, loss or optimizer."""
    if component.target in our_classes().values():
        return True
    if not _STOCK.fullmatch(component.target):
        return False
    found = locate(component)
    if not isinstance(found, type) or not found.__module__.startswith(_STOCK_MODULES):
        return False
    return any(base.__name__ in _BUILDABLE for base in found.__mro__)
