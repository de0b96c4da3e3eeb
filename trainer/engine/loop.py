"""The training loop. Every replica runs it and takes the same turns; only the leader writes and reports."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from trainer.data.source import Step
from trainer.engine.callbacks import Run
from trainer.engine.evaluate import Evaluator
from trainer.engine.events import Observer
from trainer.engine.loader import DROP_LAST_ADVICE
from trainer.engine.state import TrainState
from trainer.engine.step import Stepper
from trainer.errors import Failed
from trainer.optim.phases import Phase
from trainer.signals import StopNow, StopRequest
from trainer.store.checkpoints import Checkpoints
from trainer.store.metrics_log import MetricsLog, Row
from trainer.store.result import Status

_SECONDS_BETWEEN_REPORTS = 0.2


class Paused(Exception):
    """A signal came while there were batches left to evaluate, or broke a read that had hung."""


class Loop:
    def __init__(self, state: TrainState, folder: Path, observer: Observer, stop: StopRequest, began: float) -> None:
        self.state = state
        self.progress = state.progress
        self.callbacks = state.callbacks
        self.config = state.config.train
        self.group = state.runner.group
        self.observer = observer
        self.stop = stop
        self.checkpoints = Checkpoints(folder)
        self.log = MetricsLog(folder)
        self.stepper = Stepper(state, self._before_update if self.callbacks.before_update else None)
        self.run_view = Run(
            model=state.model,
            task=state.task,
            optimizer=state.phases[0].optimizer.members[0],
            dir=folder,
            is_leader=self.group.is_leader,
            _progress=self.progress,
            _means=state.means,
            _taken_names={"loss", "grad_norm", *state.dry_run.training_names},
        )
        self.deadline = math.inf if self.config.time_limit is None else began + self.config.time_limit
        self.saved_at = self.reported_at = self.clock = time.monotonic()
        self.saved_step = self.progress.step
        self.unreported_samples = 0

    def run(self) -> Status:
        """Train until the run ends or pauses, and return which."""
        self.state.modes.train()
        for phase in self.state.phases:
            phase.scheduler.show_base_rates()
        self._call(self.callbacks.on_start)
        self._charge("train")
        try:
            if self.progress.pending_row:  # the run was paused in this step's evaluation
                status = self._finish_step(self.progress.pending_row, evaluates=True)
            else:
                status = self._reason_to_end()
            with closing(self._steps()) as steps:
                while not status:
                    status = self._take_step(next(steps))
        except Paused:
            status = "paused"
            if self.progress.step > self.saved_step:
                self._save()
        self._call(self.callbacks.on_end)
        if self.callbacks.on_end and status != "paused":
            self._log_after_end()
        return status

    def evaluator(self) -> Evaluator:
        """One that raises `Paused` soon after a signal."""
        phases = [phase.name for phase in self.state.phases]
        return Evaluator(self.state.objective, self.state.loader, phases, self.stepper.micro_batch_size, self._watched)

    def _take_step(self, step: Step) -> Status | None:
        """One step and whatever falls due after it. Returns why the run ends here, if it does."""
        state, progress, config = self.state, self.progress, self.config
        number, epoch = progress.step + 1, progress.epoch + 1
        is_last = (number == config.steps) if config.steps else (step.last and epoch == config.epochs)
        evaluates = is_last or (_is_due(number, config.eval_every) if config.eval_every else step.last)
        logs = evaluates or _is_due(number, config.log_every)

        rates = [phase.scheduler.before_step(progress.step, progress.epoch) for phase in state.phases]
        try:
            save_requested = self.stepper(step, self._wants_to_save(), logs_norm=logs)
        except Exception as error:
            if step.last and state.loader.short_batch_size:
                error.add_note(f"This was an epoch's last batch, of {step.size} samples. {DROP_LAST_ADVICE}")
            raise
        progress.advance(step)
        for phase in state.phases:
            phase.scheduler.after_step(step.last)
        if state.average:
            state.average.update(number)
        self._call(self.callbacks.after_step)
        self._report(step, epoch)

        self._agree_on_callback_stop()
        evaluates = evaluates or progress.stop_requested
        row = {"step": number, "epoch": epoch, "lr": rates[0]} if logs or evaluates else None
        return self._finish_step(row, evaluates, save_requested)

    def _finish_step(self, row: Row | None, evaluates: bool, save_requested: bool = False) -> Status | None:
        """Log the row, if there is one, and save if that is due."""
        is_pruned = self._log(row, evaluates) if row else False
        status = self._reason_to_end()
        if not status and is_pruned:
            status = "pruned"
        if not status and save_requested and self._agrees_to_pause():
            status = "paused"
        every_steps = self.state.config.checkpoint.every_steps
        if status or evaluates or save_requested or _is_due(self.progress.step, every_steps):
            self._save()
        return status

    def _steps(self) -> Generator[Step, None, None]:
        """The steps of one epoch after another, from where the run stands."""
        progress = self.progress
        while True:
            epoch = progress.epoch
            with closing(self.state.loader.training_steps(epoch, progress.position, cursor=progress.cursor)) as steps:
                while step := self._read(steps):
                    self._charge("data")
                    yield step
            if progress.epoch == epoch:
                raise Failed(f"data.train gave no more samples in epoch {epoch + 1}. Its __iter__ must start afresh.")

    def _read(self, steps: Iterator[Step]) -> Step | None:
        """The next step. A signal breaks a read that hangs."""
        try:
            with self.stop.interruptible():
                return next(steps, None)
        except StopNow:
            if self.group.size > 1:  # the others are waiting for this step, and cannot join in a save
                raise
            raise Paused from None

    def _watched(self, steps: Iterator[Step]) -> Iterator[Step]:
        """An evaluation's steps, until a signal has waited a second for it to end."""
        signalled_at = math.inf
        while step := self._read(steps):
            if self.stop.signal:
                signalled_at = min(signalled_at, time.monotonic())
            if self.group.any(time.monotonic() - signalled_at > 1) and self._agrees_to_pause():
                raise Paused
            yield step

    def _log(self, row: Row, evaluates: bool) -> bool:
        """Evaluate if that is due, and write the step's row. Returns whether a sweep prunes the run for it."""
        state = self.state
        self._read_means()
        metrics = {}
        if evaluates and state.loader.validation_splits:
            self.progress.pending_row = row
            metrics = self._validate()
            self.progress.pending_row = None
            self._read_means()
        means = state.means.take(if_uncounted=0.0)
        if state.phases[0].name:
            means = {"loss": sum(means[f"{phase.name}/loss"] for phase in state.phases)} | means
        row = row | {f"train/{name}": mean for name, mean in means.items()} | metrics
        if self.group.is_leader:
            self.log.append(row)
        self.observer.logged(row)
        return bool(metrics) and self.group.broadcast(self.observer.should_prune(row))

    def _log_after_end(self) -> None:
        """A row for what callbacks logged at the end, which no step follows."""
        self._read_means()
        if (means := self.state.means.take(if_uncounted=0.0)) and self.group.is_leader:
            row = {"step": self.progress.step} | {f"train/{name}": mean for name, mean in means.items()}
            self.log.append(row)

    def _validate(self) -> dict[str, float]:
        state, monitor = self.state, self.config.monitor
        state.objective.context.step = self.progress.step
        try:
            with self._timed("evaluate"), state.scored_weights():
                metrics = self.evaluator().validate()
        finally:
            state.modes.train()
        # Taken from the leader, since machines that differ by a last bit must still take the same turns.
        metrics = self.group.broadcast(metrics)
        improved = self.progress.note_evaluation(metrics, monitor, state.higher_is_better)
        for phase in state.phases:
            phase.scheduler.after_evaluation(metrics.get(monitor, math.nan), improved)
        self._call(self.callbacks.after_evaluation, dict(metrics))
        self._agree_on_callback_stop()
        return metrics

    def _read_means(self) -> None:
        """This is where the host waits for the device, and so where a loss that is not finite shows."""
        if not_finite := self.state.means.read():
            step, loss = not_finite
            raise Failed(f"The loss became {loss} at step {step}. Try a lower optim.lr, or train.clip_norm=1.")

    def _save(self) -> None:
        progress = self.progress
        with self._timed("save"):
            self._read_means()
            with self.group.sharing_errors():
                if self.group.is_leader:
                    progress.log_length = self.log.sync()
            parts = self.state.state_dict()
            with self.group.sharing_errors(), self.state.strategy.gathering(parts) as whole:
                if self.group.is_leader:
                    self.checkpoints.save(progress.step, whole, progress.best_step, self.state.config.checkpoint.keep)
        self.saved_at, self.saved_step = self.clock, progress.step

    def _call(self, methods: list[Callable[..., None]], *arguments: Any) -> None:
        """Call callbacks, which may well switch the model to eval mode and back, or forget to."""
        if not methods:
            return
        with self.state.strategy.inference(calls_model=False):
            for method in methods:
                method(self.run_view, *arguments)
        self.state.modes.follow_callbacks()

    def _before_update(self, phase: Phase) -> None:
        first = self.run_view.optimizer
        self.run_view.optimizer = phase.optimizer.members[0]
        self._call(self.callbacks.before_update)
        self.run_view.optimizer = first

    def _agree_on_callback_stop(self) -> None:
        """A callback that has asked to stop on one replica stops all."""
        if self.state.config.callbacks:
            self.progress.stop_requested = self.group.any(self.progress.stop_requested)

    def _reason_to_end(self) -> Status | None:
        config, progress = self.config, self.progress
        is_finished = (progress.step >= config.steps) if config.steps else (progress.epoch >= (config.epochs or 0))
        if is_finished:
            return "finished"
        if progress.stop_requested or (config.patience and progress.evaluations_since_best >= config.patience):
            return "stopped_early"
        return "paused" if config.stop_at is not None and progress.step >= config.stop_at else None

    def _wants_to_save(self) -> bool:
        """Whether this replica's signals or clock call for a checkpoint. The answer travels with the gradients."""
        minutes = self.state.config.checkpoint.every_minutes
        return self._wants_to_pause() or bool(minutes and self.clock - self.saved_at >= 60 * minutes)

    def _wants_to_pause(self) -> bool:
        return bool(self.stop.signal) or self.clock >= self.deadline

    def _agrees_to_pause(self) -> bool:
        """Whether any replica wants to. A signal that came to one is passed on to all."""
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


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
