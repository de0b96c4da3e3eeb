"""What a sweep is: a config to start from, the keys that it varies, and its own settings. Saved as `sweep.json`."""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from trainer import disk
from trainer.config.compose import compose
from trainer.config.draft import Draft, flatten
from trainer.config.overrides import Override, Swept, escape
from trainer.config.project import Project
from trainer.config.saved import to_values
from trainer.config.settings import MAX_TRIALS, TRANSIENT_KEYS, Config, SweepConfig
from trainer.config.validate import validate
from trainer.errors import Refused
from trainer.store import migrate, trust
from trainer.store.folder import FORMAT, SWEEP_FILE, check_format
from trainer.sweep.space import Dimension, Setting, dimensions, grid_size
from trainer.sweep.storage import without_password

_SEARCH_TRIALS = 20
_CHANGEABLE = "sweep.trials sweep.time_limit sweep.parallel sweep.per_gpu sweep.storage sweep.heartbeat".split()
_CHANGEABLE += ["run.code", "trust"]


@dataclass
class Plan:
    project: Project
    fixed: list[Override]
    space: list[Dimension]  # without the seeds, which repeat a setting and do not make a new one
    seeds: list[int]
    start: Draft | None = None  # stands for the config file, where only what that composed to was stored
    config_format: int = FORMAT  # of the release that began the sweep, whose behaviour later trials keep

    def __post_init__(self) -> None:
        self.first, self.notices = self._composed({each.key: each.at(0) for each in self.space})
        self.options = self.first.sweep
        folds = [{"data.fold": [fold + 1, self.options.folds]} for fold in range(self.options.folds or 0)]
        seeds = [{"seed": seed} for seed in self.seeds]
        self.repeats: list[Setting] = [seed | fold for seed in seeds or [{}] for fold in folds or [{}]]
        size = grid_size(self.space)
        self.sampler = self.options.sampler if self.options.sampler != "auto" else "tpe" if size is None else "grid"
        self.prunes = self.sampler != "grid" if self.options.prune == "auto" else self.options.prune
        metric = self.options.metric or self.first.train.monitor
        self.metric = metric if "/" in metric else f"val/{metric}"
        if self.sampler == "grid" and size is None:
            raise Refused("sweep.sampler=grid cannot cover an interval. List the values, or use tpe or random.")
        self.is_open_ended = self.sampler != "grid" and not self.options.trials and self.options.time_limit is not None
        if self.sampler == "grid" and size:
            self.settings = min(size, self.options.trials or size)
        else:
            usual = MAX_TRIALS // len(self.repeats) if self.is_open_ended else _SEARCH_TRIALS
            self.settings = self.options.trials or usual
        if self.settings * len(self.repeats) > MAX_TRIALS:
            raise Refused(f"This sweep has {self.settings * len(self.repeats):,} trials; the limit is {MAX_TRIALS:,}.")

    @classmethod
    def of(cls, overrides: Sequence[Override]) -> "Plan":
        single = [override for override in overrides if not isinstance(override.value, Swept)]
        project = replace(Project.of(single), is_sweep=True)
        fixed = [override for override in single if override.key != "config"]
        space = dimensions(overrides, project)
        seeds = next((each for each in space if each.key == "seed"), None)
        if seeds and seeds.choices is None:
            raise Refused("seed takes a list, such as 0,1,2, over which each setting is repeated.")
        swept = {each.key for each in space}
        fixed = [each for each in fixed if each.key not in swept]
        varied = [each for each in space if each is not seeds]
        plan = cls(project, fixed, varied, (seeds and seeds.choices) or [])
        if not space and not plan.options.folds:
            raise Refused("There is nothing to sweep. Give a key several values, as in optim.lr=1e-3,1e-2.")
        for each in space:
            plan.check_values(each)
        return plan

    def config(self, setting: Setting, folder: Path | None = None) -> Config:
        """The config of a trial. Its `folder` is what `${hydra:runtime.output_dir}` stands for."""
        return self._composed(setting | ({"run.dir": escape(str(folder))} if folder else {}))[0]

    def _composed(self, setting: Setting) -> tuple[Config, list[str]]:
        added = {dimension.key for dimension in self.space if dimension.add}
        swept = [Override(key, value, origin="swept", add=key in added) for key, value in setting.items()]
        with contextlib.chdir(self.project.cwd if self.project.cwd.is_dir() else "."):
            draft = compose([*self.fixed, *swept], self.start, self.project)
            stored = migrate.config(draft.resolved(), self.config_format)
            origins = draft.origins | dict.fromkeys(stored.changed, "as when the sweep began")
            return validate(stored.values, origins), draft.notices + stored.notices

    def check_values(self, dimension: Dimension) -> None:
        first = {each.key: each.at(0) for each in self.space}
        count = len(dimension.choices) if dimension.choices else 3
        if not self.project.search.options(dimension.key.partition("@")[0]):  # each option's file is to be stored
            count = min(count, 50)
        # Off the round shares, so that an interval of floats does not pass for whole numbers by chance.
        for share in ((index + 0.382) / count for index in range(count)):
            try:
                self.config(first | {dimension.key: dimension.at(share)})
            except Refused as refusal:
                whole = dimension.interval and "whole number" in str(refusal)
                raise Refused(f"{refusal}{' Write int(interval(low,high)).' if whole else ''}") from None

    def identity(self, fingerprints: dict[str, dict[str, str]]) -> str:
        """The same on every machine that runs this sweep on this data, wherever its files lie."""
        values = {
            k: v
            for k, v in flatten(to_values(self.first))
            if not k.startswith(("run", "loggers")) and not str(v).lstrip("['").startswith(os.sep)
        }
        digests = [each["digest"] for each in fingerprints.values()]
        defining = [values, [asdict(each) for each in self.space], self.repeats, self.metric, self.sampler, digests]
        return hashlib.sha256(json.dumps(defining, sort_keys=True).encode()).hexdigest()[:10]

    def save(self, folder: Path, identity: str, study: str) -> None:
        """Without the storage's password, or the keys that hold for one invocation."""
        left_out, storage = (*TRANSIENT_KEYS, "sweep.storage"), self.options.storage
        own = [Override(f"sweep.{name}", value) for name, value in _saved_options(self.options).items()]
        fixed = [each for each in self.fixed if each.key not in left_out and not each.key.startswith("sweep")]
        saved = {
            "format": FORMAT,
            "config_format": self.config_format,
            "identity": identity,
            "study": study,
            "metric": self.metric,
            "keys": [each.key for each in self.space],
            "start": self.start and {"values": self.start.values, "origins": self.start.origins},
            "project": self.project.to_json(lambda text: without_password(text) if text == storage else text),
            "fixed": [asdict(each) for each in [*fixed, *own]],
            "space": [asdict(each) for each in self.space],
            "seeds": self.seeds,
        }
        disk.write_json(folder / SWEEP_FILE, saved | {"signature": trust.sign(json.dumps(saved))})

    @classmethod
    def load(cls, folder: Path, overrides: Sequence[Override]) -> "Plan":
        saved, signed = read_sweep(folder), disk.read_json(folder / SWEEP_FILE)
        signature = signed.pop("signature", None)
        consents = any(each.key == "trust" and each.value is True for each in overrides)
        if not consents and (signature is None or signature != trust.sign(json.dumps(signed))):
            raise Refused(f"{folder} was not made by this user on this machine. If you trust its code, add trust=true.")
        if refused := [each for each in overrides if each.key not in _CHANGEABLE]:
            raise Refused(f"{refused[0].key} cannot change when a sweep resumes. These can: {', '.join(_CHANGEABLE)}.")
        here = [Override("run.dir", escape(str(folder.absolute()))), Override("run.resume", True)]
        here += [Override("train.stop_at", None), Override("train.time_limit", None)]  # a config file may set them
        fixed = [*(Override(**each) for each in saved["fixed"]), *map(_from_here, overrides), *here]
        space = [Dimension(**each) for each in saved["space"]]
        project, start = Project.from_json(saved["project"]), saved["start"] and Draft(**saved["start"])
        return cls(project, fixed, space, saved["seeds"], start, saved["config_format"])


def read_sweep(folder: Path) -> dict[str, Any]:
    saved: dict[str, Any] = disk.read_json(folder / SWEEP_FILE)
    try:
        check_format(saved["format"], folder)
        return migrate.sweep(saved, saved["format"])
    except (LookupError, TypeError):
        raise Refused(f"{folder / SWEEP_FILE} is damaged.") from None


def _from_here(override: Override) -> Override:
    """A path given on resume starts at this working directory, and not at the one where the sweep began."""
    is_path = override.key == "run.code" and isinstance(override.value, str)
    return replace(override, value=os.path.abspath(override.value)) if is_path else override


def _saved_options(options: SweepConfig) -> dict[str, Any]:
    values = asdict(options) | {"storage": options.storage and without_password(options.storage)}
    del values["space"]
    return values
