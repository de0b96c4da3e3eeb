"""One self-contained HTML page about a run, or about several. It holds no script and loads nothing."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from trainer.config.overrides import Override
from trainer.errors import explain
from trainer.report.plots import Plots, is_number, thumbnail
from trainer.report.summary import Summary, differing_keys, table_rows
from trainer.report.text import by_split, duration, number, value
from trainer.runs.metrics_log import MetricsLog
from trainer.runs.result import higher_is_better

_MOST_CURVES = 200
_ACTIVITIES = {"train": "training", "data": "waiting for data", "evaluate": "evaluating", "save": "saving"}


@dataclass
class Section:
    heading: str
    text: str = ""
    rows: list[dict[str, Any]] = field(default_factory=list)
    plots: Plots = field(default_factory=Plots)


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
    config = Section(
        "Config", rows=[{"key": key, "value": value(each)} for key, each in settings.items() if each is not None]
    )
    return [
        Section("", f"{text}{best}\n{result.error or ''}".strip(), scores),
        curves,
        *_errors(run, overrides),
        time,
        config,
    ]


def about_many(runs: list[Summary], metric: str | None) -> list[Section]:
    metric = metric or str(runs[0].config.get("train.monitor", "val/loss"))
    maximise = higher_is_better(metric) or runs[0].config.get("train.monitor_mode") == "max"
    scored = [run for run in runs if math.isfinite(run.result.metrics.get(metric, math.nan))]
    scored.sort(
        key=lambda run: (
            run.result.status in ("pruned", "paused", "failed"),
            run.result.metrics[metric] * (-1 if maximise else 1),
        )
    )
    runs, keys = [*scored, *(run for run in runs if all(run is not each for each in scored))], differing_keys(runs)
    table = Section("Runs", f"Best first, by {metric}, with the keys that differ.", table_rows(runs))

    curves, series = Section("Curves"), {run.name: _series(run.path) for run in runs[:_MOST_CURVES]}
    for key in dict.fromkeys(key for each in series.values() for key in each):
        curves.plots.curves(key, {name: each[key] for name, each in series.items() if key in each})
    parameters = Section("Parameters")
    for key in keys if scored else ():
        parameters.plots.against(key, metric, [(run.config.get(key), run.result.metrics[metric]) for run in scored])
    if len(keys) > 1 and len(scored) > 3:
        parameters.plots.bars("Importance (PED-ANOVA)", _importance(scored, keys, metric, maximise), "share")
    return [table, curves, *([parameters] if parameters.plots.images else [])]


def _series(run: Path) -> dict[str, list[tuple[float, float]]]:
    series: dict[str, list[tuple[float, float]]] = {}
    for row in MetricsLog(run).rows():
        for key in row.keys() - {"step", "epoch", "val/count"}:
            series.setdefault(key, []).append((row["step"], row[key]))
    return dict(sorted(series.items(), key=lambda item: ("loss" not in item[0], item[0] == "lr", item[0])))


def _errors(run: Summary, overrides: Sequence[Override]) -> list[Section]:
    """These need the model and the data again, and the rest of the page stands without them."""
    from trainer.training.diagnosis import diagnose
    from trainer.training.trained import load

    try:
        trained = load(run.path, overrides=overrides)
        diagnosis = diagnose(trained.with_data())
    except Exception as error:
        return [Section("Errors", f"The confusion matrix or residuals are left out. {explain(error)}")]
    if diagnosis is None:
        return []
    section, classes = Section(f"Errors on the {diagnosis.split} split"), diagnosis.classes
    if classes:
        section.plots.confusion(classes, diagnosis.actual, diagnosis.predicted)
    else:
        section.plots.residuals(diagnosis.actual, diagnosis.predicted)
    dims = trained.schema.input.dims

    def shown(outcome: Any) -> str:
        if classes and isinstance(outcome, int) and outcome < len(classes):
            return str(classes[outcome])
        return _first_values(outcome) if isinstance(outcome, list) else number(outcome)

    for each in diagnosis.worst:
        if "height" in dims:
            seen: Any = {
                "image_url": thumbnail((each.input.movedim(0, -1) if dims[0] == "channel" else each.input).numpy())
            }
        else:
            seen = (
                _first_values(each.input.flatten().tolist()) if hasattr(each.input, "flatten") else str(each.input)[:80]
            )
        outcome = {"actual": shown(each.actual), "predicted": shown(each.predicted)}
        section.rows.append(
            {
                "worst examples": f"no. {each.position}",
                "input": seen,
                **outcome,
                "loss" if classes else "error": number(each.badness),
            }
        )
    return [section]


def _first_values(values: list[Any]) -> str:
    return ", ".join(map(value, values[:6])) + ", …" * (len(values) > 6)


def _importance(runs: list[Summary], keys: list[str], metric: str, maximise: bool) -> dict[str, float]:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    columns: dict[str, list[Any]] = {key: [run.config.get(key) for run in runs] for key in keys}
    distributions: dict[str, optuna.distributions.BaseDistribution] = {}
    for key, column in columns.items():
        if all(map(is_number, column)) and len(set(column)) > 4:
            distributions[key] = optuna.distributions.FloatDistribution(min(column), max(column), log=min(column) > 0)
        else:
            columns[key] = list(map(repr, column))
            distributions[key] = optuna.distributions.CategoricalDistribution(sorted(set(columns[key])))
    study = optuna.create_study(direction="maximize" if maximise else "minimize")
    for index, run in enumerate(runs):
        setting = {key: column[index] for key, column in columns.items()}
        study.add_trial(
            optuna.trial.create_trial(params=setting, distributions=distributions, value=run.result.metrics[metric])
        )
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
