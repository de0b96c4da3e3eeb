"""A sweep's ranking, `results.csv` and `best.yaml`."""

import csv
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer import disk
from trainer.config.saved import to_yaml
from trainer.report.text import as_text_cell
from trainer.store.folder import RunFolder
from trainer.sweep.plan import Plan
from trainer.sweep.study import Candidate
from trainer.sweep.trial import trial_folder


def ranked(candidates: list[Candidate], plan: Plan, higher_is_better: bool) -> list[Candidate]:
    """Best first, by the mean validation score. Only a setting whose every repeat finished can come first."""

    def standing(candidate: Candidate) -> tuple[int, float]:
        mean, _ = candidate.score(plan.metric)
        tier = ("finished", "pruned", "paused", "failed").index(candidate.status(len(plan.repeats)))
        return (tier, -mean if higher_is_better else mean) if math.isfinite(mean) else (max(tier, 2), math.inf)

    return sorted(candidates, key=standing)


def winner(ranking: list[Candidate], plan: Plan) -> Candidate | None:
    """The first of the ranking, if it finished with a score."""
    if ranking and ranking[0].status(len(plan.repeats)) == "finished":
        return ranking[0] if math.isfinite(ranking[0].score(plan.metric)[0]) else None
    return None


def write_table(folder: Path, plan: Plan, ranking: list[Candidate]) -> None:
    rows: list[dict[str, Any]] = []
    for rank, candidate in enumerate(ranking, start=1):
        mean, spread = candidate.score(plan.metric)
        for repeat, keys in enumerate(plan.repeats):
            outcome = candidate.outcomes.get(str(repeat), {"status": "paused", "metrics": {}})
            row: dict[str, Any] = {"trial": candidate.number * len(plan.repeats) + repeat, "status": outcome["status"]}
            for key, value in (candidate.setting | keys).items():
                row[key] = json.dumps(value) if isinstance(value, list | dict | bool) else value
            row |= outcome["metrics"] | {"rank": rank, "error": outcome.get("error", "").partition("\n")[0]}
            if len(plan.repeats) > 1:
                row |= {"mean": mean if math.isfinite(mean) else None, "std": spread}
            rows.append(row)
    columns = list(dict.fromkeys(name for row in rows for name in row)) or ["trial", "status"]
    with disk.replacing(folder / "results.csv") as path, path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(as_text_cell, columns))
        for row in sorted(rows, key=lambda row: row["trial"]):
            writer.writerow(as_text_cell(row.get(name)) for name in columns)


def write_best(folder: Path, plan: Plan, best: Candidate) -> None:
    """The first repeat's config, with the choices that affect its numbers fixed, and without its fold."""
    run = RunFolder(trial_folder(folder, plan, best, 0))
    config = run.saved_config(trusted=True) if run.holds_run() else plan.config(best.setting | plan.repeats[0])
    chosen = best.outcomes["0"]["hardware"]
    settled = {name: chosen[name] for name in ("device", "replicas", "threads", "precision", "compile")}
    runner = replace(config.runner, **settled)
    data = replace(config.data, fold=None) if plan.options.folds else config.data
    disk.write_text(folder / "best.yaml", to_yaml(replace(config, runner=runner, data=data)))
