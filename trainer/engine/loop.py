"""The training loop. Every replica runs it and takes the same turns; only the leader writes and reports."""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from trainer.data.source import Step
from trainer.engine.evaluate import evaluate
from trainer.engine.events import Observer
from trainer.engine.state import Session
from trainer.errors import Failed
from trainer.signals import StopRequest
from trainer.store.checkpoints import Checkpoints
from trainer.store.metrics_log import MetricsLog, Row
from trainer.store.result import Status

_SECONDS_BETWEEN_REPORTS = 0.2


class Loop:
    def __init__(self, session: Session, folder: Path, observer: Observer, stop: StopRequest, began: float) -> None:
        self.session, self.progress, self.config = session, session.progress, session.config
        self.group = session.assembly.runner.group
        self.checkpoints, self.log = Checkpoints(folder), MetricsLog(folder)
        self.observer, self.stop = observer, stop
        limit = self.config.train.time_limit
        self.deadline = math.inf if limit is None else began + limit
        self.saved_at = self.reported_at = self.clock = time.monotonic()
        self.unreported_samples = 0

    def run(self) -> Status:
        if status := self._end():
            return status
        self.session.stepper.train_mode()
        with closing(self._steps()) as steps:
            while not status:
                status = self._take(next(steps))
        return status

    def _take(self, step: Step) -> Status | None:
        """One step and whatever falls due after it. Returns why the run ends here, if it does."""
        session, progress, train = self.session, self.progress, self.config.train
        epoch = progress.epoch + 1
        rate = session.scheduler.before_step(progress.step, progress.epoch)
        totals = session.stepper(step, progress.step, self._wants_attention())
        progress.advance(step, totals.loss, totals.count)
        session.scheduler.after_step(step.last)
        if session.average:
            session.average.update(progress.step)
        self._report(step, epoch)

        evaluation_is_due = _due(progress.step, train.eval_every) if train.eval_every else step.last
        evaluates, status = evaluation_is_due or self._is_complete(), None
        if evaluates or _due(progress.step, train.log_every):
            status = self._log({"step": progress.step, "epoch": epoch, "lr": rate}, evaluates)
        status = self._end() or status or ("paused" if totals.attention and self._agrees_to_pause() else None)
        if status or evaluates or totals.attention or _due(progress.step, self.config.checkpoint.every_steps):
            self._save()
        return status

    def _steps(self) -> Generator[Step, None, None]:
        """The steps of one epoch after another, from where the run stands."""
        progress = self.progress
        while True:
            epoch = progress.epoch
            place = {"number": epoch, "position": progress.position, "cursor": progress.cursor}
            with closing(self.session.assembly.steps("train", training=True, **place)) as steps:
                for step in steps:
                    self._charge("data")
                    yield step
            if progress.epoch == epoch:
                raise Failed(f"data.train gave no more samples in epoch {epoch + 1}. Its __iter__ must start afresh.")

    def _log(self, row: Row, evaluates: bool) -> Status | None:
        session = self.session
        row["train/loss"] = self.progress.take_mean_loss()
        validates = evaluates and session.validates
        if validates:
            with self._timed("evaluate"), session.scored_weights():
                metrics = evaluate(session.assembly, "val", session.stepper.micro_batch_size)
            session.stepper.train_mode()
            # Taken from the leader, since machines that differ by a last bit must still take the same turns.
            metrics, monitor = self.group.broadcast(metrics), self.config.train.monitor
            improved = self.progress.judge(metrics, monitor, session.higher_is_better)
            session.scheduler.after_evaluation(metrics[monitor], improved)
            row |= metrics
        if self.group.is_leader:
            self.log.append(row)
        self.observer.logged(row)
        return "pruned" if validates and self.group.broadcast(self.observer.should_prune(row)) else None

    def _save(self) -> None:
        with self._timed("save"), self.group.sharing_errors():
            self.progress.read_losses()
            if self.group.is_leader:
                self.progress.log_length = self.log.sync()
                progress, keep = self.progress, self.config.checkpoint.keep
                self.checkpoints.save(progress.step, self.session.state(), progress.best_step, keep)
        self.saved_at = self.clock

    def _is_complete(self) -> bool:
        train = self.config.train
        return self.progress.step >= train.steps if train.steps else self.progress.epoch >= (train.epochs or 0)

    def _end(self) -> Status | None:
        train = self.config.train
        if self._is_complete():
            return "finished"
        if train.patience and self.progress.evaluations_since_best >= train.patience:
            return "stopped_early"
        return "paused" if train.stop_at is not None and self.progress.step >= train.stop_at else None

    def _wants_attention(self) -> bool:
        """Whether this replica's signals or clock call for a save. The answer travels with the gradients."""
        minutes = self.config.checkpoint.every_minutes
        return self._wants_to_pause() or bool(minutes and self.clock - self.saved_at >= 60 * minutes)

    def _wants_to_pause(self) -> bool:
        return bool(self.stop.signal) or self.clock >= self.deadline

    def _agrees_to_pause(self) -> bool:
        wishes, signals = zip(*self.group.all_gather_object((self._wants_to_pause(), self.stop.signal)), strict=True)
        self.stop.signal = next(filter(None, signals), None)
        return any(wishes)

    def _report(self, step: Step, epoch: int) -> None:
        self._charge("train")
        self.unreported_samples += step.size
        if (elapsed := self.clock - self.reported_at) >= _SECONDS_BETWEEN_REPORTS:
            self.observer.advanced(self.progress.step, epoch, self.unreported_samples / elapsed)
            self.reported_at, self.unreported_samples = self.clock, 0

    def _charge(self, activity: str) -> None:
        """Put the time since the last charge down to this activity."""
        now = time.monotonic()
        self.progress.time[activity] += now - self.clock
        self.clock = now

    @contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        self._charge("train")
        yield
        self._charge(activity)


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
