"""`config=table` against CatBoost's defaults with early stopping: test RMSE or log loss, and their ratio.

    .venv/bin/python scripts/benchmarks/tables.py [tuning | reporting | TABLE ...] [key=value ...]

Both sides get the same training and test files. CatBoost's scores are kept in tables_catboost.json; delete that to take
them again. `SPLITS=3` averages over three splits of each table.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from rows import HERE
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from tables_sets import REPORTING, TUNING

CATBOOST_SCORES = HERE / "tables_catboost.json"
TABLES = TUNING | REPORTING


def split(name, seed):
    """Training and test rows."""
    load, target, task = TABLES[name]
    rows = load().dropna(subset=target)
    strata = rows[target] if task == "classification" else None
    return train_test_split(rows, test_size=0.25, random_state=seed, stratify=strata)


def error(task, actual, predicted, classes=None):
    if task == "regression":
        return float(np.sqrt(np.mean((np.asarray(actual) - predicted) ** 2)))
    return log_loss([list(classes).index(str(label)) for label in actual], predicted, labels=range(len(classes)))


def catboost_error(name, seed):
    scores = json.loads(CATBOOST_SCORES.read_text()) if CATBOOST_SCORES.exists() else {}
    if (key := f"{name} {seed}") not in scores:
        scores[key] = round(run_catboost(name, seed), 6)
        CATBOOST_SCORES.write_text(json.dumps(scores, indent=2) + "\n")
    return scores[key]


def run_catboost(name, seed):
    """Like trainer, it validates on a tenth of the training file."""
    import catboost

    _, target, task = TABLES[name]
    train, test = split(name, seed)
    words = [column for column in train.drop(columns=target) if not pd.api.types.is_numeric_dtype(train[column])]

    def pool(rows):
        inputs = rows.drop(columns=target).astype(dict.fromkeys(words, object)).fillna(dict.fromkeys(words, ""))
        return catboost.Pool(inputs, rows[target], cat_features=words)

    is_regression = task == "regression"
    train, val = train_test_split(
        train, test_size=0.1, random_state=0, stratify=None if is_regression else train[target]
    )
    kind = catboost.CatBoostRegressor if is_regression else catboost.CatBoostClassifier
    model = kind(verbose=False, allow_writing_files=False, thread_count=int(os.environ.get("OMP_NUM_THREADS", -1)))
    model.fit(pool(train), eval_set=pool(val), early_stopping_rounds=100)
    if is_regression:
        return error(task, test[target], model.predict(pool(test)))
    return error(task, test[target], model.predict_proba(pool(test)), list(map(str, model.classes_)))


def run_trainer(name, seed, options):
    """The error of what `trainer predict` writes, and the seconds that `trainer fit` took."""
    _, target, task = TABLES[name]
    train, test = split(name, seed)
    with tempfile.TemporaryDirectory() as scratch:

        def trainer(*words):
            environment = os.environ | {"TRAINER_CACHE": f"{scratch}/cache"}
            command = [sys.executable, "-m", "trainer", *words]
            subprocess.run(command, cwd=scratch, env=environment, check=True, stdout=subprocess.DEVNULL)

        train.to_csv(Path(scratch, "train.csv"), index=False)
        test.to_csv(Path(scratch, "test.csv"), index=False)
        began = time.perf_counter()
        data = ["data.path=train.csv", "data.test_path=test.csv", f"data.target={target}", "data.split=random"]
        trainer("fit", "config=table", *data, f"task={task}", "run.dir=run", *options)
        seconds = time.perf_counter() - began
        trainer("predict", "run", "test.csv", "out=predicted.csv")
        predicted = pd.read_csv(Path(scratch, "predicted.csv"))
    if task == "regression":
        return error(task, test[target], predicted["prediction"].to_numpy()), seconds
    probabilities = predicted.filter(like="probability_")
    classes = [column.removeprefix("probability_") for column in probabilities]
    return error(task, test[target], probabilities.div(probabilities.sum(axis=1), axis=0), classes), seconds


def main(words):
    options = [word for word in words if "=" in word]
    groups = {"tuning": TUNING, "reporting": REPORTING}
    names = [name for word in words if word not in options for name in groups.get(word, [word])] or REPORTING
    seeds, ratios = range(int(os.environ.get("SPLITS", 1))), []
    print(f"{'table':12} {'trainer':>10} {'CatBoost':>10} {'ratio':>6} {'seconds':>8}")
    for name in names:
        ours, seconds = np.mean([run_trainer(name, seed, options) for seed in seeds], axis=0)
        theirs = np.mean([catboost_error(name, seed) for seed in seeds])
        ratios.append(ours / theirs)
        print(f"{name:12} {ours:10.5g} {theirs:10.5g} {ratios[-1]:6.3f} {seconds:8.1f}", flush=True)
    won = sum(ratio < 1 for ratio in ratios)
    print(f"geometric mean {np.exp(np.mean(np.log(ratios))):.3f}, won {won} of {len(ratios)}, worst {max(ratios):.3f}")


if __name__ == "__main__":
    main(sys.argv[1:])
