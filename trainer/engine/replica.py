"""One replica's part in a run, from opening the folder to the final test."""

import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path

from trainer.config.imports import user_module_digests
from trainer.config.settings import Config
from trainer.engine import overview, resume
from trainer.engine.build import assemble, with_every_default
from trainer.engine.evaluate import Scores, evaluate_baseline, evaluate_beside_baseline
from trainer.engine.events import Observer
from trainer.engine.loop import Loop
from trainer.engine.range_test import settle_rate
from trainer.engine.shortcuts.frozen_features import use_frozen_features
from trainer.engine.state import Session
from trainer.errors import TrainerError, explain
from trainer.inference.predictor import load_scored_weights
from trainer.runner.choices import Choices
from trainer.runner.group import Group
from trainer.runner.runner import Runner
from trainer.signals import stop_requests
from trainer.store.checkpoints import Checkpoints
from trainer.store.folder import Record, RunFolder, locked, new_folder, refuse_if_taken
from trainer.store.metrics_log import MetricsLog
from trainer.store.result import Result


def train(config: Config, choices: Choices, group: Group, observer: Observer) -> Result:
    began = time.monotonic()
    runner = Runner(choices, group)
    observer = observer if group.is_leader else Observer()
    with runner.tuned(), ExitStack() as held:
        earlier = None
        with group.sharing_errors():
            config = with_every_default(config)
            if group.is_leader:
                earlier = resume.open_earlier(config, held, observer.notice)
        earlier = group.broadcast(earlier)
        with group.sharing_errors():
            config, encoder, parts = (
                (earlier.config, earlier.encoder, earlier.parts) if earlier else (config, None, None)
            )
            assembly = assemble(config, runner, observer, encoder, has_weights=bool(parts))
            config = settle_rate(assembly, observer.notice) if group.is_leader else config
        assembly.config = group.broadcast(config)
        with group.sharing_errors():
            session = Session(assembly, is_new=not earlier)
            record = _describe(session)
            if earlier:
                resume.go_on(session, record, earlier, observer.notice)
            use_frozen_features(assembly, observer)
            folder = _claim_folder(session, record, held, is_new=not earlier) if group.is_leader else None
        del earlier, parts
        session.stepper.replica = runner.replicate(assembly.called or assembly.model)
        return _run(session, group.broadcast(folder), observer, began)


def mark_failed(folder: Path, error: BaseException) -> None:
    with suppress(TrainerError):  # the disk may be the very cause
        replace(Result.read(folder), status="failed", error=explain(error)).write()


def _describe(session: Session) -> Record:
    data, choices = session.assembly.data, asdict(session.assembly.runner.choices)
    modules = user_module_digests(session.config.run.code)
    return Record(data.schema.to_json(), data.fingerprints, modules, choices, session.assembly.derived)


def _claim_folder(session: Session, record: Record, held: ExitStack, is_new: bool) -> Path:
    """Only now, when nothing is left to refuse, is anything written."""
    path = session.config.run.dir or new_folder(session.config.run.name)
    if is_new:
        held.enter_context(locked(path))
        refuse_if_taken(path)
    if seen := session.assembly.data.seen:
        seen.save(path)
    RunFolder(path).write(session.config, record, session.assembly.data.encoder)
    MetricsLog(path).rewind(session.progress.log_length)
    return path


def _run(session: Session, folder: Path, observer: Observer, began: float) -> Result:
    progress, runner = session.progress, session.assembly.runner
    result = Result(folder, versions=overview.versions(), hardware=overview.hardware(runner))
    earlier_seconds = sum(progress.time.values())

    def write() -> None:
        result.steps, result.best_step, result.time = progress.step, progress.best_step, dict(progress.time)
        result.seconds = earlier_seconds + time.monotonic() - began
        result.metrics = progress.best_metrics | result.metrics if result.status != "running" else {}
        if runner.group.is_leader:
            result.write()

    with stop_requests() as stop:
        try:
            write()
            observer.started(overview.of(session, folder))
            result.status = Loop(session, folder, observer, stop, began).run()
            if result.status in ("finished", "stopped_early"):
                result.baseline, result.metrics = _test_best(session, folder)
                result.baseline_name = session.assembly.task.trivial_name if result.baseline else ""
        except Exception as error:
            result.status, result.error = "failed", explain(error)
            with suppress(TrainerError):
                write()
            observer.ended(result)
            raise
        result.signal = stop.signal if result.status == "paused" else None
        write()
        observer.ended(result)
    return result


def _test_best(session: Session, folder: Path) -> list[Scores]:
    """The baseline's scores, and the best checkpoint's on the test split."""
    assembly, group, progress = session.assembly, session.assembly.runner.group, session.progress
    if "test" not in assembly.data.splits:
        return [evaluate_baseline(assembly, "val") if session.validates else {}, {}]
    best = progress.best_step or progress.step
    if best != progress.step or session.average:
        with group.sharing_errors():
            if group.is_leader:
                load_scored_weights(assembly.model, Checkpoints(folder), best)
        assembly.runner.replicate(assembly.model)
    return evaluate_beside_baseline(assembly, "test", session.stepper.micro_batch_size)
