"""Keep every seat busy with a trial until none is left, time is up, or a signal asks for a pause."""

import math
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from trainer.config.settings import RunnerConfig
from trainer.signals import StopRequest
from trainer.store.metrics_log import Row
from trainer.sweep.display import Display
from trainer.sweep.plan import Plan
from trainer.sweep.study import Entry, Ledger
from trainer.sweep.trial import Trial


class Scheduler:
    def __init__(self, plan: Plan, folder: Path, ledger: Ledger, seats: list[RunnerConfig], display: Display) -> None:
        self.plan, self.folder, self.ledger, self.display = plan, folder, ledger, display
        self.free = deque(seats)
        self.waiting: deque[tuple[Entry, int]] = deque()
        self.running: list[Trial] = []
        self.hopeless: set[int] = set()

    def run(self, stop: StopRequest) -> None:
        limit = self.plan.options.time_limit
        deadline = math.inf if limit is None else time.monotonic() + limit
        try:
            while True:
                pausing = bool(stop.signal) or time.monotonic() >= deadline
                if not pausing:
                    self._fill_seats()
                if not self.running and (pausing or not self.ledger.others_are_working()):
                    return
                wait([trial.child.connection for trial in self.running], timeout=0.25)
                for trial in list(self.running):
                    trial.child.receive()
                    if trial.child.done:
                        self._finish(trial)
                    elif pausing:
                        trial.child.process.terminate()
                if self.ledger.beat():
                    self._drop_what_others_took()
                self.display.refresh(self.running, self.ledger.entries)
        finally:
            for trial in self.running:
                trial.child.close()
            with suppress(Exception):  # the database may be the very cause
                self.ledger.leave()

    def _fill_seats(self) -> None:
        while self.free:
            if not self.waiting:
                if (entry := self.ledger.claim()) is None:
                    return
                repeats = [repeat for repeat in range(len(self.plan.repeats)) if str(repeat) not in entry.outcomes]
                self.waiting.extend((entry, repeat) for repeat in repeats)
                if not repeats:  # its worker died just before closing it
                    self.ledger.record(entry)
                continue
            entry, repeat = self.waiting.popleft()
            if any(outcome["status"] == "pruned" for outcome in entry.outcomes.values()):
                entry.outcomes[str(repeat)] = {"status": "pruned", "metrics": {}}
                self.ledger.record(entry)
            else:
                self.running.append(Trial(self.plan, self.folder, entry, repeat, self.free.popleft(), self._judge))

    def _judge(self, trial: Trial, row: Row) -> bool:
        """A setting is judged by its first repeat, so that like is compared with like."""
        if self.plan.prunes and trial.repeat == 0 and trial.overview and self.ledger.owns(trial.entry.number):
            # Epochs compare between batch sizes, where steps do not.
            when = row["step" if trial.overview.config.train.eval_every else "epoch"]
            is_last = row["step"] == trial.overview.steps
            if self.ledger.should_prune(trial.entry, int(when), row[self.plan.metric]) and not is_last:
                self.hopeless.add(trial.entry.number)
        return trial.entry.number in self.hopeless

    def _finish(self, trial: Trial) -> None:
        self._vacate(trial)
        if outcome := trial.outcome():
            trial.entry.outcomes[str(trial.repeat)] = outcome
            self.ledger.record(trial.entry)
            self.display.trial_ended(trial, outcome)

    def _drop_what_others_took(self) -> None:
        self.waiting = deque(each for each in self.waiting if self.ledger.owns(each[0].number))
        for trial in [each for each in self.running if not self.ledger.owns(each.entry.number)]:
            self._vacate(trial)

    def _vacate(self, trial: Trial) -> None:
        trial.child.close()
        self.running.remove(trial)
        self.free.append(trial.seat)
