"""Run a job in a child process, with its reports carried to an observer in the parent."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from trainer.engine.events import Observer, Overview
from trainer.errors import Failed, portable
from trainer.output import survive_closed_output
from trainer.processes import START_METHOD, describe_exit, die_with_parent, exit_now, start_child
from trainer.shutdown import clean_up, forget_parent
from trainer.signals import (
    STOP_SIGNALS,
    Interrupted,
    ignore_signals,
    interrupt,
    interrupt_on_signals,
    interrupted_by,
)

_ABORT_SIGNAL = signal.SIGUSR2  # unlike a stop signal, it asks for no save
_SECONDS_TO_ABORT = 2


class Child:
    """`outcome` is what the job returned, or the error that ended it, once `done`."""

    def __init__(
        self, name: str, job: Callable[[Observer], Any], observer: Observer, start_method: str = START_METHOD
    ) -> None:
        self.name, self.observer = name, observer
        self.done = False
        self.outcome: Any = None
        self.overview: Overview | None = None
        self._kill_at: float | None = None
        context: Any = multiprocessing.get_context(start_method)
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, theirs, start_method == "fork"), name=name)
        start_child(self.process)
        theirs.close()

    def receive(self) -> None:
        """Pass on the reports that have arrived, and see whether the child has ended."""
        alive = self.process.is_alive()  # asked first, so that its last words are read before it is given up
        try:
            while not self.done and self.connection.poll():
                self._handle(*self.connection.recv())
        except (EOFError, OSError):
            alive = False
        if not alive and not self.done:
            self.process.join()
            self.done, status = True, self.process.exitcode
            if status - 128 in STOP_SIGNALS:  # it gave up on a blocked read
                self.outcome = Interrupted(status - 128)
            else:
                self.outcome = Failed(f"{self.name} {describe_exit(status)}.")

    def abort(self) -> float:
        """Have a child that is still at work drop it and run its exit handlers. Returns by when it must be gone."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + _SECONDS_TO_ABORT
            if not self.done and self.process.is_alive():
                os.kill(self.process.pid, _ABORT_SIGNAL)
        return self._kill_at

    def close(self) -> None:
        self.process.join(max(0, self.abort() - time.monotonic()))
        self.process.kill()
        self.process.join()
        self.process.close()
        self.connection.close()

    def _handle(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "outcome":
            self.done, self.outcome = True, arguments[0]
            return
        if event == "started":
            self.overview = arguments[0]
        answer = getattr(self.observer, event)(*arguments)
        if event == "should_prune":
            self.connection.send(answer)


class _ParentObserver(Observer):
    """In the child, stands in for the observer in the parent."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def pass_on(self, event: str, *arguments: Any) -> Any:
        self.connection.send((event, arguments))
        return self.connection.recv() if event == "should_prune" else None


def _serve(job: Callable[[Observer], Any], connection: Connection, is_forked: bool) -> None:
    die_with_parent()
    if is_forked:
        forget_parent()
    survive_closed_output()
    parent = _ParentObserver(connection)
    try:
        try:
            interrupt_on_signals()
            signal.signal(_ABORT_SIGNAL, interrupt)
            outcome = job(parent)
        finally:
            ignore_signals()  # the parent repeats its signal until it hears the outcome
            signal.signal(_ABORT_SIGNAL, signal.SIG_IGN)
    except Interrupted as interruption:
        ignore_signals()  # a repeated signal may have cut the first attempt short
        outcome = interruption
    except (Exception, SystemExit) as error:
        number = interrupted_by()
        outcome = Interrupted(number) if number else portable(error)
    try:
        # Before the outcome is sent, after which the parent waits no longer.
        clean_up(hurried=isinstance(outcome, BaseException) or bool(getattr(outcome, "signal", None)))
        parent.pass_on("outcome", outcome)
    finally:
        exit_now(0)
