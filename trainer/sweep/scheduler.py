"""Keep every slot busy with a trial until none is left, time is up, or a signal asks for a pause."""

import math
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from trainer.config.settings import RunnerConfig
from trainer.signals import StopRequest
from trainer.store.folder import InUse
from trainer.store.metrics_log import Row
from trainer.sweep.display import Display
from trainer.sweep.identity import Identity
from trainer.sweep.plan import Plan
from trainer.sweep.study import Candidate, Study
from trainer.sweep.trial import Trial

# A job scheduler signals processes one by one, so a trial may die a moment before the sweep is stopped or killed too.
_SECONDS_BEFORE_A_VERDICT = 0.25


class Scheduler:
    def __init__(
        self, plan: Plan, folder: Path, study: Study, identity: Identity, slots: list[RunnerConfig], display: Display
    ) -> None:
        self.plan = plan
        self.folder = folder
        self.study = study
        self.identity = identity
        self.display = display
        self.free = deque(slots)
        self.waiting: deque[tuple[Candidate, int]] = deque()
        self.running: list[Trial] = []
        self.pruned: set[int] = set()
        self.found_in_use: set[Path] = set()

    def run(self, stop: StopRequest) -> None:
        limit = self.plan.options.time_limit
        deadline = math.inf if limit is None else time.monotonic() + limit
        try:
            while True:
                pausing = bool(stop.signal) or time.monotonic() >= deadline
                if not pausing:
                    self._fill_slots()
                if not self.running and (pausing or not self.study.should_stand_by()):
                    return
                wait([trial.child.connection for trial in self.running], timeout=0.25)
                for trial in list(self.running):
                    trial.child.receive()
                    if trial.child.done:
                        self._finish(trial, stop)
                    elif pausing:
                        trial.child.process.terminate()
                if self.study.heartbeat():
                    self._drop_what_others_took()
                self.display.refresh(self.running, self.study.candidates)
        finally:
            for trial in self.running:
                trial.child.close()
            with suppress(Exception):  # the database may be the very cause
                self.study.leave()

    def _fill_slots(self) -> None:
        while self.free:
            if not self.waiting:
                if (candidate := self.study.claim()) is None:
                    return
                repeats = [repeat for repeat in range(len(self.plan.repeats)) if str(repeat) not in candidate.outcomes]
                self.waiting.extend((candidate, repeat) for repeat in repeats)
                if not repeats:  # its worker died just before closing it
                    self.study.record(candidate)
                continue
            candidate, repeat = self.waiting.popleft()
            if any(outcome["status"] == "pruned" for outcome in candidate.outcomes.values()):
                candidate.outcomes[str(repeat)] = {"status": "pruned", "metrics": {}}
                self.study.record(candidate)
            else:
                self.identity.stop_if_inputs_changed()
                self.running.append(
                    Trial(self.plan, self.folder, candidate, repeat, self.free.popleft(), self._should_prune)
                )

    def _should_prune(self, trial: Trial, row: Row) -> bool:
        """A setting is judged by its first repeat, so that like is compared with like."""
        if self.plan.prunes and trial.repeat == 0 and trial.overview and self.study.owns(trial.candidate.number):
            # Epochs compare between batch sizes, where steps do not.
            when = row["step" if trial.overview.config.train.eval_every else "epoch"]
            is_last = row["step"] == trial.overview.steps
            if self.study.should_prune(trial.candidate, int(when), row[self.plan.metric]) and not is_last:
                self.pruned.add(trial.candidate.number)
        return trial.candidate.number in self.pruned

    def _finish(self, trial: Trial, stop: StopRequest) -> None:
        """Record how a trial ended, unless that says nothing about its setting."""
        self._release(trial)
        if isinstance(trial.child.outcome, InUse):  # such as by a worker that was taken for dead, and is only slow
            self._try_again_later(trial)
            return
        if isinstance(trial.child.outcome, Exception):
            time.sleep(_SECONDS_BEFORE_A_VERDICT)
            if stop.signal:  # which may be the cause, so a resumed sweep gives it another chance
                return
        if outcome := trial.outcome():
            trial.candidate.outcomes[str(trial.repeat)] = outcome
            self.study.record(trial.candidate)
            self.display.trial_ended(trial, outcome)

    def _try_again_later(self, trial: Trial) -> None:
        if trial.folder not in self.found_in_use:
            self.found_in_use.add(trial.folder)
            self.display.notice(f"Trial {trial.folder.name} waits for another job to let go of its folder.")
        self.waiting.append((trial.candidate, trial.repeat))

    def _drop_what_others_took(self) -> None:
        self.waiting = deque(
            (candidate, repeat) for candidate, repeat in self.waiting if self.study.owns(candidate.number)
        )
        for trial in list(self.running):
            if not self.study.owns(trial.candidate.number):
                self._release(trial)

    def _release(self, trial: Trial) -> None:
        trial.child.close()
        self.running.remove(trial)
        self.free.append(trial.slot)
