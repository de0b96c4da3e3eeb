"""Runs and sweeps stored by each released format open, predict and resume as they did then. See stored/make.py."""

import json
import tarfile
from pathlib import Path

import pytest
from harness import ROOT, Run, Sweep
from samples import read_csv
from stored.make import RUNS

ARCHIVES = sorted((ROOT / "tests/stored").glob("format-*.tar.gz"))

pytestmark = pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name.partition(".")[0])


@pytest.fixture(autouse=True)
def unpacked(cli, archive):
    with tarfile.open(archive) as stored:
        stored.extractall(filter="data")


def assert_ends_as_it_did(run):
    """Within what another CPU's rounding can make of a few steps."""
    then = json.loads(Path("endings.json").read_text())[str(run.path)]
    assert run.result["status"] == "finished" and [row["step"] for row in run.rows] == list(range(1, 13))
    assert run.metrics == pytest.approx(then, rel=2e-3, abs=1e-4)


def cells(path, number):
    def read(cell):
        try:
            return number(cell)
        except ValueError:
            return cell.removeprefix(str(Path.cwd())).removeprefix("/gone")

    return [{name: read(cell) for name, cell in row.items()} for row in read_csv(path)]


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_predicts_and_resumes(cli, name):
    data = RUNS[name][0]
    if name == "text":
        assert cli("predict runs/text prompt=so temperature=0").out == Path("text.txt").read_text() + "\n"
    else:
        cli(f"predict runs/{name} {data} out=now.csv")
        assert cells("now.csv", float) == cells(f"{name}.csv", lambda cell: pytest.approx(float(cell), 1e-4, 1e-5))
    cli(f"export runs/{name}")
    cli(f"resume runs/{name} data.path={data}")
    assert_ends_as_it_did(Run(f"runs/{name}"))


def test_a_stored_sweep_resumes_in_its_new_place(cli):
    assert "sweep, paused" in cli("runs").out
    cli("resume runs/sweep trust=true")
    sweep = Sweep("runs/sweep")
    assert [row["optim.lr"] for row in sweep.rows] == ["0.1", "0.01"]
    for trial in sweep.trials:
        assert_ends_as_it_did(trial)
    cli("report runs/sweep")
