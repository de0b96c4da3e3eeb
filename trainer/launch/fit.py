"""Start a run: in this process, in one new process for each replica, or as one rank under torchrun."""

import functools
import multiprocessing
import signal
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

from trainer import urls
from trainer.config.settings import Config
from trainer.engine.events import Observer
from trainer.engine.replica import mark_failed, train
from trainer.errors import Refused, TrainerError
from trainer.launch.subprocess import Child
from trainer.processes import START_METHOD
from trainer.runner.choices import Choices, choose
from trainer.runner.distributed import Distributed, Local, LostContact, under_torchrun
from trainer.runner.group import Group
from trainer.signals import Interrupted, stop_requests
from trainer.store.checkpoints import Checkpoints
from trainer.store.folder import RunFolder
from trainer.store.result import Result


def fit(read_config: Callable[[], Config], observer: Observer, start_method: str = START_METHOD) -> Result:
    """Forking is safe only from a process that has computed nothing with torch; any other must pass "spawn"."""
    if under_torchrun():
        return _join_torchrun(read_config, observer)
    config = read_config()
    choices = choose(config.runner, _earlier_choices(config))
    if choices.replicas == 1:
        return train(config, choices, Group(), observer)
    return _launch(config, choices, observer, start_method)


def _earlier_choices(config: Config) -> Choices | None:
    folder = RunFolder(config.run.dir) if config.run.resume and config.run.dir else None
    return Choices(**folder.record().choices) if folder and folder.holds_run() else None


def _join_torchrun(read_config: Callable[[], Config], observer: Observer) -> Result:
    """The rank that can see the newest checkpoint leads, so machines need not share a disk, nor keep their ranks."""
    with closing(Distributed.from_torchrun()) as group:
        config: Config | Refused
        try:
            config = read_config()
            newest = max(Checkpoints(config.run.dir).steps(), default=0) if config.run.dir else 0
            if config.run.dir and urls.copy_of(config.run.dir) and group.rank > 0:
                newest = -1  # rank 0 holds the URL, and a copy on another machine is an old one
        except Refused as refusal:
            config, newest = refusal, -1
        standings = group.all_gather_object(newest)
        group.leader = standings.index(max(standings))
        config, earlier = group.broadcast(config), None
        with group.sharing_errors():
            if isinstance(config, Refused):
                raise config
            earlier = _earlier_choices(config) if group.is_leader else None
        earlier = group.broadcast(earlier)
        with group.sharing_errors():
            choices = choose(config.runner, earlier, launched=(group.size, group.local_size))
        return train(config, choices, group, observer)


def _launch(config: Config, choices: Choices, observer: Observer, start_method: str) -> Result:
    with tempfile.TemporaryDirectory(prefix="trainer-") as scratch, ExitStack() as stack:
        barrier = multiprocessing.get_context(start_method).Barrier(choices.replicas)
        children = []
        for rank in range(choices.replicas):
            join = functools.partial(Local, Path(scratch), barrier, rank, choices.replicas)
            job = functools.partial(_replica, config, choices, join)
            children.append(stack.enter_context(closing(Child(f"Replica {rank}", job, observer, start_method))))
        stop_signal = _supervise(children)
    return _conclude(children, stop_signal, observer)


def _supervise(children: list[Child]) -> int | None:
    """Wait until all replicas have ended or one has failed. Returns the stop signal that came here, if any."""
    with stop_requests(patience=None) as stop:
        while not all(child.done for child in children) and not _cause_of_failure(children):
            running = [child for child in children if not child.done]
            wait([child.connection for child in running], timeout=0.1)
            for child in running:
                child.receive()
                if stop.signal and not child.done:
                    child.process.terminate()  # not SIGINT: from a terminal, each has had one already
        for child in children:
            child.abort()
    return stop.signal


def _conclude(children: list[Child], stop_signal: int | None, observer: Observer) -> Result:
    """The leader's result, or else the one error that explains why there is none."""
    leader = children[0]
    lost = (child.outcome for child in children if isinstance(child.outcome, LostContact))
    failure = _cause_of_failure(children) or next(lost, None)
    if failure is None:
        result: Result = leader.outcome
        result.signal = result.signal and signal.Signals(stop_signal or result.signal)
        return result
    if isinstance(failure, Interrupted):
        number = stop_signal or failure.number  # a replica may know only of the SIGTERM that was passed on
        if leader.overview:
            return _pause_at_last_checkpoint(leader.overview.dir, number, observer)
        raise Interrupted(number)
    if isinstance(failure, TrainerError):
        failure.told_elsewhere = False
        if leader.overview:
            mark_failed(leader.overview.dir, failure)
    raise failure


def _pause_at_last_checkpoint(folder: Path, signal_number: int, observer: Observer) -> Result:
    """One replica was starting, or its read hung, when the others had begun a step. That leaves no state to save."""
    step = max(Checkpoints(folder).steps(), default=0)
    result = replace(Result.read(folder), status="paused", steps=step, signal=signal.Signals(signal_number))
    result.write()
    observer.notice("A replica was not ready to save, so the steps since the last checkpoint will be taken again.")
    observer.ended(result)
    return result


def _cause_of_failure(children: list[Child]) -> BaseException | None:
    """The first error that does not merely follow from another replica's end."""
    errors = (child.outcome for child in children if isinstance(child.outcome, BaseException))
    return next((error for error in errors if not isinstance(error, LostContact)), None)


def _replica(config: Config, choices: Choices, join: Callable[[], Group], observer: Observer) -> Result:
    return train(config, choices, join(), observer)
