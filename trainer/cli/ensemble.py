"""`trainer ensemble`."""

from pathlib import Path

from trainer import disk
from trainer.cli.arguments import Arguments
from trainer.cli.importing import importing
from trainer.errors import Refused, abridge
from trainer.report.terminal import Terminal, metrics_table
from trainer.report.text import plain, rows_table, short
from trainer.store.folder import ENSEMBLE_FILE, find_runs, is_ensemble
from trainer.store.result import Result

_SETTABLE = ("trust", "run.code", "runner.threads", "data.workers", "data.memory_limit")


def run_ensemble(arguments: Arguments) -> int:
    out = arguments.take_path("out")
    if not arguments.paths or not out:
        raise Refused("`trainer ensemble` needs some runs or sweeps, and out=FOLDER.")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise Refused(f"out={out} exists already. Choose a new folder.")
    arguments.allow_only(_SETTABLE)
    with Terminal() as terminal:
        runs = _usable_runs(arguments, terminal)
        with importing():
            from trainer.inference.selection import make_ensemble

        result = make_ensemble(runs, out, arguments.overrides, terminal)
    members = disk.read_json(out / ENSEMBLE_FILE)["members"]
    weights = rows_table([{"run": member["run"], "weight": f"{member['weight']:.3f}"} for member in members], right=1)
    scores = metrics_table(result.metrics, result.baseline, result.baseline_name)
    ending = plain(f"Chose {len(members)} of {len(runs)} runs. Saved in {short(out)}")
    terminal.console.print(weights, "", scores, "", ending, sep="\n")
    return 0


def _usable_runs(arguments: Arguments, terminal: Terminal) -> list[Path]:
    """The runs that are named, and those within the named sweeps and folders that ran to their end."""
    runs, unfinished = {}, []
    for path in arguments.paths:
        if not (found := find_runs(path, into_sweeps=True)):
            raise Refused(f"There are no runs in {path}.")
        for run in found:
            if is_ensemble(run):
                raise Refused(f"{run} is an ensemble itself. Name the runs, or its folder `members`.")
            if run == path or Result.read(run).status in ("finished", "stopped_early"):
                runs[run.resolve()] = run
            else:
                unfinished.append(run)
    if unfinished:
        terminal.notice(f"Left out {len(unfinished)} run(s) that did not finish: {abridge(unfinished, 4)}.")
    if len(runs) < 2:
        raise Refused(f"An ensemble needs at least two runs, and there are {len(runs)}.")
    return list(runs.values())
