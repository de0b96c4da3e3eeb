"""One self-contained HTML page about a run, or about several. It holds no script and loads nothing."""

import math
from collections.abc import Sequence
from pathlib import Path

import jinja2

from trainer import disk
from trainer.config.overrides import Override
from trainer.report.key_importance import key_importance
from trainer.report.section import Section
from trainer.report.summary import Summary, differing_keys, table_rows
from trainer.report.text import by_split, duration, number, value
from trainer.store.folder import ENSEMBLE_FILE, is_ensemble
from trainer.store.metrics_log import MetricsLog
from trainer.store.result import higher_is_better

_MOST_CURVES = 200
_ACTIVITIES = {"train": "training", "data": "waiting for data", "evaluate": "evaluating", "save": "saving"}


def render(title: str, sections: Sequence[Section]) -> str:
    template = (Path(__file__).parent / "page.html").read_text()
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(title=title, sections=sections)


def about_one(run: Summary, overrides: Sequence[Override]) -> list[Section]:
    from trainer.report.explanation import explanation  # which needs torch, as a page about several runs does not

    result = run.result
    best = f" The best checkpoint is step {result.best_step:,}." if result.best_step else ""
    text = f"{result.status.replace('_', ' ').capitalize()} at step {result.steps:,} after {duration(result.seconds)}."
    scores = by_split(result.metrics, result.baseline, result.baseline_name)

    if is_ensemble(run.path):
        members = disk.read_json(run.path / ENSEMBLE_FILE)["members"]
        weights = Section(
            "Members", rows=[{"run": member["run"], "weight": number(member["weight"])} for member in members]
        )
        return [Section("", f"An ensemble of {len(members)} runs.", scores), *explanation(run.path, overrides), weights]

    curves, series = Section("Curves"), _series(run.path)
    for name in dict.fromkeys(map(_quantity, series)):
        curves.plots.curves(name, {key: points for key, points in series.items() if _quantity(key) == name})
    time = Section("Where the time went")
    spent = {_ACTIVITIES.get(name, name): seconds for name, seconds in result.time.items()}
    time.plots.bars("", spent | {"setting up and testing": max(0, result.seconds - sum(spent.values()))}, "seconds")
    settings = run.config | {f"used: {key}": used for key, used in (result.versions | result.hardware).items()}
    config = [{"key": key, "value": value(setting)} for key, setting in settings.items() if setting is not None]
    outcome = Section("", f"{text}{best}\n{result.error or ''}".strip(), scores)
    return [outcome, *explanation(run.path, overrides), curves, time, Section("Config", rows=config)]


def about_many(runs: list[Summary], metric: str | None) -> list[Section]:
    monitored, mode = str(runs[0].config.get("train.monitor", "val/loss")), runs[0].config.get("train.monitor_mode")
    metric = metric or monitored
    maximise = mode == "max" if metric == monitored and mode in ("min", "max") else bool(higher_is_better(metric))
    scored = [run for run in runs if math.isfinite(run.result.metrics.get(metric, math.nan))]
    scored.sort(key=lambda run: run.result.metrics[metric], reverse=maximise)
    scored.sort(key=lambda run: run.result.status in ("pruned", "paused", "failed"))
    places = {run.path: place for place, run in enumerate(scored)}
    runs, keys = sorted(runs, key=lambda run: places.get(run.path, len(places))), differing_keys(runs)
    table = Section("Runs", f"Best first, by {metric}, with the keys that differ.", table_rows(runs))

    curves, series = Section("Curves"), {run.name: _series(run.path) for run in runs[:_MOST_CURVES]}
    for key in dict.fromkeys(key for of_run in series.values() for key in of_run):
        curves.plots.curves(key, {name: of_run[key] for name, of_run in series.items() if key in of_run})
    parameters = Section("Parameters")
    for key in keys if scored else ():
        parameters.plots.against(key, metric, [(run.config.get(key), run.result.metrics[metric]) for run in scored])
    if len(keys) > 1 and len(scored) > 3:
        parameters.plots.bars("Importance (PED-ANOVA)", key_importance(scored, keys, metric, maximise), "share")
    return [table, curves, *([parameters] if parameters.plots.images else [])]


def _series(run: Path) -> dict[str, list[tuple[float, float]]]:
    """The finite values of each logged key, by step. Losses come first, and the learning rate last."""
    series: dict[str, list[tuple[float, float]]] = {}
    for row in MetricsLog(run).rows():
        for key, logged in row.items():
            is_counter = key in ("step", "epoch") or key.endswith("/count")
            if not is_counter and logged is not None and math.isfinite(logged):
                series.setdefault(key, []).append((row["step"], logged))
    return dict(sorted(series.items(), key=lambda item: ("loss" not in item[0], item[0] == "lr", item[0])))


def _quantity(key: str) -> str:
    """Keys that measure the same, on other splits or in other phases, share a plot."""
    return key.rpartition("/")[2]
