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

_MISSED_HEARTBEATS = 4


@dataclass
class Candidate:
    """A setting, with the outcome of each of its repeats (seeds and folds) that has ended."""

    number: int
    setting: Setting
    outcomes: dict[str, dict[str, Any]] = field(default_factory=dict)  # by repeat: status, metrics, error, hardware

    def status(self, repeats: int) -> str:
        statuses = {outcome["status"] for outcome in self.outcomes.values()}
        if len(self.outcomes) < repeats:
            return "paused"
        return next((status for status in ("failed", "pruned") if status in statuses), "finished")

    def score(self, metric: str) -> tuple[float, float | None]:
        """The mean over the repeats, and their standard deviation if there are several."""
        values = [outcome["metrics"][metric] for outcome in self.outcomes.values() if metric in outcome["metrics"]]
        if not values or None in values:
            return math.nan, None
        return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


class Study:
    """The settings of one sweep in Optuna's storage, as one worker (a `trainer sweep` process) sees them."""

    def __init__(self, plan: Plan, storage: optuna.storages.BaseStorage, name: str, higher_is_better: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", module="optuna")
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        self.plan = plan
        self.is_shared = plan.is_shared
        self.storage = storage
        self.optuna = optuna.create_study(
            storage=self.storage,
            study_name=name,
            direction="maximize" if higher_is_better else "minimize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=4) if plan.prunes else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )
        self.worker = uuid.uuid4().hex[:12]
        self.held: dict[int, optuna.Trial] = {}  # the settings that this worker has taken, by number
        self.last_heartbeat = -math.inf
        # Each worker's last heartbeat, and when this machine first saw it.
        self.heartbeats_seen: dict[str | None, tuple[Any, float]] = {}
        self.seen_alive: set[str | None] = set()
        self.heartbeat()

    def claim(self) -> Candidate | None:
        """A setting that a dead worker left or, failing that, a new one."""
        for frozen in self._unfinished_elsewhere():
            is_abandoned = self._is_dead(frozen.user_attrs.get("worker"))
            if is_abandoned and (candidate := self._take(frozen.number, contested=True)):
                return candidate
        if len(self.optuna.get_trials(deepcopy=False)) >= self.plan.settings:
            return None
        number = self.optuna.ask().number
        # Two machines may ask for the last one at once. The spare waits, unowned, for sweep.trials to be raised.
        return self._take(number, contested=False) if number < self.plan.settings else None

    def should_stand_by(self) -> bool:
        """Whether an idle worker waits for the others, in case one dies.

        A Slurm job gives up its node once it has seen them alive, since Slurm restarts those that are cut off.
        """
        workers = {frozen.user_attrs.get("worker") for frozen in self._unfinished_elsewhere()}
        return bool(workers - self.seen_alive if self.plan.is_array_job else workers)

    def others_are_working(self) -> bool:
        workers = {frozen.user_attrs.get("worker") for frozen in self._unfinished_elsewhere()}
        return any(self.optuna.user_attrs.get(f"worker {worker}") != "left" for worker in workers)

    def should_prune(self, candidate: Candidate, step: int, value: float) -> bool:
        trial = self.held[candidate.number]
        trial.report(value, step)
        return trial.should_prune()

    def record(self, candidate: Candidate) -> None:
        if not self.owns(candidate.number):
            return
        trial, status = self.held[candidate.number], candidate.status(len(self.plan.repeats))
        trial.set_user_attr("outcomes", dict(candidate.outcomes))
        mean, _ = candidate.score(self.plan.metric)
        if status == "finished" and math.isfinite(mean):
            self.optuna.tell(trial, mean)
        elif status != "paused":
            self.optuna.tell(trial, state=TrialState.PRUNED if status == "pruned" else TrialState.FAIL)

    def owns(self, number: int) -> bool:
        """False once another worker has taken this one for dead."""
        return not self.is_shared or self.storage.get_trial(self._id(number)).user_attrs.get("worker") == self.worker

    def heartbeat(self) -> bool:
        """Tell the other machines that this one is alive, if it is time to. Returns whether it was."""
        if not self.is_shared or time.monotonic() - self.last_heartbeat < self.plan.options.heartbeat:
            return False
        self.last_heartbeat = time.monotonic()
        self.optuna.set_user_attr(f"worker {self.worker}", [time.time(), self.plan.options.heartbeat])
        return True

    def leave(self) -> None:
        """Let the others take up this worker's unfinished settings at once."""
        if self.is_shared:
            self.optuna.set_user_attr(f"worker {self.worker}", "left")

    def candidates(self) -> list[Candidate]:
        return [
            _candidate(frozen) for frozen in self.optuna.get_trials(deepcopy=False) if "setting" in frozen.user_attrs
        ]

    def _unfinished_elsewhere(self) -> list[FrozenTrial]:
        running = self.optuna.get_trials(deepcopy=False, states=[TrialState.RUNNING])
        wanted = [trial for trial in running if trial.number < self.plan.settings]
        return [trial for trial in wanted if trial.user_attrs.get("worker") != self.worker]

    def _is_dead(self, worker: str | None) -> bool:
        """Judged by this machine's own clock, from how long the worker's beat has stood still."""
        beat = self.optuna.user_attrs.get(f"worker {worker}")
        if not self.is_shared or beat == "left":
            return True
        if worker not in self.heartbeats_seen or self.heartbeats_seen[worker][0] != beat:
            if worker in self.heartbeats_seen:
                self.seen_alive.add(worker)
            self.heartbeats_seen[worker] = beat, time.monotonic()
        interval = beat[1] if beat else self.plan.options.heartbeat
        return time.monotonic() - self.heartbeats_seen[worker][1] > _MISSED_HEARTBEATS * interval

    def _take(self, number: int, contested: bool) -> Candidate | None:
        self.optuna.sampler = self._sampler(number)
        trial = self.held[number] = optuna.Trial(self.optuna, self._id(number))
        trial.set_user_attr("worker", self.worker)
        if contested and self.is_shared:
            time.sleep(0.5)  # of two that step in at once, the one who wrote last goes on
            if not self.owns(number):
                return None
        if "setting" not in trial.user_attrs:
            if self.plan.sampler == "grid":
                setting = grid_point(self.plan.space, number)
            else:
                setting = {dimension.key: _suggest(trial, dimension) for dimension in self.plan.space}
            trial.set_user_attr("setting", list(setting.items()))
        return _candidate(self.storage.get_trial(self._id(number)))

    def _sampler(self, number: int) -> optuna.samplers.BaseSampler:
        """Seeded by the trial's number, so that neither a resumed sweep nor a second machine repeats a draw."""
        seed = derive(self.plan.first.seed, "sweep", number) % 2**32
        if self.plan.sampler == "tpe":
            return optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        return optuna.samplers.RandomSampler(seed)

    def _id(self, number: int) -> int:
        study_id = self.storage.get_study_id_from_name(self.optuna.study_name)
        return self.storage.get_trial_id_from_study_id_trial_number(study_id, number)


def _candidate(frozen: FrozenTrial) -> Candidate:
    return Candidate(frozen.number, dict(frozen.user_attrs["setting"]), dict(frozen.user_attrs.get("outcomes", {})))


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
