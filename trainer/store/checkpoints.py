"""Checkpoints: a dict of named parts, written whole into a temporary folder, synced, and only then renamed."""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from trainer import disk
from trainer.errors import Refused
from trainer.store import migrate, state, tensor_files
from trainer.store.folder import FORMAT, check_format

Parts = dict[str, Any]
# These parts get a file of their own, keyed as the module's state_dict() is, for other programs to load.
_WEIGHTS = ("model", "ema", "task_tensors")
_SCORED = (*_WEIGHTS, "task", "traits", "pin")  # what evaluation and prediction need
_BASE_FILE = "base.safetensors"  # in the run's own folder
_REPLACED = ".replaced-"
_UNREADABLE = (OSError, ValueError, LookupError, TypeError)


class Damaged(Refused):
    pass


@dataclass(frozen=True)
class Stored:
    """A checkpoint that has been found whole. Its tensors are still on disk, so this is cheap to send to replicas."""

    path: Path
    format: int
    encoded: dict[str, Any]  # each part, as state.json has it
    tensor_names: dict[str, list[str]]  # by the stem of their file
    applies_average: bool = False  # the model is read with the averaged weights, if the run kept an average

    def read(self, get_tensor: Callable[[str, str], Tensor] | None = None) -> Parts:
        """`get_tensor` stands in for `read_tensor`, and is called in the same order on every replica."""
        files = {
            file: {name: get_tensor(file, name) for name in names} if get_tensor else self._read_file(file)
            for file, names in self.tensor_names.items()
        }
        tensors = files.pop("state", {})
        if "base" in files:
            files["model"] = files.pop("base") | files["model"]
        parts = {name: state.decode(part, tensors) for name, part in self.encoded.items()}
        parts = migrate.checkpoint(parts | {name: files[name] | parts[name] for name in files}, self.format)
        if self.applies_average:
            parts["model"] |= parts.pop("ema", {})
        return parts

    def read_tensor(self, file: str, name: str) -> Tensor:
        # Opened anew, since whatever has been read stays in memory for as long as the file is mapped.
        with safe_open(self._path_of(file), "pt") as tensors:
            return tensors.get_tensor(name).clone()

    def plain_part(self, name: str) -> Any:
        """A part that holds no tensors, and so needs no file; None if there is no such part."""
        return state.decode(self.encoded[name], {}) if name in self.encoded else None

    def _path_of(self, file: str) -> Path:
        return self.path.parents[1] / _BASE_FILE if file == "base" else self.path / f"{file}.safetensors"

    def _read_file(self, file: str) -> dict[str, Tensor]:
        tensors = load_file(self._path_of(file))
        # Weights are copied into a module. The rest is trained on in place, and outlives its file.
        return tensors if file != "state" else {name: tensor.clone() for name, tensor in tensors.items()}


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"
        self.base_file = run / _BASE_FILE

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{8,}", name))

    def save(self, step: int, parts: Parts, best_step: int | None, keep: int) -> None:
        final, partial = self.path(step), self.folder / ".partial"
        with disk.writing(final, "Earlier checkpoints are unharmed."):
            shutil.rmtree(partial, ignore_errors=True)
            try:
                partial.mkdir(parents=True)
                checksums = _write_parts(partial, parts)
                manifest = {"format": FORMAT, "step": step, "best_step": best_step, "crc32": checksums}
                (partial / "manifest.json").write_text(json.dumps(manifest, indent=2))
                for path in (*partial.iterdir(), partial):
                    disk.sync(path)
                if final.exists():  # saved when its evaluation was cut short
                    final.rename(self.folder / f"{_REPLACED}{final.name}")
                partial.rename(final)
                disk.sync(self.folder)
                self._settle_replaced()
            except OSError:
                shutil.rmtree(partial, ignore_errors=True)
                raise
            self._prune(keep)

    def save_base(self, weights: dict[str, Tensor]) -> None:
        """Write the frozen weights under a model's adapters, which each checkpoint leaves out and reading one adds."""
        with disk.replacing(self.base_file) as temporary:
            tensor_files.write(temporary, weights)

    def open(self, step: int, only: Collection[str] | None = None) -> Stored:
        """Check every part, or `only` these, which may spare reading the optimizer's state."""
        path = self.path(step)
        try:
            manifest = self._manifest(step)
            check_format(manifest["format"], path)

            def checked(name: str) -> Path:
                if tensor_files.checksum(path / name) != manifest["crc32"][name]:
                    raise ValueError(f"{name} does not match its checksum")
                return path / name

            parts = json.loads(checked("state.json").read_bytes())
            parts = {name: part for name, part in parts.items() if only is None or name in only}
            files = [name for name in _WEIGHTS if name in parts]
            if only is None or state.refers_to_tensors(parts):
                files.append("state")
            names = {file: list(safe_open(checked(f"{file}.safetensors"), "pt").keys()) for file in files}
            if "model" in files and self.base_file.exists():
                names["base"] = list(safe_open(self.base_file, "pt").keys())
        except (*_UNREADABLE, SafetensorError) as error:
            raise Damaged(f"The checkpoint {path} is damaged: {error}.") from None
        return Stored(path, manifest["format"], parts, names)

    def open_scored(self, step: int) -> Stored:
        """The model and the task as evaluation scored them."""
        return replace(self.open(step, only=_SCORED), applies_average=True)

    def load_scored(self, step: int) -> Parts:
        return self.open_scored(step).read()

    def scored_weights(self, step: int) -> dict[str, Any]:
        return self.load_scored(step)["model"]

    def refit_path(self, step: int) -> Path:
        """The weights that were trained on all the data, once this step had scored best."""
        return self.folder / f"refit-{step:08d}.safetensors"

    def save_refit(self, step: int, parts: Parts) -> None:
        tensors = {f"{part}.{name}": value for part, values in parts.items() for name, value in values.items()}
        for earlier in self.folder.glob("refit-*.safetensors"):
            earlier.unlink()
        with disk.replacing(self.refit_path(step)) as temporary:
            tensor_files.write(temporary, tensors)

    def load_refit(self, step: int) -> Parts:
        """The scored parts, with the tensors of the refit in place of their own, if the run has one."""
        parts = self.load_scored(step)
        try:
            tensors = load_file(self.refit_path(step)) if self.refit_path(step).exists() else {}
        except (OSError, SafetensorError) as error:
            raise Damaged(f"{self.refit_path(step)} is damaged: {error}. Delete it and resume the run.") from None
        for key, tensor in tensors.items():
            part, _, name = key.partition(".")
            parts.setdefault(part, {})[name] = tensor
        return parts

    def load_newest(self, notice: Callable[[str], None]) -> Stored | None:
        """The newest checkpoint that is whole; None if there never was one. Damaged ones are set aside, not deleted."""
        self._settle_replaced()
        damaged: dict[int, Damaged] = {}
        for step in reversed(self.steps()):
            try:
                stored = self.open(step)
            except Damaged as error:
                damaged[step] = error
                continue
            for newer, damage in damaged.items():
                notice(f"{damage} Going on from step {step}.")
                self.path(newer).rename(self.folder / f"damaged-{newer:08d}-{os.urandom(3).hex()}")
            return stored
        if damaged:
            raise Refused("\n".join([*map(str, damaged.values()), "There is no earlier one to go on from."]))
        return None

    def best_step(self) -> int:
        """The step that scored best or, with no validation, the last."""
        if best := next(self._bests(self.steps()[::-1]), None):
            return best
        raise Refused(f"{self.folder.parent} has no checkpoint yet.")

    def _settle_replaced(self) -> None:
        """Drop a checkpoint that was saved anew, or put it back if a kill came before the new one took its name."""
        for old in self.folder.glob(f"{_REPLACED}*"):
            if (final := old.with_name(old.name.removeprefix(_REPLACED))).exists():
                shutil.rmtree(old)
            else:
                old.rename(final)

    def _manifest(self, step: int) -> dict[str, Any]:
        return json.loads((self.path(step) / "manifest.json").read_bytes())

    def _bests(self, steps: list[int]) -> Iterator[int]:
        """The best step as each of these checkpoints knew it, leaving out those that cannot be read."""
        for step in steps:
            with suppress(*_UNREADABLE):
                yield self._manifest(step)["best_step"] or step

    def _prune(self, keep: int) -> None:
        """Keep the newest, and the best that each of those knew, since the run may have to go on from any of them."""
        steps = self.steps()
        kept = {*steps[-keep:], *self._bests(steps[-keep:])}
        for step in set(steps) - kept:
            # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
            shutil.rmtree(self.path(step).rename(self.folder / ".partial"))


def _write_parts(folder: Path, parts: Parts) -> dict[str, int]:
    """Returns each file's checksum."""
    rest = {name: part for name, part in parts.items() if part or name == "model"}
    for name in rest.keys() & _WEIGHTS:
        tensor_files.write(folder / f"{name}.safetensors", parts[name])
        rest[name] = {key: value for key, value in parts[name].items() if not tensor_files.can_hold(value)}
    tensors: dict[str, Tensor] = {}
    encoded = {name: state.encode(part, name, tensors) for name, part in rest.items()}
    (folder / "state.json").write_text(json.dumps(encoded))
    tensor_files.write(folder / "state.safetensors", tensors)
    return {path.name: tensor_files.checksum(path) for path in sorted(folder.iterdir())}
