"""What makes a sweep the same sweep: everything that can change its results, wherever its files lie."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.data.readers import files
from trainer.errors import Failed, Refused
from trainer.store import trust
from trainer.store.checkpoints import Checkpoints
from trainer.store.folder import RunFolder, check_same_data, find_runs

Fingerprints = dict[str, dict[str, str]]


@dataclass
class Identity:
    """A key that holds for one swept variant carries its number, as in `data.path [2]`."""

    settings: dict[str, Any] = field(default_factory=dict)  # every value that is not a path
    inputs: Fingerprints = field(default_factory=dict)  # data, starting weights and teachers, which must not change
    own_files: dict[str, str] = field(default_factory=dict)  # the user's modules, and files that their classes name
    secrets: dict[str, str] = field(default_factory=dict)  # the values themselves, never to be stored
    watched: dict[Path, str] = field(default_factory=dict)  # the inputs that are cheap to check again

    def digest(self) -> str:
        """The same on every machine. Secrets go through a slow hash, since machines share no key."""
        inputs = {key: fingerprint["digest"] for key, fingerprint in self.inputs.items()}
        digest = hashlib.sha256(json.dumps([self.settings, inputs, self.own_files], sort_keys=True).encode()).digest()
        if self.secrets:
            digest = hashlib.scrypt(json.dumps(self.secrets, sort_keys=True).encode(), salt=digest, n=2**14, r=8, p=1)
        return digest.hex()[:10]

    def to_json(self) -> dict[str, Any]:
        secrets = trust.secret_digests(self.secrets)
        return {"settings": self.settings, "inputs": self.inputs, "own_files": self.own_files, "secrets": secrets}

    def check_against(self, began: dict[str, Any] | None, folder: Path, is_stored_plan: bool) -> list[str]:
        """Refuse to go on with a sweep that began otherwise. Returns notices of the changes that a run allows too."""
        if began is None:
            self._check_against_first_trial(folder)
            return []
        before, now = began["settings"], json.loads(json.dumps(self.settings))
        # A stored plan gains or loses keys only through a later release, which keeps its behaviour.
        keys = [key for key in before if key in now] if is_stored_plan else list(before | now)
        for key in keys:
            if before.get(key) != now.get(key):
                change = f"{key} was {json.dumps(before.get(key))}, and is {json.dumps(now.get(key))}"
                raise Refused(f"The sweep in {folder} began with another config: {change}.")
        try:
            check_same_data(began["inputs"], self.inputs)
        except Refused as refusal:
            raise Refused(f"The sweep in {folder} began with other data, so it cannot go on. {refusal}") from None
        changed = [name for name, digest in began["own_files"].items() if self.own_files.get(name, digest) != digest]
        changed += trust.changed_secrets(began["secrets"], self.secrets)
        return [f"{name} has changed since this sweep last ran." for name in changed]

    def stop_if_inputs_changed(self) -> None:
        """Trials on different data cannot be ranked together."""
        for path, digest in self.watched.items():
            if not path.exists() or content_digest(path) != digest:
                raise Failed(f"{path} changed while the sweep ran. Put it back and resume, or start another sweep.")

    def _check_against_first_trial(self, folder: Path) -> None:
        """All that can be checked for a sweep that stored no identity."""
        digests = {fingerprint["digest"] for fingerprint in self.inputs.values()}
        for trial in find_runs(folder / "trials")[:1]:
            for key, fingerprint in RunFolder(trial).record().fingerprints.items():
                if fingerprint["digest"] not in digests:
                    raise Refused(f"The sweep in {folder} began with other data under {key}: {fingerprint['name']}.")


def content_digest(path: Path, recursive: bool = True) -> str:
    """Of a file, of the files in a folder or, for a run, of what a model that starts or learns from it reads."""
    if not path.is_dir():
        return files.digest([path])
    if (run := RunFolder(path)).holds_run():
        checkpoints = Checkpoints(path)
        found = [*checkpoints.path(checkpoints.best_step()).rglob("*.safetensors"), run.preprocessing_file]
    else:
        found = list(path.rglob("*") if recursive else path.iterdir())
    visible = [file for file in found if all(map(files.is_visible, file.relative_to(path).parts))]
    return files.digest(sorted(filter(os.path.isfile, visible)))
