"""One trial: an ordinary run, in a process forked from one that has only ever imported."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trainer.config.files import map_text
from trainer.config.overrides import Override, escape
from trainer.config.saved import with_values
from trainer.config.settings import PATH_KEYS, Config, RunnerConfig
from trainer.engine.events import Observer, Overview
from trainer.engine.replica import mark_failed
from trainer.errors import Unwritable
from trainer.launch.fit import fit
from trainer.launch.subprocess import Child
from trainer.report.loggers import WithLoggers
from trainer.store.folder import RunFolder
from trainer.store.metrics_log import Row
from trainer.store.result import UNFINISHED, Result, finite_or_null
from trainer.sweep.plan import Plan
from trainer.sweep.slots import in_slot
from trainer.sweep.space import Setting
from trainer.sweep.study import Candidate


def trial_folder(sweep: Path, plan: Plan, candidate: Candidate, repeat: int) -> Path:
    return sweep / "trials" / f"{candidate.number * len(plan.repeats) + repeat:04d}"


class Trial(Observer):
    """The sweep's side of a running trial, to which its process reports."""

    def __init__(
        self,
        plan: Plan,
        sweep: Path,
        candidate: Candidate,
        repeat: int,
        slot: RunnerConfig,
        judge_pruning: Callable[["Trial", Row], bool],
    ) -> None:
        self.candidate, self.repeat, self.slot, self.judge_pruning = candidate, repeat, slot, judge_pruning
        self.setting = candidate.setting | plan.repeats[repeat]
        self.folder = trial_folder(sweep, plan, candidate, repeat)
        self.metric = plan.metric
        self.overview: Overview | None = None
        self.step = 0
        self.latest: float | None = None
        self.child = Child(f"Trial {self.folder.name}", partial(_train, plan, self.setting, self.folder, slot), self)

    def started(self, overview: Overview) -> None:
        self.overview, self.step = overview, overview.step

    def advanced(self, step: int, epoch: int, samples_per_second: float) -> None:
        self.step = step

    def should_prune(self, row: Row) -> bool:
        self.latest = row.get(self.metric)
        return self.judge_pruning(self, row)

    def outcome(self) -> dict[str, Any] | None:
        """What the study keeps of a trial that has ended; None for one that paused."""
        ended = self.child.outcome
        if isinstance(ended, Unwritable):  # no verdict on the setting, and the next trial would fare no better
            raise ended
        if isinstance(ended, Exception):
            if self.overview:
                mark_failed(self.folder, ended)
            return {"status": "failed", "metrics": {}, "error": str(ended)}
        if not isinstance(ended, Result) or ended.status == "paused":
            return None
        return {"status": ended.status, "metrics": finite_or_null(ended.metrics), "hardware": ended.hardware}


def _train(plan: Plan, setting: Setting, folder: Path, slot: RunnerConfig, observer: Observer) -> Result:
    if (earlier := Result.read(folder)).status not in UNFINISHED:
        return earlier  # the sweep was killed before it could note this
    with WithLoggers(observer) as logged:
        return fit(partial(_config, plan, setting, folder, slot), logged)


def _config(plan: Plan, setting: Setting, folder: Path, slot: RunnerConfig) -> Config:
    config = plan.trial_config(setting, folder)
    if (run := RunFolder(folder)).holds_run():
        config = _as_it_began(run, config)
    return replace(config, runner=in_slot(config.runner, slot), run=replace(config.run, dir=folder, resume=True))


def _as_it_began(run: RunFolder, planned: Config) -> Config:
    """The trial's own config, with this invocation's limits and the secrets that it could not store."""
    overrides = [Override(f"train.{name}", getattr(planned.train, name)) for name in ("stop_at", "time_limit")]
    for key, stored in run.saved_config(trusted=True).secrets.items():
        if stored.lack(key) and key in planned.secrets:
            overrides.append(Override(key, map_text(planned.secrets[key].value, escape)))
    saved = replace(run.saved_config(overrides, trusted=True), run=planned.run)
    # The data may have moved along with the sweep. Its content is checked.
    return with_values(saved, {f"data.{key}": getattr(planned.data, key) for key in PATH_KEYS.values()})
