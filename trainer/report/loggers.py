"""Feed outside loggers from a run's reports.

Each logger has a process of its own, so that it cannot crash the run, stall it, or draw from its random generators.
"""

import multiprocessing
import sys
from multiprocessing.connection import Connection
from typing import Any, Self

from trainer.concealment import conceal
from trainer.config.build import build
from trainer.config.component import Component
from trainer.config.draft import flatten
from trainer.config.imports import expose_user_code
from trainer.config.saved import to_values
from trainer.engine.events import Observer, Overview
from trainer.processes import START_METHOD, describe_exit, die_with_parent, exit_now, start_child
from trainer.report.services import SERVICES, Logger
from trainer.shutdown import clean_up, forget_parent
from trainer.signals import ignore_signals
from trainer.store.metrics_log import Row
from trainer.store.result import Result

_SECONDS_TO_FINISH = 60


class WithLoggers(Observer):
    """Passes everything on to another observer, and the metrics to the config's `loggers` as well."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.feeds: list[_Feed] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for feed in self.feeds:
            feed.send(None)
        for feed in list(self.feeds):
            feed.process.join(_SECONDS_TO_FINISH)
            self._check(feed, should_have_ended=True)

    def pass_on(self, event: str, *arguments: Any) -> Any:
        return getattr(self.observer, event)(*arguments)

    def started(self, overview: Overview) -> None:
        self.feeds = [_Feed(chosen, overview) for chosen in overview.config.loggers]
        self.observer.started(overview)

    def logged(self, row: Row) -> None:
        for feed in list(self.feeds):
            feed.send(row)
            self._check(feed)
        self.observer.logged(row)

    def ended(self, result: Result) -> None:
        for feed in self.feeds:
            feed.send(result)
        self.observer.ended(result)

    def _check(self, feed: "_Feed", should_have_ended: bool = False) -> None:
        exitcode = feed.process.exitcode
        if exitcode is None and not should_have_ended:
            return
        self.feeds.remove(feed)
        feed.process.kill()
        if exitcode != 0:
            ending = "did not finish in time" if exitcode is None else describe_exit(exitcode)
            reason = f"failed: {feed.failure.recv()}" if feed.failure.poll() else ending
            self.notice(f"The {feed.name} logger {reason}. Every metric is still in metrics.jsonl.")


class _Feed:
    def __init__(self, chosen: str | Component, overview: Overview) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self.name = chosen if isinstance(chosen, str) else chosen.name
        self.queue: Any = context.Queue()
        self.queue.cancel_join_thread()  # or rows that a dead logger never read would keep this process from ending
        self.failure, self._failing = context.Pipe(duplex=False)
        self.process = context.Process(target=_serve, args=(chosen, overview, self.queue, self._failing))
        start_child(self.process)

    def send(self, message: Row | Result | None) -> None:
        self.queue.put(message)


def _serve(chosen: str | Component, overview: Overview, queue: Any, failure: Connection) -> None:
    die_with_parent()
    ignore_signals()
    if START_METHOD == "fork":
        forget_parent()
    sys.argv[:] = map(conceal, sys.argv)  # some services record the command line
    try:
        if isinstance(chosen, Component):
            expose_user_code(overview.config)
        logger: Logger = SERVICES[chosen]() if isinstance(chosen, str) else build(chosen)
        logger.open(overview.dir, dict(flatten(to_values(overview.config))), overview.step)
        while isinstance(message := queue.get(), dict):
            logger.log(int(message.pop("step")), message)
        logger.close(message or Result(overview.dir, "failed"))
    except Exception as error:
        failure.send(conceal(f"{type(error).__name__}: {error}")[:500])
        exit_now(1)
    clean_up(hurried=True)
    exit_now(0)
