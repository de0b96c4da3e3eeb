"""`model=blend`, which `config=table` trains on all but tiny and large tables."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from harness import assert_close_runs, assert_equal_runs
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error

import trainer
from trainer.models.blend import kernel
from trainer.models.blend.likelihood import Likelihood, TrainingRows
from trainer.models.blend.model import Blend
from trainer.models.blend.trees import Trees, fit_trees
from trainer.schema import Field, Schema

TABLE = "config=table data.path=t.csv data.target=y"
BRIEF = f"{TABLE} model.width=8 train.steps=20"
VALUES = Field((), (), "float32", columns=("y",), mean=(0.0,), scale=(1.0,))
SQUARED_ERROR = Likelihood.of(VALUES, has_quantiles=False)


def table(count, seed=0, noise=0.1):
    """A smooth surface with a step in it."""
    random = np.random.default_rng(seed)
    rows = pd.DataFrame(random.uniform(-1, 1, (count, 3)).round(3), columns=["a", "b", "c"])
    return rows.assign(y=np.sin(3 * rows.a) * rows.b + (rows.c > 0.3) + noise * random.normal(size=count))


def training_rows(rows):
    values = torch.tensor(rows.to_numpy(), dtype=torch.float32)
    return TrainingRows(values[:, :3], values[:, 3:], torch.ones(len(rows)))


def test_the_default_beats_boosting_and_is_continued_from_its_weights(cli):
    rows, new = table(400), table(1_000, seed=1)
    rows.to_csv("t.csv", index=False)
    run = cli.fit("run", TABLE, "model.width=16")
    assert run.weights()["networks.head.weight"].shape == (5, 16, 1)
    boosted = HistGradientBoostingRegressor().fit(rows[["a", "b", "c"]], rows.y).predict(new[["a", "b", "c"]])
    predicted = trainer.load("run").predict(new)
    assert root_mean_squared_error(new.y, predicted) < 0.9 * root_mean_squared_error(new.y, boosted)

    table(30, seed=2).to_csv("t.csv", index=False)
    continued = cli.fit("continued", BRIEF, "model.width=16 model.weights=run train.steps=1")
    assert continued.weights()["shares"].argmax() == 0  # only the networks remember the earlier rows


def test_it_resumes_exactly_and_is_the_same_on_sharded_replicas(cli):
    table(260).to_csv("t.csv", index=False)
    whole = cli.fit("whole", BRIEF)
    paused = cli.fit("paused", BRIEF, "train.stop_at=7")
    cli("resume paused")
    assert_equal_runs(whole, paused)
    assert_close_runs(whole, cli.fit("sharded", BRIEF, "runner.replicas=2 runner.strategy=fsdp"), tolerance=1e-3)


def test_weights_count_in_every_part_and_probabilities_are_calibrated(cli):
    random = np.random.default_rng(0)
    rows = table(300).assign(y=random.choice(["no", "yes"], 300))
    rows.assign(weight=np.where(rows.y == "yes", 9, 1)).to_csv("t.csv", index=False)
    cli.fit("run", BRIEF, "data.weights=weight")
    model, vectors = trainer.load("run").model, torch.randn(200, 3)
    for scores in (model.trees(vectors), model.kernel(vectors), model(vectors)[:, 1]):
        assert scores.sigmoid().mean() == pytest.approx(0.9, abs=0.06)
    assert log_loss(np.arange(200) % 10 > 0, model(vectors)[:, 1].sigmoid()) < 0.37  # 0.325 is the least


def test_quantiles_lie_about_the_blended_prediction(cli):
    new = table(1_000, seed=1, noise=0.3)
    table(500, noise=0.3).to_csv("t.csv", index=False)
    cli.fit("run", TABLE, "model.width=16 train.steps=150 task.quantiles=[0.1,0.9]")
    predicted = trainer.load("run").predict_table(new).to_pandas()
    assert 0.7 < new.y.between(predicted["prediction_q0.1"], predicted["prediction_q0.9"]).mean() < 0.9
    assert root_mean_squared_error(new.y, predicted.prediction) < 0.38


def test_settings_that_a_blend_cannot_follow_get_the_plain_ensemble(cli):
    table(260).to_csv("t.csv", index=False)
    for number, keys in enumerate(["task.loss=L1Loss", "model=tabm", "data.split=group:c"]):
        assert "head" in cli.fit(f"run{number}", BRIEF, keys).weights()
    assert "default loss" in cli.refused("fit", BRIEF, "model=blend task.loss=L1Loss")


def test_each_row_trains_all_the_networks_but_one():
    torch.manual_seed(0)
    vector = Field(("features",), (3,), "float32", columns=("a", "b"), bins=((-1.0, 0.0, 1.0), ()))
    model, rows = Blend(Schema({"input": vector}, VALUES), width=8), torch.randn(60, 3)
    for row, fold in zip(rows, model.folds(rows), strict=True):
        model.zero_grad()
        model(row[None]).outputs.sum().backward()
        assert (model.networks.head.bias.grad.flatten() == 0).tolist() == [member == fold for member in range(5)]
    assert set(model.folds(rows).tolist()) == set(range(5))


def test_the_scores_that_set_the_shares_are_those_of_new_rows():
    rows, new = training_rows(table(600, noise=0.3)), training_rows(table(3_000, seed=1, noise=0.3))
    for part, fit in ((Trees(1), fit_trees), (kernel.Kernel(3, 3, 1), kernel.fit_kernel)):
        fitted = fit(rows, 3, SQUARED_ERROR, torch.Generator().manual_seed(0))
        part.load_state_dict(fitted.state)
        on_new = root_mean_squared_error(new.targets, part(new.vectors))
        on_own, held_out = (
            root_mean_squared_error(rows.targets, scores) for scores in (part(rows.vectors), fitted.held_out)
        )
        assert on_own < 0.95 * held_out and on_new < 0.38
        assert held_out == pytest.approx(on_new, rel=0.1)


def test_the_kernel_stores_no_training_row():
    rows = training_rows(table(200))
    state = kernel.fit_kernel(rows, 3, SQUARED_ERROR, torch.Generator().manual_seed(0)).state
    points = kernel._embed(rows.vectors.double(), state["knots"], state["slopes"], state["stretches"])
    to_nearest_row = torch.cdist(state["centres"][0], points).amin(1)
    between_rows = torch.cdist(points, points).topk(2, largest=False).values[:, 1]
    assert to_nearest_row.min() > 1e-3 and to_nearest_row.median() > between_rows.median() / 2


def test_a_kernel_in_cells_predicts_well_and_exports(monkeypatch):
    monkeypatch.setattr(kernel, "_MOST_ROWS_IN_CELL", 100)
    rows, new, model = training_rows(table(301)), training_rows(table(200, seed=1)), kernel.Kernel(3, 3, 1).eval()
    model.load_state_dict(kernel.fit_kernel(rows, 3, SQUARED_ERROR, torch.Generator().manual_seed(0)).state)
    predicted = model(new.vectors)
    assert len(model.centres) == 4 and root_mean_squared_error(new.targets, predicted) < 0.2
    torch.testing.assert_close(torch.cat([model(row[None]) for row in new.vectors]), predicted)
    graph = torch.onnx.export(model, (new.vectors,), input_names=["rows"], verbose=False).model_proto
    [exported] = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"rows": new.vectors.numpy()})
    np.testing.assert_allclose(exported, predicted, atol=1e-5)
