"""`task.quantiles`, for tables and for series."""

import numpy as np
import pandas as pd
import pytest
from harness import assert_close_runs
from sklearn.metrics import mean_pinball_loss

BOTH = "task.quantiles=[0.9,0.1]"


def write_table(path, count, seed):
    """The noise grows with x, and the ten other columns are there to be overfitted."""
    generator = np.random.default_rng(seed)
    rows = pd.DataFrame(generator.random((count, 11)), columns=["x", *"abcdefghij"])
    rows["y"] = 1000 + 50 * rows.x + generator.normal(size=count) * (1 + 10 * rows.x)
    rows.to_csv(path, index=False)
    return rows


def covered(table, actual):
    return ((table["prediction_q0.1"] <= actual) & (actual <= table["prediction_q0.9"])).mean()


def test_a_tables_intervals_cover_their_share_and_widen_with_the_noise(cli):
    write_table("rows.csv", 4000, seed=0)
    new = write_table("new.csv", 4000, seed=1)
    run = cli.fit(
        "run",
        "config=table model=mlp data.path=rows.csv data.test_path=new.csv data.target=y",
        "train.epochs=8 data.batch_size=64",
        BOTH,
    )
    cli("predict run new.csv out=p.csv")
    table = pd.read_csv("p.csv")
    assert list(table) == ["prediction", "prediction_q0.1", "prediction_q0.9"]
    assert 0.75 < covered(table, new.y) < 0.85
    width = table["prediction_q0.9"] - table["prediction_q0.1"]
    assert width[new.x > 0.8].mean() > 2.5 * width[new.x < 0.2].mean()
    pinball = [mean_pinball_loss(new.y, table[f"prediction_q{level}"], alpha=level) for level in (0.1, 0.9)]
    assert run.metrics["test/pinball"] == pytest.approx(np.mean(pinball), rel=1e-3)
    assert run.metrics["test/coverage"] == pytest.approx(covered(table, new.y), abs=1e-3)


def test_a_forecasts_intervals_cover_their_share_and_widen_with_the_horizon(cli):
    generator = np.random.default_rng(0)
    walks = (500 + generator.standard_t(4, (600, 48)).cumsum(1)) * 10 ** generator.uniform(-2, 4, (600, 1))
    rows = pd.DataFrame({"id": np.arange(600).repeat(42), "t": np.tile(np.arange(42), 600), "y": walks[:, :42].ravel()})
    rows.to_csv("walks.csv", index=False)
    cli.fit("run", "config=series data.path=walks.csv data.horizon=6 train.steps=60", BOTH)
    cli("predict run walks.csv out=p.csv")
    table = pd.read_csv("p.csv")
    assert 0.75 < covered(table, walks[:, 42:].ravel()) < 0.85
    width = (table["prediction_q0.9"] - table["prediction_q0.1"]).to_numpy().reshape(600, 6)
    assert np.median(width[:, 5] / width[:, 0]) == pytest.approx(6**0.5, rel=0.25)


def coverage_of_noise(cli, noise, options):
    """Of the last six steps of each row, which the run is not given."""
    count, length = noise[:, :-6].shape
    rows = {"id": np.arange(count).repeat(length), "t": np.tile(np.arange(length), count), "y": noise[:, :-6].ravel()}
    pd.DataFrame(rows).to_csv("noise.csv", index=False)
    cli.fit("run", "config=series data.path=noise.csv data.horizon=6 data.context=24 data.season=1", options, BOTH)
    cli("predict run noise.csv out=p.csv")
    return covered(pd.read_csv("p.csv"), noise[:, -6:].ravel())


def test_a_rough_spell_in_the_held_out_steps_does_not_widen_the_intervals_for_good(cli):
    noise = np.random.default_rng(0).normal(size=(200, 306))
    noise[:, 264:276] *= 5
    assert 0.75 < coverage_of_noise(cli, noise, "data.split_rows=[240,24,36] train.steps=30") < 0.85


def test_a_refitted_model_that_learnt_its_windows_by_heart_still_has_wide_intervals(cli):
    noise = np.random.default_rng(0).normal(size=(40, 66))
    assert coverage_of_noise(cli, noise, "model.learning=1 train.steps=400 train.eval_every=400") > 0.65


def test_quantiles_resume_exactly_and_do_not_depend_on_how_the_batch_is_cut(cli):
    options = "data.path=line.npz train.steps=12 train.eval_every=4 task.quantiles=[0.05,0.5,0.95]"
    whole = cli.assert_resumes_equal(options, stop_at=6)
    assert_close_runs(cli.fit("cut", options, "runner.replicas=2 train.micro_batch_size=7"), whole)


def test_quantiles_that_cannot_be_had_are_refused(cli):
    for options, expected in {
        "task.quantiles=[10,90]": "below 1",
        "task.quantiles=[0.9] model.out_features=1": "quantiles",
        "task.quantiles=[0.9] task=classification": "task.quantiles",
    }.items():
        assert expected in cli.refused("fit data.path=line.npz", options)
