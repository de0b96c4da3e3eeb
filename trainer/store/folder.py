"""A run's folder: who may write it, and the config and record that define the run."""

import hashlib
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from trainer import __version__, disk
from trainer.config import files
from trainer.config.imports import own_targets
from trainer.config.overrides import Override
from trainer.config.saved import from_saved, to_yaml
from trainer.config.secret import named_values
from trainer.config.settings import Config
from trainer.errors import Refused, Unwritable, abridge, is_full_disk
from trainer.store import migrate, trust

if TYPE_CHECKING:
    from trainer.data.encoders.encoder import Encoder

FORMAT = 3
RUNS = Path("runs")
SWEEP_FILE = "sweep.json"
ENSEMBLE_FILE = "ensemble.json"
_CONTENTS = ("config.yaml", "metrics.jsonl", "result.json", "checkpoints", "base.safetensors", "trials", SWEEP_FILE)
OWN_FILES = (
    *_CONTENTS,
    ENSEMBLE_FILE,
    "members",
    "run.json",
    "preprocessing.json",
    "rows.safetensors",
    "earlier_rows.safetensors",
)


class InUse(Refused):
    """Another job holds the folder."""


@dataclass
class Record:
    """`run.json`: what the run began with, besides its config."""

    schema: dict[str, Any]
    fingerprints: dict[str, dict[str, str]]
    modules: dict[str, str]  # a digest of each of the user's modules
    choices: dict[str, Any]
    derived: dict[str, Any] = field(default_factory=dict)  # the keys that the recipe set
    overrides: list[dict[str, Any]] = field(default_factory=list)  # made on resume: step, key, from, to
    signatures: list[str] = field(default_factory=list)
    secrets: dict[str, str] = field(default_factory=dict)  # a keyed digest of each, to name one that changes
    migrated: dict[str, Any] = field(default_factory=dict)  # the keys that keep an earlier release's behaviour
    older_files: dict[str, int] = field(default_factory=dict)  # by digest, the format of files that were to be replaced
    format: int = FORMAT


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self.record_file = path / "run.json"
        self.preprocessing_file = path / "preprocessing.json"

    def holds_run(self) -> bool:
        return self.config_file.is_file() and self.record_file.is_file()

    def record(self) -> Record:
        saved = disk.read_json(self.record_file)
        try:
            check_format(saved["format"], self.path)
            return Record(**saved)
        except (LookupError, TypeError):
            raise Refused(f"{self.record_file} is damaged.") from None

    def encoder(self) -> "Encoder | None":
        """What `preprocessing.json` holds, or None if the run fitted nothing."""
        from trainer.data.encoders.encoder import restore  # it imports torch, which listing runs must not wait for

        file, record = self.preprocessing_file, self.record()
        if not file.exists():
            return None
        saved, version = disk.read_json(file), _format_of(file, record)
        try:
            if version < FORMAT:
                saved = migrate.preprocessing(saved, version, self.stored_config(), asdict(record))
            return restore(saved)
        except (ValueError, LookupError, TypeError) as error:
            raise Refused(f"Cannot read {file}: {error}.") from None

    def stored_config(self) -> migrate.StoredConfig:
        """The plain values of `config.yaml` in today's format, with what the migration set and must announce."""
        record = self.record()
        stored = migrate.config(files.read(self.config_file).values, _format_of(self.config_file, record))
        return replace(stored, changed=record.migrated | stored.changed)

    def saved_config(self, overrides: Sequence[Override] = (), trusted: bool = False) -> Config:
        """The run's config, whoever made it. Build only what `open_config` returns, unless the run is `trusted`."""
        file = files.read(self.config_file)
        values = migrate.config(file.values, _format_of(self.config_file, self.record())).values
        return from_saved(replace(file, values=values), overrides, trusted or self._is_trusted(overrides))

    def open_config(self, overrides: Sequence[Override] = ()) -> Config:
        """The run's config, if it is safe to build: made by this user, free of foreign code, or expressly trusted."""
        if not self.holds_run():
            lacking = "run.json" if self.config_file.exists() else "config.yaml"
            raise Refused(f"{self.path} holds no run: it has no {lacking}.")
        config = self.saved_config(overrides)
        config = replace(config, run=replace(config.run, dir=self.path.absolute(), resume=True))
        return config if self._is_trusted(overrides) else _without_foreign_code(config, self.path)

    def write(self, config: Config, record: Record, encoder: "Encoder | None") -> None:
        text = to_yaml(config)
        # The record goes first and keeps the earlier signatures, so a kill between the two files loses nothing.
        if (signature := trust.sign(text)) and signature not in record.signatures:
            record.signatures = [*record.signatures, signature]
        record.secrets = trust.secret_digests(named_values(config.secrets))
        if self.holds_run():
            earlier = self.record()
            formats = {_digest(file): _format_of(file, earlier) for file in (self.config_file, self.preprocessing_file)}
            record.older_files = {digest: version for digest, version in formats.items() if version < FORMAT}
            record.migrated = self.stored_config().changed
        disk.write_json(self.record_file, asdict(record) | {"format": FORMAT})
        if encoder is not None:
            disk.write_json(self.preprocessing_file, encoder.to_json())
        disk.write_text(self.config_file, text)

    def _is_trusted(self, overrides: Sequence[Override]) -> bool:
        """Whether this user made the run, or says to trust it."""
        signature = trust.sign(self.config_file.read_text(encoding="utf-8"))
        return trust.is_granted(overrides) or (signature is not None and signature in self.record().signatures)


