"""A run's progress: a live display in a terminal, one moving line in a notebook, or a bounded number of plain lines."""

import math
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trainer.engine.events import Observer, Overview
from trainer.report.curve import curve
from trainer.report.text import (
    by_split,
    command,
    console,
    duration,
    harmless,
    in_notebook,
    number,
    plain,
    rows_table,
    short,
    worth_a_line,
)
from trainer.store.metrics_log import Row
from trainer.store.result import Result

_ENDINGS = {"finished": "Finished", "stopped_early": "Stopped early", "paused": "Paused", "pruned": "Pruned"}
_MOST_CURVE_POINTS, _MOST_COLUMNS = 2_000, 40


class Terminal(Observer):
    def __init__(self, quiet: bool = False, notices_to_stderr: bool = False) -> None:
        """`notices_to_stderr` is for a command whose standard output is data, and which is otherwise quiet."""
        self.notices_to_stderr = notices_to_stderr
        self.console = console()
        self.console.quiet = quiet
        # Refreshed by the loop and not by a thread, which would make forking unsafe.
        self.live = Live(console=self.console, auto_refresh=False, transient=True)
        self.overview: Overview | None = None
        self.status_line = _StatusLine() if in_notebook() and not quiet else None
        self.curve_name = ""
        self.losses: list[float] = []
        self.columns: list[str] = []
        self.seen: Counter[str] = Counter()
        self.began = self.printed_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_progress()

    def notice(self, text: str) -> None:
        if self.notices_to_stderr:
            print(harmless(text), file=sys.stderr)
        else:
            self._print(text, "yellow")

    def preparing(self, what: str, done: int, total: int | None) -> None:
        if self.console.quiet or time.monotonic() - self.printed_at < 0.2:
            return
        status = f"{what}  {done:,}/{total:,}" if total else f"{what}  {done:,}"
        if self.console.is_terminal:
            self.live.start()
            self.live.update(_bar(done, total, status, 24), refresh=True)
        elif self.status_line:
            self.status_line.show(status)
        self.printed_at = time.monotonic()

    def started(self, overview: Overview) -> None:
        self.overview, self.began = overview, time.monotonic()
        resumed = f", from step {overview.step:,}" if overview.step else ""
        self.show_facts({**overview.facts, "run": short(overview.dir) + resumed}, overview.details)
        if self.console.is_terminal and not self.console.quiet:
            self.live.start()

    def show_facts(self, facts: dict[str, str], details: Sequence[dict[str, str]] = ()) -> None:
        self.live.update("")
        self._clear_status_line()
        for heading, text in facts.items():
            self.console.print(Text.assemble((f"{heading:<8}", "dim"), plain(text)), soft_wrap=True)
        self.console.print()
        if details:
            # Of a wide table: its first columns, and those that are anything but a plain input.
            notable = [row for index, row in enumerate(details) if index < _MOST_COLUMNS or row["use"] != "input"]
            shown = notable[: 2 * _MOST_COLUMNS]
            self.console.print(rows_table(shown))
            if len(shown) < len(details):
                self.console.print(f"and {len(details) - len(shown):,} more columns")
            self.console.print()

    def advanced(self, step: int, epoch: int, samples_per_second: float) -> None:
        assert self.overview
        first, steps, epochs = self.overview.step, self.overview.steps, self.overview.epochs
        status = f"epoch {epoch}{f'/{epochs}' if epochs else ''}  step {step:,}{f'/{steps:,}' if steps else ''}"
        status += f"  {samples_per_second:,.0f} samples/s"
        if steps:
            status += f"  {duration((time.monotonic() - self.began) / (step - first) * (steps - step))} left"
        if self.live.is_started:
            self.live.update(self._display(step, status), refresh=True)
        elif self.status_line:
            self.status_line.show(status)
        elif time.monotonic() - self.printed_at > max(60, (time.monotonic() - self.began) / 4):
            self._print(status)

    def logged(self, row: Row) -> None:
        assert self.overview
        self._extend_curve(row)
        kind = "evaluation" if any(name.startswith("val/") for name in row) else "training"
        if kind == "training" and (self.live.is_started or self.overview.validates):
            return
        self.seen[kind] += 1
        if not self.live.is_started and not worth_a_line(self.seen[kind]):
            return
        if not self.columns:
            self.columns = [name for name in row if not name.endswith("/count")]
            self._print_row(self.columns, "dim")
        self._print_row([f"{row[name]:.2e}" if name == "lr" else number(row.get(name)) for name in self.columns])

    def ended(self, result: Result) -> None:
        self._stop_progress()
        if result.status not in _ENDINGS:
            return
        self.console.print()
        if result.metrics and result.status != "paused":
            self.console.print(metrics_table(result.metrics, result.baseline, result.baseline_name), "")
        waiting = result.time["data"] / (sum(result.time.values()) or 1)
        best = f" The best checkpoint is step {result.best_step:,}." if result.best_step else ""
        ending = f"{_ENDINGS[result.status]} at step {result.steps:,} after {duration(result.seconds)}"
        self._print(f"{ending}, {waiting:.0%} of it waiting for data.{best}", "bold")
        if result.refitted:
            self._print(
                "It was then refitted on all the data. predict, serve and export use those weights; eval does not."
            )
        folder = short(result.dir)
        paused = result.status == "paused"
        self._print(f"Continue with: {command('resume', folder)}" if paused else f"Saved in {folder}")

    def _extend_curve(self, row: Row) -> None:
        """The curve follows `train/loss` or, where each phase has a loss of its own, the first of those."""
        if not self.curve_name:
            losses = [name for name in row if name.startswith("train/") and name.endswith("/loss")]
            self.curve_name = "train/loss" if "train/loss" in losses else next(iter(losses), "")
        if math.isfinite(loss := row.get(self.curve_name, math.nan)):
            self.losses.append(loss)
        if len(self.losses) > _MOST_CURVE_POINTS:
            self.losses = self.losses[::2]

    def _display(self, step: int, status: str) -> RenderableType:
        assert self.overview
        width = max(10, min(self.console.width - 12, 72))
        chart = ["", f"{'':11}{self.curve_name}", *curve(self.losses, width, height=5)] if len(self.losses) > 1 else []
        bar = _bar(step, self.overview.steps, status, max(8, min(24, width - 50)))
        return Group(*(plain(line, "cyan") for line in chart), "", bar)

    def _print_row(self, cells: list[str], style: str = "") -> None:
        widths = (max(len(name), 8) for name in self.columns)
        self._print("  ".join(map(str.rjust, cells, widths)), style)

    def _print(self, text: str, style: str = "") -> None:
        self._clear_status_line()
        self.console.print(plain(text, style), soft_wrap=True)
        self.printed_at = time.monotonic()

    def _clear_status_line(self) -> None:
        if self.status_line:
            self.status_line.clear()

    def _stop_progress(self) -> None:
        self.live.stop()
        self._clear_status_line()


class _StatusLine:
    """A line that is written over, which is as much of a terminal as a notebook's output is."""

    def __init__(self) -> None:
        self.width = 0

    def show(self, text: str) -> None:
        print(f"\r{text:<{self.width}}", end="", flush=True)
        self.width = max(self.width, len(text))

    def clear(self) -> None:
        if self.width:
            print(f"\r{'':<{self.width}}\r", end="", flush=True)
        self.width = 0


def metrics_table(metrics: dict[str, float], baseline: dict[str, float], baseline_name: str) -> Table:
    rows = by_split(metrics, baseline, baseline_name)
    return rows_table(rows, right=len(rows[0]) - 1)


def _bar(done: int, total: int | None, status: str, width: int) -> Table:
    bar = Table.grid(padding=(0, 2))
    bar.add_row(ProgressBar(total, done, width=width), plain(status))
    return bar
