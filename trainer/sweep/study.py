"""Which settings have been tried, by whom, and how they fared. One Optuna trial stands for each setting.

Optuna numbers its trials atomically, so that number picks the grid point and the trials' folders on every machine.
"""

import math
import statistics
import time
import uuid
import warnings
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from trainer.seeding import derive
from trainer.sweep.plan import Plan
from trainer.sweep.space import Dimension, Setting, grid_point

_MISSED_BEATS = 4


@dataclass
class Entry:
    """A setting, with the outcome of each of its repeats (seeds and folds) that has ended."""

    number: int
    setting: Setting
    outcomes: dict[str, dict[str, Any]] = field(default_factory=dict)  # by repeat: status, metrics, error, hardware

    def status(self, repeats: int) -> str:
        statuses = {outcome["status"] for outcome in self.outcomes.values()}
        if len(self.outcomes) < repeats:
            return "paused"
        return next((each for each in ("failed", "pruned") if each in statuses), "finished")

    def score(self, metric: str) -> tuple[float, float | None]:
        """The mean over the repeats, and their standard deviation if there are several."""
        values = [outcome["metrics"][metric] for outcome in self.outcomes.values() if metric in outcome["metrics"]]
        if not values or None in values:
            return math.nan, None
        return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


class Ledger:
    def __init__(self, plan: Plan, storage: optuna.storages.BaseStorage, name: str, higher_is_better: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", module="optuna")
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        self.plan = plan
        self.is_shared = plan.options.storage is not None
        self.storage = storage
        self.study = optuna.create_study(
            storage=self.storage,
            study_name=name,
            direction="maximize" if higher_is_better else "minimize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=4) if plan.prunes else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        self.worker = uuid.uuid4().hex[:12]
        self.held: dict[int, optuna.Trial] = {}
        self.beat_at = -math.inf
        self.heard: dict[str | None, tuple[Any, float]] = {}  # each worker's last beat, and when that was first seen
        self.beat()

    def claim(self) -> Entry | None:
        """A setting that a dead worker left or, failing that, a new one."""
        for frozen in self._unfinished_elsewhere():
            if self._is_dead(frozen.user_attrs.get("worker")) and (entry := self._take(frozen.number, contested=True)):
                return entry
        if len(self.study.get_trials(deepcopy=False)) >= self.plan.settings:
            return None
        number = self.study.ask().number
        # Two machines may ask for the last one at once. The spare waits, unowned, for sweep.trials to be raised.
        return self._take(number, contested=False) if number < self.plan.settings else None

    def others_are_working(self) -> bool:
        return bool(self._unfinished_elsewhere())

    def should_prune(self, entry: Entry, step: int, value: float) -> bool:
        trial = self.held[entry.number]
        trial.report(value, step)
        return trial.should_prune()

    def record(self, entry: Entry) -> None:
        if not self.owns(entry.number):
            return
        trial, status = self.held[entry.number], entry.status(len(self.plan.repeats))
        trial.set_user_attr("outcomes", dict(entry.outcomes))
        mean, _ = entry.score(self.plan.metric)
        if status == "finished" and math.isfinite(mean):
            self.study.tell(trial, mean)
        elif status != "paused":
            self.study.tell(trial, state=TrialState.PRUNED if status == "pruned" else TrialState.FAIL)

    def owns(self, number: int) -> bool:
        """False once another worker has taken this one for dead."""
        return not self.is_shared or self.storage.get_trial(self._id(number)).user_attrs.get("worker") == self.worker

    def beat(self) -> bool:
        """Tell the other machines that this one is alive, if it is time to. Returns whether it was."""
        if not self.is_shared or time.monotonic() - self.beat_at < self.plan.options.heartbeat:
            return False
        self.beat_at = time.monotonic()
        self.study.set_user_attr(f"worker {self.worker}", [time.time(), self.plan.options.heartbeat])
        return True

    def leave(self) -> None:
        """Let the others take up this worker's unfinished settings at once."""
        if self.is_shared:
            self.study.set_user_attr(f"worker {self.worker}", "left")

    def entries(self) -> list[Entry]:
        return [_entry(frozen) for frozen in self.study.get_trials(deepcopy=False) if "setting" in frozen.user_attrs]

    def _unfinished_elsewhere(self) -> list[FrozenTrial]:
        running = self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
        wanted = [each for each in running if each.number < self.plan.settings]
        return [each for each in wanted if each.user_attrs.get("worker") != self.worker]

    def _is_dead(self, worker: str | None) -> bool:
        """Judged by this machine's own clock, from how long the worker's beat has stood still."""
        beat = self.study.user_attrs.get(f"worker {worker}")
        if not self.is_shared or beat == "left":
            return True
        if worker not in self.heard or self.heard[worker][0] != beat:
            self.heard[worker] = beat, time.monotonic()
        interval = beat[1] if beat else self.plan.options.heartbeat
        return time.monotonic() - self.heard[worker][1] > _MISSED_BEATS * interval

    def _take(self, number: int, contested: bool) -> Entry | None:
        self.study.sampler = self._sampler(number)
        trial = self.held[number] = optuna.Trial(self.study, self._id(number))
        trial.set_user_attr("worker", self.worker)
        if contested and self.is_shared:
            time.sleep(0.5)  # of two that step in at once, the one who wrote last goes on
            if not self.owns(number):
                return None
        if "setting" not in trial.user_attrs:
            is_grid, space = self.plan.sampler == "grid", self.plan.space
            setting = grid_point(space, number) if is_grid else {each.key: _suggest(trial, each) for each in space}
            trial.set_user_attr("setting", list(setting.items()))
        return _entry(self.storage.get_trial(self._id(number)))

    def _sampler(self, number: int) -> optuna.samplers.BaseSampler:
        """Seeded by the trial's number, so that neither a resumed sweep nor a second machine repeats a draw."""
        seed = derive(self.plan.first.seed, "sweep", number) % 2**32
        if self.plan.sampler == "tpe":
            return optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        return optuna.samplers.RandomSampler(seed)

    def _id(self, number: int) -> int:
        study_id = self.storage.get_study_id_from_name(self.study.study_name)
        return self.storage.get_trial_id_from_study_id_trial_number(study_id, number)


def _entry(frozen: FrozenTrial) -> Entry:
    return Entry(frozen.number, dict(frozen.user_attrs["setting"]), dict(frozen.user_attrs.get("outcomes", {})))


def _suggest(trial: optuna.Trial, dimension: Dimension) -> Any:
    key, choices = dimension.key, dimension.choices
    if choices is not None and dimension.ordered:
        return choices[trial.suggest_int(key, 0, len(choices) - 1)]
    if choices is not None:
        labels = list(map(repr, choices))
        return choices[labels.index(trial.suggest_categorical(key, labels))]
    assert dimension.interval
    low, high = dimension.interval
    if isinstance(low, int):
        return trial.suggest_int(key, low, int(high), log=dimension.log)
    return trial.suggest_float(key, low, high, log=dimension.log)
