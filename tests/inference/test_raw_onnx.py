"""`export format=onnx raw=true`, and the check that every export gets."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import samples
from harness import ROOT

TABLES = ROOT.parent / "shared/data/tables"


def run_onnx(graph, table, **reading):
    """The graph's outputs for a CSV file, fed as docs/predicting.md says."""
    cells, inputs = pd.read_csv(table, dtype=str, keep_default_na=False, **reading), {}
    for name, kind in json.loads(Path(graph).with_suffix(".json").read_text())["inputs"].items():
        if kind == "number":
            inputs[name] = pd.to_numeric(cells[name], errors="coerce").to_numpy(np.float32)
        elif kind == "date":
            inputs[name] = (pd.to_datetime(cells[name]) - pd.Timestamp(0)).dt.total_seconds().to_numpy()
        else:
            inputs[name] = cells[name].to_numpy(object)
    session = onnxruntime.InferenceSession(graph)
    return {
        output.name: values for output, values in zip(session.get_outputs(), session.run(None, inputs), strict=True)
    }


def assert_graph_agrees_with_predict(cli, table):
    cli("export run format=onnx raw=true out=m.onnx")
    cli(f"predict run {table} out=p.csv")
    written, outputs = pd.read_csv("p.csv"), run_onnx("m.onnx", table)
    if "probabilities" in outputs:
        np.testing.assert_allclose(outputs["probabilities"], written.filter(like="probability_"), atol=2e-4)
        assert outputs["prediction"].tolist() == written["prediction"].tolist()
    else:
        assert list(outputs) == list(written.filter(like="prediction"))
        np.testing.assert_allclose(np.stack(list(outputs.values()), 1), written[list(outputs)], rtol=2e-3)


@pytest.mark.parametrize("keys", ["data.target=outcome", "data.target=height task.quantiles=[0.1,0.9] model=mlp"])
def test_the_graph_takes_columns_as_the_file_spells_them(cli, keys):
    towns = ["Köln", "ÎLE-de-France", "McCoy", "a", "A", "7", "", *(f"Town {number}" for number in range(40))]
    people = [[*row[:2], towns[index % 47], *row[3:]] for index, row in enumerate(samples.people(400))]
    people[9][4] = -200
    samples.write_csv("t.csv", people)
    fit = f"config=table data.path=t.csv data.missing=[-200,unknown] train.steps=30 optim.lr=0.02 {keys}"
    cli.fit("run", fit, "data.ignore=[note]")
    for row, town in enumerate(["Oslo", "KÖLN", " mccoy", "7.0", "Unknown"]):
        people[row][2] = town
    people[5][1], people[6][1], people[7][5], people[8][4] = None, "2031-05-06", None, 1e9
    samples.write_csv("new.csv", people)
    assert_graph_agrees_with_predict(cli, "new.csv")


@pytest.mark.skipif(not TABLES.exists(), reason="needs ../shared/data")
def test_the_graph_agrees_on_a_real_table(cli):
    table = TABLES / "titanic.csv"
    cli.fit("run", f"config=table data.path={table} data.target=Survived data.ignore=[Name] train.steps=40")
    assert_graph_agrees_with_predict(cli, table)


def test_what_cannot_be_exported_rightly_is_named_and_not_written(cli):
    samples.write_csv("t.csv", samples.people())
    cli.fit("run", "config=table data.path=t.csv data.target=outcome train.steps=1")
    assert "note (text)" in cli.refused("export run format=onnx raw=true out=m.onnx")
    Path("two_faced.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, rows):\n"
        "        return super().forward(rows) + torch.compiler.is_exporting()\n"
    )
    cli.fit("odd", "data.path=blobs.npz model._target_=two_faced.Net train.steps=1")
    assert "differs from the model's by 1" in cli("export odd out=m.pt2", status=1).err
    assert not list(Path().glob("*m.*"))
