"""The default recipes on public data: the mean over seeds, with whole-process times from a cold cache.

Run it in the environment of the tests: `.venv/bin/python scripts/benchmarks/recipes.py [ROW ...] [key=value ...]`.
"""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.csv
from rows import DATA, HERE, unpack
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import trainer

TABLE = f"config=table data.path={DATA}/tables"
SHAKESPEARE = f"data.path={DATA}/text/tinyshakespeare.txt"
ROWS = {
    "adult": (
        f"{TABLE}/adult.data data.test_path={DATA}/tables/adult.test data.target=-1 "
        "'data.labels={>50K.: >50K, <=50K.: <=50K}'",
        "test/auroc test/accuracy",
    ),
    "california": (f"{TABLE}/california_housing.csv data.target=median_house_value", "test/rmse"),
    "titanic": (f"{TABLE}/titanic.csv data.target=Survived", "test/accuracy"),
    "wine": (f"{TABLE}/winequality-red.csv data.target=quality", "test/accuracy"),
    "sms": (f"config=table data.path={DATA}/text/sms.tsv data.target=0", "test/accuracy"),
    "etth1": (
        f"config=series data.path={DATA}/series/ETTh1.csv data.context=336 data.horizon=96 "
        "data.split_rows=[8640,2880,2880]",
        "test/mse",
    ),
    "shakespeare": (f"config=text {SHAKESPEARE}", "val/loss"),
    "shakespeare-short": (f"config=text {SHAKESPEARE} train.steps=700", "val/loss"),
    "nanogpt": (f"config={HERE}/nanogpt_cpu.yaml {SHAKESPEARE}", "val/loss"),
    "cifar10": ("config=images data.path=cifar10", "test/accuracy"),
    "ants_bees": ("config=finetune_images data.path=ants_bees data.test_fraction=0", "val/accuracy"),
}
BOOSTED = ("california", "titanic", "wine")


def boosting(run):
    """The test score of scikit-learn's default boosting, trained on the run's own training rows."""
    trained = trainer.load(run)
    (path,), (target,) = trained.config.data.path, trained.schema.target.columns
    table = pyarrow.csv.read_csv(
        path, parse_options=pyarrow.csv.ParseOptions(delimiter=";" if ";" in path.read_text()[:99] else ",")
    )
    columns = [table[each.name].combine_chunks() for each in trained.encoder.features if each.kind != "text"]
    x = np.stack([(c.dictionary_encode().indices if c.type == "string" else c).to_numpy(False) for c in columns], 1)
    y, splits = table[target].to_numpy(), trained.training_data().splits
    train, test = splits["train"].rows, splits["test"].rows
    if trained.schema.target.classes:
        return HistGradientBoostingClassifier(random_state=0).fit(x[train], y[train]).score(x[test], y[test])
    predicted = HistGradientBoostingRegressor(random_state=0).fit(x[train], y[train]).predict(x[test])
    return np.sqrt(np.mean((predicted - y[test]) ** 2))


def measure(name, extra, seeds):
    options, metrics = ROWS[name]
    scores, seconds = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        if f"data.path={name}" in options:
            unpack(name)(Path(scratch))
        for seed in range(seeds):
            run, began = Path(scratch, str(seed)), time.perf_counter()
            command = [
                sys.executable,
                "-m",
                "trainer",
                "fit",
                *shlex.split(options),
                *extra,
                f"seed={seed}",
                f"run.dir={run}",
            ]
            subprocess.run(
                command,
                cwd=scratch,
                check=True,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"TRAINER_CACHE": f"{run}-cache"},
            )
            seconds.append(time.perf_counter() - began)
            result = json.loads((run / "result.json").read_text())["metrics"]
            for metric, score in (
                {each: result[each] for each in metrics.split()}
                | ({"boosting": boosting(run)} if name in BOOSTED else {})
            ).items():
                scores.setdefault(metric, []).append(score)
    summary = (
        f"{metric} {statistics.mean(each):.5g} ({' '.join(f'{one:.4g}' for one in each)})"
        for metric, each in scores.items()
    )
    print(f"{name:18} {statistics.mean(seconds):6.1f} s  {'  '.join(summary)}", flush=True)


if __name__ == "__main__":
    for row in [each for each in sys.argv[1:] if "=" not in each] or ROWS:
        measure(row, [each for each in sys.argv[1:] if "=" in each], int(os.environ.get("SEEDS", 3)))
