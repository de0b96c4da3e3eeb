"""One self-contained HTML page about a run, or about several. It holds no script and loads nothing."""

import math
from collections.abc import Sequence
from pathlib import Path

import jinja2

from trainer.config.overrides import Override
from trainer.report.importance import importance
from trainer.report.mistakes import mistakes
from trainer.report.plots import Section
from trainer.report.summary import Summary, differing_keys, table_rows
from trainer.report.text import by_split, duration, value
from trainer.store.metrics_log import MetricsLog
from trainer.store.result import higher_is_better

_MOST_CURVES = 200
_ACTIVITIES = {"train": "training", "data": "waiting for data", "evaluate": "evaluating", "save": "saving"}


def render(title: str, sections: Sequence[Section]) -> str:
    template = (Path(__file__).parent / "page.html").read_text()
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(title=title, sections=sections)


def about_one(run: Summary, overrides: Sequence[Override]) -> list[Section]:
    result = run.result
    best = f" The best checkpoint is step {result.best_step:,}." if result.best_step else ""
    text = f"{result.status.replace('_', ' ').capitalize()} at step {result.steps:,} after {duration(result.seconds)}."
    scores = by_split(result.metrics, result.baseline, result.baseline_name)

    curves, series = Section("Curves"), _series(run.path)
    for name in dict.fromkeys(key.rpartition("/")[2] for key in series):
        curves.plots.curves(name, {key: points for key, points in series.items() if key.rpartition("/")[2] == name})
    time = Section("Where the time went")
    spent = {_ACTIVITIES.get(name, name): seconds for name, seconds in result.time.items()}
    time.plots.bars("", spent | {"setting up and testing": max(0, result.seconds - sum(spent.values()))}, "seconds")
    settings = run.config | {f"used: {key}": each for key, each in (result.versions | result.hardware).items()}
    config = [{"key": key, "value": value(each)} for key, each in settings.items() if each is not None]
    outcome = Section("", f"{text}{best}\n{result.error or ''}".strip(), scores)
    return [outcome, curves, *mistakes(run, overrides), time, Section("Config", rows=config)]


def about_many(runs: list[Summary], metric: str | None) -> list[Section]:
    metric = metric or str(runs[0].config.get("train.monitor", "val/loss"))
    maximise = higher_is_better(metric) or runs[0].config.get("train.monitor_mode") == "max"
    scored = [run for run in runs if math.isfinite(run.result.metrics.get(metric, math.nan))]
    scored.sort(key=lambda run: run.result.metrics[metric], reverse=maximise)
    scored.sort(key=lambda run: run.result.status in ("pruned", "paused", "failed"))
    places = {run.path: place for place, run in enumerate(scored)}
    runs, keys = sorted(runs, key=lambda run: places.get(run.path, len(places))), differing_keys(runs)
    table = Section("Runs", f"Best first, by {metric}, with the keys that differ.", table_rows(runs))

    curves, series = Section("Curves"), {run.name: _series(run.path) for run in runs[:_MOST_CURVES]}
    for key in dict.fromkeys(key for each in series.values() for key in each):
        curves.plots.curves(key, {name: each[key] for name, each in series.items() if key in each})
    parameters = Section("Parameters")
    for key in keys if scored else ():
        parameters.plots.against(key, metric, [(run.config.get(key), run.result.metrics[metric]) for run in scored])
    if len(keys) > 1 and len(scored) > 3:
        parameters.plots.bars("Importance (PED-ANOVA)", importance(scored, keys, metric, maximise), "share")
    return [table, curves, *([parameters] if parameters.plots.images else [])]


def _series(run: Path) -> dict[str, list[tuple[float, float]]]:
    series: dict[str, list[tuple[float, float]]] = {}
    for row in MetricsLog(run).rows():
        for key in row.keys() - {"step", "epoch", "val/count"}:
            series.setdefault(key, []).append((row["step"], row[key]))
    return dict(sorted(series.items(), key=lambda item: ("loss" not in item[0], item[0] == "lr", item[0])))
