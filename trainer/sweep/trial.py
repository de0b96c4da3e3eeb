"""One trial: an ordinary run, in a process forked from one that has only ever imported."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trainer.config.overrides import Override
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
from trainer.sweep.slots import seated
from trainer.sweep.study import Entry


def trial_folder(sweep: Path, plan: Plan, entry: Entry, repeat: int) -> Path:
    return sweep / "trials" / f"{entry.number * len(plan.repeats) + repeat:04d}"


class Trial(Observer):
    def __init__(
        self,
        plan: Plan,
        sweep: Path,
        entry: Entry,
        repeat: int,
        seat: RunnerConfig,
        judge: Callable[["Trial", Row], bool],
    ) -> None:
        self.entry, self.repeat, self.seat, self.judge = entry, repeat, seat, judge
        self.setting = entry.setting | plan.repeats[repeat]
        self.folder = trial_folder(sweep, plan, entry, repeat)
        self.metric = plan.metric
        self.overview: Overview | None = None
        self.step = 0
        self.latest: float | None = None
        self.child = Child(f"Trial {self.folder.name}", partial(self._run, plan), self)

    def started(self, overview: Overview) -> None:
        self.overview, self.step = overview, overview.step

    def advanced(self, step: int, epoch: int, samples_per_second: float) -> None:
        self.step = step

    def should_prune(self, row: Row) -> bool:
        self.latest = row.get(self.metric)
        return self.judge(self, row)

    def outcome(self) -> dict[str, Any] | None:
        """What the ledger keeps of a trial that has ended; None for one that paused."""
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

    def _run(self, plan: Plan, observer: Observer) -> Result:
        if (earlier := Result.read(self.folder)).status not in UNFINISHED:
            return earlier  # the sweep was killed before it could note this
        with WithLoggers(observer) as logged:
            return fit(partial(self._config, plan), logged)

    def _config(self, plan: Plan) -> Config:
        config, folder = plan.config(self.setting, self.folder), RunFolder(self.folder)
        if folder.holds_run():  # its own config, whatever has become of the files that it was composed from
            limits = [Override(f"train.{name}", getattr(config.train, name)) for name in ("stop_at", "time_limit")]
            saved = replace(folder.saved_config(limits), run=config.run)
            # The data may have moved along with the sweep. Its content is checked.
            config = with_values(saved, {f"data.{key}": getattr(config.data, key) for key in PATH_KEYS.values()})
        run = replace(config.run, dir=self.folder, resume=True)
        return replace(config, runner=seated(config.runner, self.seat), run=run)
