"""One replica's part in a run, from opening the folder to the final test."""

import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path

from trainer.config.imports import user_module_digests
from trainer.config.settings import Config
from trainer.engine import overview
from trainer.engine.events import Observer
from trainer.engine.final_test import say_if_beaten, score_best
from trainer.engine.loop import Loop, Paused
from trainer.engine.recipes.rules import Values, apply_recipe
from trainer.engine.refit import refit
from trainer.engine.setup import resume
from trainer.engine.setup.build import build
from trainer.engine.setup.prepare import load_data, with_every_default
from trainer.engine.setup.range_test import settle_rate
from trainer.engine.shortcuts.cpu_kernels import LEAST_PRODUCTS, fast_cpu_kernels
from trainer.engine.state import TrainState
from trainer.errors import TrainerError, explain
from trainer.runner.choices import Choices
from trainer.runner.group import Group
from trainer.runner.runner import Runner
from trainer.signals import stop_requests
from trainer.store.checkpoints import Checkpoints
from trainer.store.folder import Record, RunFolder, locked, new_folder, refuse_if_taken
from trainer.store.metrics_log import MetricsLog
from trainer.store.result import Result


def train(config: Config, choices: Choices, group: Group, observer: Observer) -> Result:
    """Start or resume the run, and return when it ends or pauses. Every replica calls this."""
    began = time.monotonic()
    runner = Runner(choices, group)
    observer = observer if group.is_leader else Observer()
    with runner.tuned(), ExitStack() as held:
        state, folder = _start(config, runner, observer, held)
        if _has_large_products(state):  # the kernels would only add their checks to a small model's steps
            held.enter_context(fast_cpu_kernels(runner, state.model))
        return _run(state, folder, observer, began)


def mark_failed(folder: Path, error: BaseException) -> None:
    with suppress(TrainerError):  # the disk may be the very cause
        replace(Result.read(folder), status="failed", error=explain(error)).write()


def _start(config: Config, runner: Runner, observer: Observer, held: ExitStack) -> tuple[TrainState, Path]:
    """Build the run, anew or from its newest checkpoint. Its folder is locked for as long as `held` is."""
    group = runner.group
    with group.sharing_errors():
        config = with_every_default(config)
        earlier = resume.open_earlier(config, held, observer.notice) if group.is_leader else None
    earlier = group.broadcast(earlier)

    with group.sharing_errors():
        if earlier:
            config = earlier.config
            data = load_data(config, observer, earlier.encoder)
            data = resume.same_data(earlier.record, data, config, observer.notice)
        else:
            data = load_data(config, observer)
        config, derived = apply_recipe(config, data)
        if group.is_leader:
            config = settle_rate(config, data, runner.choices, observer.notice)
    state = build(group.broadcast(config), data, runner, observer, earlier.checkpoint if earlier else None)

    with group.sharing_errors():
        record = _describe(state, derived)
        if earlier:
            resume.go_on(state, record, earlier, observer.notice)
        folder = _claim_folder(state, record, held, is_new=not earlier) if group.is_leader else None
    return state, group.broadcast(folder)


def _has_large_products(state: TrainState) -> bool:
    scale = state.config.data.batch_size / state.dry_run.batch.size
    return any(scale * layer.products >= LEAST_PRODUCTS for layer in state.dry_run.layers)


def _describe(state: TrainState, derived: Values) -> Record:
    data, modules = state.loader.data, user_module_digests(state.config.run.code)
    return Record(data.schema.to_json(), data.fingerprints, modules, asdict(state.runner.choices), derived)


def _claim_folder(state: TrainState, record: Record, held: ExitStack, is_new: bool) -> Path:
    """Only now, when nothing is left to refuse, is anything written."""
    path = state.config.run.dir or new_folder(state.config.run.name)
    if is_new:
        held.enter_context(locked(path))
        refuse_if_taken(path)
    if seen := state.loader.data.seen:
        seen.save(path)
    RunFolder(path).write(state.config, record, state.loader.data.encoder)
    if state.unsaved_base:
        Checkpoints(path).save_base(state.unsaved_base)
        state.unsaved_base = {}
    MetricsLog(path).rewind(state.progress.log_length)
    return path


def _run(state: TrainState, folder: Path, observer: Observer, began: float) -> Result:
    """Train and test, and keep `result.json` true however that ends."""
    progress, group = state.progress, state.runner.group
    result = Result(folder, versions=overview.versions(), hardware=overview.hardware(state.runner))
    earlier_seconds = sum(progress.time.values())

    def write() -> None:
        result.steps, result.best_step, result.time = progress.step, progress.best_step, dict(progress.time)
        result.seconds = earlier_seconds + time.monotonic() - began
        if result.status != "running":
            result.metrics = progress.best_metrics | result.metrics
        if group.is_leader:
            result.write()

    # A replica that leaves a blocked read cannot save, so it gives the read longer.
    with stop_requests(patience=2 if group.size == 1 else 10) as stop:
        try:
            write()
            observer.started(overview.of(state, folder))
            loop = Loop(state, folder, observer, stop, began)
            result.status = loop.run()
            if result.status in ("finished", "stopped_early"):
                _test_and_refit(loop, result, began)
        except Paused:  # in the final test, which a resumed run takes again
            result.status = "paused"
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


def _test_and_refit(loop: Loop, result: Result, began: float) -> None:
    """Add to the result what follows training."""
    state, observer = loop.state, loop.observer
    result.baseline, result.metrics = score_best(state, loop.evaluator(), result.dir)
    result.baseline_name = state.task.trivial_name if result.baseline else ""
    say_if_beaten(state.progress.best_metrics | result.metrics, result, observer.notice)
    if state.loader.data.refit_splits:
        result.refitted = refit(state, result.dir, observer, loop.stop, began)
        if not result.refitted:
            result.status = "paused"
