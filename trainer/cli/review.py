"""`trainer runs` and `trainer report`."""

from collections.abc import Sequence
from pathlib import Path

from trainer import disk, urls
from trainer.cli.arguments import Arguments
from trainer.errors import Refused
from trainer.report.summary import Summary, summarise, table_rows
from trainer.report.text import console, harmless, rows_table, short
from trainer.store.folder import RUNS, find_runs, is_sweep
from trainer.sweep.record import read_sweep


def run_runs(arguments: Arguments) -> int:
    arguments.allow_only([])
    # Runs on different kinds of data differ in nearly every key, so each kind gets a table of its own.
    kinds: dict[object, list[Summary]] = {}
    for run in summarise(_find(arguments.paths or [RUNS], into_sweeps=False)):
        kinds.setdefault(run.config.get("data"), []).append(run)
    for number, runs in enumerate(kinds.values()):
        if number:
            console().print()
        console().print(rows_table(table_rows(runs)))
    return 0


def run_report(arguments: Arguments) -> int:
    out = arguments.take_path("out")
    if not arguments.paths:
        raise Refused("`trainer report` needs the folder of a run or a sweep, or several.")
    arguments.allow_only(["trust", "run.code", "runner.*", "data.*", "task.metrics"])
    runs = summarise(_find(arguments.paths, into_sweeps=True))
    first = arguments.paths[0]
    is_one_local_folder = len(arguments.paths) == 1 and not urls.copy_of(first)
    out = out or (first / "report.html" if is_one_local_folder else Path("report.html"))
    if out.suffix.lower() not in (".html", ".htm"):
        raise Refused(f"out={out}: a report is written to a file that ends in .html.")
    from trainer.report import page

    if len(runs) == 1:
        sections = page.about_one(runs[0], arguments.overrides)
    else:
        sections = page.about_many(runs, read_sweep(first).get("metric") if is_sweep(first) else None)
    title = ", ".join(short(path.absolute()) for path in arguments.paths)
    disk.write_text(out, harmless(page.render(title, sections)))
    print(f"Wrote {harmless(out)}")
    return 0


def _find(folders: Sequence[Path], into_sweeps: bool) -> list[Path]:
    found: list[Path] = []
    for folder in folders:
        if not (runs := find_runs(folder, into_sweeps or is_sweep(folder))):
            raise Refused(f"There are no runs in {folder}.")
        found += runs
    return list(dict.fromkeys(found))
