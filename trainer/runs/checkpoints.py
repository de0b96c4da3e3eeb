"""Checkpoints: a dict of named parts, written whole into a temporary folder, synced, and only then renamed."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from trainer import disk
from trainer.errors import Failed, Refused
from trainer.runs import state
from trainer.runs.folder import FORMAT, check_format

Parts = dict[str, Any]
# These parts get a file of their own, keyed as the module's state_dict() is, for other programs to load.
_WEIGHTS = ("model", "ema")


class Damaged(Refused):
    pass


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{8,}", name))

    def save(self, step: int, parts: Parts, best_step: int | None, keep: int) -> None:
        final, partial = self.path(step), self.folder / ".partial"
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            checksums = {name: _write(partial / name, content) for name, content in _serialize(parts)}
            manifest = {"format": FORMAT, "step": step, "best_step": best_step, "crc32": checksums}
            _write(partial / "manifest.json", json.dumps(manifest, indent=2).encode())
            disk.sync(partial)
            partial.rename(final)
            disk.sync(self.folder)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise Failed(f"Cannot save {final}: {error.strerror}. Earlier checkpoints are unharmed.") from None
        self._prune(keep)

    def load(self, step: int, weights_only: bool = False) -> Parts:
        path = self.path(step)
        try:
            manifest = self._manifest(step)
            check_format(manifest["format"], path)

            def read(name: str) -> bytes:
                content = (path / name).read_bytes()
                if zlib.crc32(content) != manifest["crc32"][name]:
                    raise ValueError(f"{name} does not match its checksum")
                return content

            parts = json.loads(read("state.json"))
            weights = {name: safetensors.torch.load(read(f"{name}.safetensors")) for name in _WEIGHTS if name in parts}
            if weights_only and not any(parts[name]["dict"] for name in weights):
                return weights
            tensors = safetensors.torch.load(read("state.safetensors"))
        except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
            raise Damaged(f"The checkpoint {path} is damaged: {error}.") from None
        parts = {name: state.decode(part, tensors) for name, part in parts.items()}
        return parts | {name: weights[name] | parts[name] for name in weights}

    def scored_weights(self, step: int) -> dict[str, Any]:
        """The weights that evaluation scored at this step: the averaged ones, if the run kept an average."""
        parts = self.load(step, weights_only=True)
        return parts["model"] | parts.get("ema", {})

    def load_newest(self, notice: Callable[[str], None]) -> Parts | None:
        """The newest checkpoint that is whole; None if there never was one. Damaged ones are set aside, not deleted."""
        damaged: dict[int, Damaged] = {}
        for step in reversed(self.steps()):
            try:
                parts = self.load(step)
            except Damaged as error:
                damaged[step] = error
                continue
            for newer, damage in damaged.items():
                notice(f"{damage} Going on from step {step}.")
                self.path(newer).rename(self.folder / f"damaged-{newer:08d}-{os.urandom(3).hex()}")
            return parts
        if damaged:
            raise Refused("\n".join([*map(str, damaged.values()), "There is no earlier one to go on from."]))
        return None

    def best_step(self) -> int:
        """The step that scored best or, with no validation, the last."""
        for step in reversed(self.steps()):
            try:
                return self._manifest(step)["best_step"] or step
            except (OSError, ValueError, LookupError, TypeError):
                continue
        raise Refused(f"{self.folder.parent} has no checkpoint yet.")

    def _manifest(self, step: int) -> dict[str, Any]:
        return json.loads((self.path(step) / "manifest.json").read_bytes())

    def _prune(self, keep: int) -> None:
        """Keep the newest, and the best as each of those knew it, since the run may have to go on from any of them."""
        steps = self.steps()
        kept = set(steps[-keep:])
        for step in steps[-keep:]:
            try:
                kept.add(self._manifest(step)["best_step"])
            except (OSError, ValueError, LookupError, TypeError):
                continue
        for step in set(steps) - kept:
            # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
            shutil.rmtree(self.path(step).rename(self.folder / ".partial"))


def _serialize(parts: Parts) -> Iterator[tuple[str, bytes]]:
    """Each file's name and content, one at a time, so that no more than one is in memory."""
    rest = dict(parts)
    for name in _WEIGHTS:
        if name in parts:
            yield f"{name}.safetensors", pack({k: v for k, v in parts[name].items() if isinstance(v, Tensor)})
            rest[name] = {key: value for key, value in parts[name].items() if not isinstance(value, Tensor)}
    tensors: dict[str, Tensor] = {}
    yield "state.json", json.dumps({name: state.encode(part, name, tensors) for name, part in rest.items()}).encode()
    yield "state.safetensors", pack(tensors)


def pack(tensors: dict[str, Tensor]) -> bytes:
    """safetensors takes dense tensors that share no memory, so tied weights are written once for each name."""
    seen, dense = set(), {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        dense[name] = tensor.clone() if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes else tensor
        seen.add(storage.data_ptr())
    return safetensors.torch.save(dense)


def _write(path: Path, content: bytes) -> int:
    path.write_bytes(content)
    disk.sync(path)
    return zlib.crc32(content)
