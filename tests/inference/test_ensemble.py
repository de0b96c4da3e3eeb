"""`trainer ensemble`, against averages of the members' own predictions."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import samples
from harness import Run, Sweep
from sklearn.metrics import log_loss
from test_raw_onnx import run_onnx
from test_serve import Server

import trainer


def average(folder, inputs):
    """The weighted mean of the numeric columns that each member predicts."""
    members = json.loads(Path(folder, "ensemble.json").read_text())["members"]
    tables = [trainer.load(path).predict_table(inputs).to_pandas() for path in sorted(Path(folder).glob("members/*"))]
    columns = tables[0].select_dtypes("float").columns
    assert sum(member["weight"] for member in members) == pytest.approx(1)
    return sum(member["weight"] * table[columns] for member, table in zip(members, tables, strict=True))


def test_an_ensemble_of_runs_is_chosen_on_validation_data_and_works_as_a_run_does(cli):
    x, y = np.load("blobs.npz").values()
    np.savez("val.npz", x=x[:100], y=y[:100])
    np.savez("train.npz", x=x[100:], y=y[100:])
    fit = "data.path=train.npz data.val_path=val.npz data.test_path=blobs.npz model.hidden=[16] train.steps=30"
    options = {"a": "optim.lr=0.1", "b": "optim.lr=0.1 seed=1 model.hidden=[8,8]", "useless": "optim.lr=1e-9"}
    runs = [cli.fit(f"runs/{name}", fit, keys) for name, keys in options.items()]
    cli("ensemble runs out=both")
    cli.fit("other", fit, "data.val_path=blobs.npz")
    assert "same rows" in cli.refused("ensemble runs/a other out=bad") and not Path("bad").exists()
    assert "exists already" in cli.refused("ensemble runs out=runs/a")
    ensemble, best_alone = Run("both"), min(run.metrics["val/loss"] for run in runs)
    shutil.rmtree("runs")

    expected = average("both", x)
    assert len(list(Path("both/members").iterdir())) > 1 and ensemble.metrics["val/loss"] < best_alone
    assert ensemble.metrics["val/loss"] == pytest.approx(log_loss(y[:100], expected[:100]), rel=1e-4)
    cli("predict both blobs.npz out=p.csv")
    np.testing.assert_allclose(pd.read_csv("p.csv")[expected.columns], expected, atol=1e-5)
    cli("eval both out=scores.json")
    accuracy = np.mean(expected.to_numpy().argmax(1) == y)
    assert json.loads(Path("scores.json").read_text())["test/accuracy"] == ensemble.metrics["test/accuracy"] == accuracy
    assert "both" in cli("runs .").out and "ensemble" in cli.refused("resume both")
    assert cli.fit("student", fit, "task=distillation task.teacher=both train.steps=2").result["status"] == "finished"


def test_the_folds_of_a_sweep_each_keep_their_own_preprocessing(cli):
    samples.write_csv(
        "t.csv",
        [[*row[:-2], row[3] * 10 + index % 3] for index, row in enumerate(samples.people())],
        [*samples.HEADER[:-2], "y"],
    )
    cli(
        "sweep config=table model=mlp data.path=t.csv data.target=y sweep.folds=2 optim.lr=1e-9,0.01 train.steps=20",
        "run.dir=s sweep.parallel=1",
    )
    cli("ensemble s out=e")
    out_of_fold = [np.mean([trial.metrics["val/loss"] for trial in Sweep("s").trials[at : at + 2]]) for at in (0, 2)]
    assert Run("e").metrics["val/count"] == 108 and Run("e").metrics["val/loss"] < 1.2 * min(out_of_fold)
    shutil.rmtree("s")

    frame = pd.read_csv("t.csv", keep_default_na=False, na_values=[""])
    expected = average("e", frame)["prediction"].to_numpy()
    np.testing.assert_allclose(trainer.load("e").predict(frame), expected, rtol=1e-5)
    cli("eval e t.csv out=scores.json")
    rmse = np.sqrt(np.mean((expected - frame["y"]) ** 2))
    assert json.loads(Path("scores.json").read_text())["test/rmse"] == pytest.approx(rmse, rel=1e-4)
    served = Server(cli, "e").predict(json.loads(frame.to_json(orient="records")))
    np.testing.assert_allclose([row["prediction"] for row in served], expected, rtol=1e-5)
    cli("export e format=onnx raw=true out=e.onnx")
    np.testing.assert_allclose(run_onnx("e.onnx", "t.csv")["prediction"], expected, rtol=1e-4)
    cli("report e")
    page = Path("e/report.html").read_text()
    assert "Errors on the test split" in page and "Which columns matter" in page and "Left out" not in page


def test_forecasts_and_their_quantiles_are_averaged(cli):
    samples.write_series("s.csv", 120, gaps=True)
    for seed in (0, 1):
        cli.fit(
            f"runs/{seed}",
            f"config=series data.path=s.csv data.horizon=4 task.quantiles=[0.9] train.steps=4 seed={seed}",
        )
    cli("ensemble runs out=e")
    expected, forecast = average("e", "s.csv"), trainer.load("e").predict_table("s.csv").to_pandas()
    assert len(forecast) == 4 and Run("e").metrics["test/mase"] > 0 and any("q0.9" in name for name in expected)
    np.testing.assert_allclose(forecast[expected.columns], expected, rtol=1e-4, atol=1e-5)
