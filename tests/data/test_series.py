"""Series through the real command: long and wide files, other columns, scores, refitting, and guarantee F8."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from harness import Run, assert_equal_runs

import trainer

DAYS = pd.date_range("2022-01-01", periods=300)
WEEK_AFTER = pd.date_range("2022-10-28", periods=7).strftime("%Y-%m-%d")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fit(cli, rows, name, options=""):
    rows.to_csv(f"{name}.csv", index=False)
    return cli.fit(name, f"config=series data.path={name}.csv", options)


def forecast(cli, name, file=None, options=""):
    cli(f"predict {name} {file or name + '.csv'} out=forecast.csv", options)
    return pd.read_csv("forecast.csv")


def stores(rng, levels, days=DAYS):
    week = 1 + 0.05 * np.sin(2 * np.pi * np.arange(len(days)) / 7)
    sales = {store: level * (week + rng.normal(0, 0.01, len(days))) for store, level in levels.items()}
    return pd.concat(pd.DataFrame({"store": store, "date": days, "sales": sales[store]}) for store in levels)


def test_each_store_gets_its_own_forecast_whatever_its_size_and_length(cli, rng):
    levels = {"north": 0.001, "south": 400, "west": 3e9, "new": 70}
    rows = stores(rng, levels)
    rows = rows[(rows.store != "new") | (rows.date > DAYS[-6])].sample(frac=1, random_state=0)
    run = fit(cli, rows, "shops", "data.target=sales data.horizon=7 train.steps=20")
    table = forecast(cli, "shops")
    assert list(table) == ["store", "date", "prediction"]
    assert set(table.groupby("store").date.agg(tuple)) == {tuple(WEEK_AFTER)}
    assert table.groupby("store").prediction.mean().to_dict() == pytest.approx(levels, rel=0.1)
    assert run.metrics["test/mase"] < run.result["baseline"]["test/mase"]

    rows[rows.store == "south"].to_csv("alone.csv", index=False)
    south = table[table.store == "south"].prediction.tolist()
    assert forecast(cli, "shops", "alone.csv").prediction.tolist() == pytest.approx(south, rel=1e-5)
    stores(rng, {"unseen": 9}).to_csv("unseen.csv", index=False)
    assert forecast(cli, "shops", "unseen.csv").prediction.mean() == pytest.approx(9, rel=0.05)
    assert "forecast as new ones: (store unseen)" in cli.jobs[-1].out


def test_a_wide_file_gives_what_a_long_one_does(cli, rng):
    rows = stores(rng, {"a": 5, "b": 900, "c": 40, "d": 70})
    rows = rows[rows.date >= rows.store.map({"a": DAYS[0], "b": DAYS[0], "c": DAYS[150], "d": DAYS[262]})]
    options = "data.horizon=7 train.steps=5 data.batch_size=1000"
    long, wide = (
        fit(cli, rows, "long", options),
        fit(cli, rows.pivot(index="date", columns="store", values="sales").reset_index(), "wide", options),
    )
    assert wide.metrics == pytest.approx(long.metrics, rel=1e-3)
    assert wide.result["baseline"] == pytest.approx(long.result["baseline"], rel=1e-5)
    by_column = forecast(cli, "wide").drop(columns="date").to_numpy()
    assert by_column.T.ravel() == pytest.approx(forecast(cli, "long").prediction.to_numpy(), rel=1e-4)
    assert trainer.load("wide").predict("wide.csv")[0].numpy() == pytest.approx(by_column, rel=1e-5)


@pytest.mark.parametrize("model", ["hybrid", "forecaster", "mlp"])
def test_mase_and_the_seasonal_baseline_are_the_textbooks(cli, rng, model):
    rows = stores(rng, {"a": 5, "b": 900} if model != "forecaster" else {"a": 5})
    options = (
        f"model={model} data.horizon=10 data.context=28 data.split_rows=[200,50,50] train.steps=3 data.refit=false"
    )
    run = fit(cli, rows, "shops", options)
    errors = []
    for _, store in rows.groupby("store"):
        sales = store.sales.to_numpy()
        scale = np.abs(sales[7:200] - sales[:193]).mean()
        errors += [(sales[at : at + 10] - np.resize(sales[at - 7 : at], 10)) / scale for at in range(250, 291)]
    assert run.metrics["test/count"] == len(errors)
    assert run.result["baseline"]["test/mase"] == pytest.approx(np.abs(errors).mean(), rel=1e-3)
    assert run.result["baseline_name"] == "the value 7 steps before"
    lost = run.metrics["test/mase"] > run.result["baseline"]["test/mase"]
    assert lost == (model != "hybrid") == ("The model lost to" in cli.jobs[-1].out)


def test_other_columns_inform_the_forecast(cli, rng):
    times, orders = pd.date_range("2023-01-01", periods=2000, freq="h"), rng.normal(50, 10, 2012)
    rows = pd.DataFrame({"time": times, "orders": orders[12:], "sales": orders[:-12]})
    run = fit(cli, rows, "shop", "data.target=sales data.horizon=6 data.context=24 data.refit=false")
    assert run.metrics["test/mse"] < 0.1


def test_columns_that_say_nothing_do_no_harm(cli, rng):
    rows = stores(rng, {"a": 50}).assign(**{name: rng.normal(size=300).cumsum() for name in "bcdefghi"})
    options = "data.target=sales data.refit=false train.steps=100"
    alone = fit(cli, rows[["date", "sales"]], "alone", options).metrics["test/mae"]
    assert fit(cli, rows, "shop", options).metrics["test/mae"] < 1.15 * alone


def test_known_columns_move_the_forecast_and_need_their_future(cli, rng):
    rows = stores(rng, {"a": 20, "b": 900})
    rows["event"] = rng.choice(["", "fair", "strike"], len(rows), p=[0.8, 0.1, 0.1])
    rows.loc[rows.date > DAYS[-5], "event"] = ["", "fair", "", "strike"] * 2
    rows["sales"] *= rows.event.map({"": 1, "fair": 1.5, "strike": 0.6})
    actual = rows[rows.date > DAYS[-5]].sales.tolist()
    fit(cli, rows.assign(sales=rows.sales.where(rows.date <= DAYS[-5])), "shops", "data.target=sales data.known=event")
    assert forecast(cli, "shops").prediction.tolist() == pytest.approx(actual, rel=0.1)
    rows.to_csv("no_future.csv", index=False)
    assert "(store a) gives 0 of the 4 steps ahead" in cli.refused("predict shops no_future.csv")


def test_the_calendar_informs_the_forecast(cli, rng):
    days = pd.date_range("2021-01-01", "2023-02-26")
    rows = pd.DataFrame({"day": days, "paid": 100 + 60 * (days.day == 1) + rng.normal(0, 2, len(days))})
    fit(cli, rows, "pay", "data.horizon=5")
    assert forecast(cli, "pay").prediction.tolist() == pytest.approx([100, 100, 160, 100, 100], abs=8)


def test_absent_rows_are_the_same_gaps_as_blank_cells(cli, rng):
    rows = stores(rng, {"a": 50}).drop(columns="store")
    kept = (rng.random(len(rows)) > 0.15) | rows.date.isin(DAYS[[0, -1]])
    blank = fit(cli, rows.assign(sales=rows.sales.where(kept)), "blank", "train.steps=3")
    assert_equal_runs(fit(cli, rows[kept], "absent", "train.steps=3"), blank)
    assert blank.metrics["test/mae"] < 0.6  # the noise alone makes 0.4


def test_thirty_points_are_forecast_a_year_ahead_like_a_smoother_would(cli, rng):
    months = np.arange(42)
    sales = (100 + 2 * months) * (1 + 0.3 * np.sin(np.pi * months / 6)) + rng.normal(0, 1, 42)
    fit(
        cli,
        pd.DataFrame({"month": pd.date_range("2020-01", periods=30, freq="MS"), "sales": sales[:30]}),
        "shop",
        "data.horizon=12",
    )
    assert forecast(cli, "shop").prediction.tolist() == pytest.approx(sales[30:], rel=0.1)


def test_only_the_refit_sees_the_held_out_values(cli, rng):
    rows, options = stores(rng, {"a": 5, "b": 900}), "data.horizon=7 train.steps=6 model.learning=1"
    run = fit(cli, rows, "shops", options)
    assert run.result["refitted"] and "refitted on all the data" in cli.jobs[-1].out
    changed = fit(cli, rows.assign(sales=rows.sales * (1 + 9 * (rows.date >= DAYS[210]))), "changed", options)
    torch.testing.assert_close(changed.weights(), run.weights(), rtol=0, atol=0)

    cli("eval shops out=scores.json")
    assert json.loads(Path("scores.json").read_text())["test/mase"] == pytest.approx(run.metrics["test/mase"])
    final, scored = forecast(cli, "shops").prediction, forecast(cli, "shops", options="checkpoint=best").prediction
    assert trainer.load("shops").predict("shops.csv").flatten().tolist() == pytest.approx(final.tolist())
    assert final.tolist() != pytest.approx(scored.tolist(), rel=1e-5)


def test_a_run_that_is_stopped_in_its_refit_resumes_to_the_same_weights(cli, rng):
    options = "data.horizon=7 train.steps=40 train.eval_every=40 checkpoint.every_steps=15"
    whole = fit(cli, stores(rng, {"a": 5, "b": 900}), "shops", options)
    job = cli.start("fit config=series data.path=shops.csv run.dir=stopped", options)
    job.until(lambda: any(Path("stopped").glob("checkpoints/.refit-*/checkpoints/step-*"))).signal(15).wait(143)
    assert Run("stopped").result["status"] == "paused"
    cli("resume stopped")
    assert_equal_runs(Run("stopped"), whole)
    first, second = (Path(name, "checkpoints/refit-00000040.safetensors").read_bytes() for name in ("shops", "stopped"))
    assert first == second and not list(Path("stopped").glob("checkpoints/.refit-*"))


def test_what_cannot_be_forecast_is_refused_with_the_key_that_settles_it(cli, rng):
    rows = stores(rng, {"a": 5, "b": 900})
    rows.to_csv("shops.csv", index=False)
    rows.assign(date=rows.date.mask(rows.date == DAYS[0], pd.Timestamp("1800-01-01"))).to_csv("stray.csv", index=False)
    for options, expected in {
        "data.ignore=store": "data.id",
        "data.frequency=sometimes": "data.frequency=sometimes",
        "data.time=store": "store does not hold times",
        "data.target=sales data.known=store model=mlp": "data.known needs",
        "model=mlp data.horizon=200 data.context=50": "too few",
        "task.loss=PoissonNLLLoss": "own units",
        "data.path=stray.csv": "runs from 1800-01-01",
    }.items():
        assert expected in cli.refused("fit config=series data.path=shops.csv", options)