def _format_of(file: Path, record: Record) -> int:
    """That of the record, unless the file was left behind by a kill while an old run was being rewritten."""
    return record.older_files.get(_digest(file), record.format) if record.older_files else record.format


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else f"no {file.name}"


def _without_foreign_code(config: Config, folder: Path) -> Config:
    """A stranger's config, if building it runs none of their code."""
    if targets := own_targets(config):
        raise Refused(
            f"{folder} was not made by this user on this machine, or its config was edited, and opening it would "
            f"run {abridge(targets)}. If you trust it, add trust=true, and run.code=FOLDER if its modules have moved."
        )
    return replace(config, run=replace(config.run, code=(Path.cwd(),)), loggers=())


def check_same_data(old: dict[str, dict[str, str]], new: dict[str, dict[str, str]]) -> None:
    for key in old | new:
        before, now = old.get(key), new.get(key)
        if not (before and now) and "optional" in (before or now or {}):
            continue
        if not (before and now and before["digest"] == now["digest"]):
            was, is_now = (fingerprint["name"] if fingerprint else "not set" for fingerprint in (before, now))
            detail = was if was == is_now else f"it was {was}, and is {is_now}"
            raise Refused(f"The data under {key} has changed since the run began: {detail}.")


def check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise Refused(f"{path} has format {version}, and trainer {__version__} reads up to {FORMAT}. Upgrade trainer.")


def refuse_if_taken(path: Path) -> None:
    if taken := [name for name in _CONTENTS if os.path.lexists(path / name)]:
        advice = f"Continue it with `trainer resume {path}`, or choose" if len(taken) > 1 else "Choose"
        raise Refused(f"run.dir: {path} already holds {abridge(taken)}. {advice} another folder.")


def new_folder(name: str) -> Path:
    """`runs/NAME/TIMESTAMP`, with a number added if another job took that second."""
    stem = RUNS.absolute() / name / time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        path = stem if number == 1 else stem.with_name(f"{stem.name}-{number}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(path):
                path.mkdir()
                break
        except OSError as error:
            if not os.path.lexists(path):
                raise Refused(f"Cannot create {path}: {error.strerror}. Set run.dir.") from None
    return path


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the folder against other jobs. The system lets go when the process ends, however it ends."""
    if is_ensemble(path):
        raise Refused(f"{path} holds an ensemble, which cannot be trained. Train its runs, and combine them again.")
    lock = FileLock(path / ".lock")
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=2)  # time for the workers of a job that was just killed to follow it
    except Timeout:
        raise InUse(f"{path} is in use by another job.") from None
    except OSError as error:
        kind = Unwritable if is_full_disk(error) else Refused
        raise kind(f"run.dir: cannot write to {path}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def is_ensemble(path: Path) -> bool:
    return (path / ENSEMBLE_FILE).is_file()


def is_sweep(path: Path) -> bool:
    return (path / SWEEP_FILE).is_file()


def find_runs(root: Path, into_sweeps: bool = False) -> list[Path]:
    """The runs and sweeps at or below a folder, in order of name; or, `into_sweeps`, each sweep's trials."""
    found = []
    for folder, children, names in os.walk(root):
        if ("run.json" in names and "config.yaml" in names) or (SWEEP_FILE in names and not into_sweeps):
            found.append(Path(folder))
            children.clear()
    return sorted(found)
