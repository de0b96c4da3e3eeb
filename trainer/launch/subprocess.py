"""Run a job in a child process, with its reports carried to an observer in the parent."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from trainer.engine.events import Observer, Overview
from trainer.errors import Failed, portable
from trainer.processes import describe_exit, die_with_parent, exit_now
from trainer.signals import Interrupted, interrupt_on_signals


class Child:
    """`outcome` is what the job returned, or the error that ended it, once `done`."""

    def __init__(
        self, name: str, job: Callable[[Observer], Any], observer: Observer, start_method: str = "fork"
    ) -> None:
        self.name, self.observer = name, observer
        self.done = False
        self.outcome: Any = None
        self.overview: Overview | None = None
        context: Any = multiprocessing.get_context(start_method)
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, theirs), name=name)
        self.process.start()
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
            self.done, self.outcome = True, Failed(f"{self.name} {describe_exit(self.process.exitcode)}.")

    def close(self) -> None:
        self.process.join(1 if self.done else 0)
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


class _Relay(Observer):
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def pass_on(self, event: str, *arguments: Any) -> Any:
        self.connection.send((event, arguments))
        return self.connection.recv() if event == "should_prune" else None


def _serve(job: Callable[[Observer], Any], connection: Connection) -> None:
    die_with_parent()
    relay = _Relay(connection)
    try:
        interrupt_on_signals()
        outcome = job(relay)
    except Interrupted as interruption:
        outcome = interruption
    except (Exception, SystemExit) as error:
        outcome = portable(error)
    try:
        relay.pass_on("outcome", outcome)
    finally:
        exit_now(0)
