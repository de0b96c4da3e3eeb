"""A sweep in the terminal: a live table while it runs, and the ranking at the end."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Group
from rich.table import Table

from trainer.report.terminal import Terminal
from trainer.report.text import command, duration, number, plain, short, table, value, worth_a_line
from trainer.store.result import Result
from trainer.sweep.plan import Plan
from trainer.sweep.results import ranked
from trainer.sweep.study import Candidate
from trainer.sweep.trial import Trial

_LIVE_ROWS, _FINAL_ROWS = 8, 20


class Display(Terminal):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self.higher_is_better = False

    def begin(self, folder: Path, higher_is_better: bool, slots: int) -> None:
        plan, self.higher_is_better = self.plan, higher_is_better
        limit = duration(plan.options.time_limit or 0)
        size = f"for {limit}" if plan.is_open_ended else f"of {plan.settings:,} settings"
        repeats = f", each {len(plan.repeats)} times" if len(plan.repeats) > 1 else ""
        pruned = ", pruned" if plan.prunes else ""
        how = {"grid": "a grid", "tpe": "a TPE search", "random": "a random search"}[plan.sampler]
        self.show_facts(
            {
                "sweep": f"{how} {size}{repeats}, {slots} at a time{pruned}",
                "goal": f"the {'highest' if higher_is_better else 'lowest'} {plan.metric}",
                "folder": short(folder),
            }
        )
        if self.console.is_terminal:
            self.live.start()

    def refresh(self, running: list[Trial], candidates: Callable[[], list[Candidate]]) -> None:
        if not self.live.is_started or time.monotonic() - self.printed_at < 0.5:
            return
        ended = [candidate for candidate in candidates() if candidate.status(len(self.plan.repeats)) != "paused"]
        rows = self._ranking(ranked(ended, self.plan, self.higher_is_better)[:_LIVE_ROWS])
        for trial in running:
            steps = trial.overview and trial.overview.steps
            status = f"{trial.step / steps:.0%}" if steps else f"step {trial.step:,}"
            settings = map(value, trial.candidate.setting.values())
            rows.add_row(*map(plain, ("", trial.folder.name, status, *settings, number(trial.latest))), style="cyan")
        total = "" if self.plan.is_open_ended else f" of {self.plan.settings:,}"
        status = f"{len(ended):,}{total} done after {duration(time.monotonic() - self.began)}"
        self.live.update(Group("", rows, "", status), refresh=True)
        self.printed_at = time.monotonic()

    def trial_ended(self, trial: Trial, outcome: dict[str, Any]) -> None:
        status = "finished" if outcome["status"] == "stopped_early" else outcome["status"]  # as in the ranking
        self.seen[status] += 1
        if (self.live.is_started and "error" not in outcome) or not worth_a_line(self.seen[status]):
            return
        setting = " ".join(f"{key}={value(choice)}" for key, choice in trial.setting.items())
        detail = outcome.get("error", "").partition("\n")[0] or number(outcome["metrics"].get(self.plan.metric))
        style = "red" if "error" in outcome else ""
        self._print(f"{trial.folder.name}  {status:<8}  {setting}  {detail}", style)

    def conclude(self, result: Result, ranking: list[Candidate], best: Candidate | None) -> None:
        self.live.stop()
        self.console.print("", self._ranking(ranking[:_FINAL_ROWS]), "", sep="\n")
        folder = short(result.dir)
        self._print(f"{len(ranking):,} settings in {duration(result.seconds)}. Every trial is in {folder}/results.csv")
        if best:
            self._print(f"Repeat the best with: {command('fit', f'config={folder}/best.yaml')}", "bold")
        if result.status == "paused":
            self._print(f"Continue with: {command('resume', folder)}")
        elif not best:
            self._print("No setting finished with a score.", "red")

    def _ranking(self, candidates: list[Candidate]) -> Table:
        keys, repeats = [dimension.key for dimension in self.plan.space], len(self.plan.repeats)
        rows = table("rank", "trial", "status", *keys, self.plan.metric, right=1)
        for rank, candidate in enumerate(candidates, start=1):
            first, (mean, spread) = candidate.number * repeats, candidate.score(self.plan.metric)
            trials = f"{first:04d}" + (f"-{first + repeats - 1:04d}" if repeats > 1 else "")
            score = ("" if math.isnan(mean) else number(mean)) + ("" if spread is None else f" ± {spread:.2g}")
            settings = map(value, candidate.setting.values())
            rows.add_row(*map(plain, (rank, trials, candidate.status(repeats), *settings, score)))
        return rows
