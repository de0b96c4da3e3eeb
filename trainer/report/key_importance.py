"""How much each key that differs between runs bears on their score."""

import warnings
from typing import Any

from trainer.report.plots import is_number
from trainer.report.summary import Summary


def key_importance(runs: list[Summary], keys: list[str], metric: str, maximise: bool) -> dict[str, float]:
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
        score = run.result.metrics[metric]
        study.add_trial(optuna.trial.create_trial(params=setting, distributions=distributions, value=score))
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
