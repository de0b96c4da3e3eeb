"""A sweep is the same sweep only if everything that can change its results is the same."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import Sweep
from safetensors.torch import save_file

COMMON = "model._target_=parts.Net train.steps=2 sweep.parallel=1 sweep.time_limit=0"  # no trial starts
PARTS = """
import os, numpy, torch

class Net(torch.nn.Linear):
    def __init__(self, note=None):
        super().__init__(8, 3)
        if "REWRITE" in os.environ and os.path.exists("one/trials/0000"):
            numpy.savez("blobs.npz", x=numpy.zeros((250, 8), "float32"), y=numpy.arange(250) % 3)
"""


@pytest.fixture(autouse=True)
def parts(cli):
    Path("parts.py").write_text(PARTS)
    for name in ("a1", "a2", "b1", "b2"):
        shutil.copy("blobs.npz", f"{name}.npz")
    write_weights("start.safetensors", 1)
    Path("paths.yaml").write_text("letter: a\nnumber: 1\ndata: {path: '${letter}${number}.npz'}")


def write_weights(name, sign):
    save_file({"weight": sign * torch.eye(3, 8), "bias": torch.zeros(3)}, name)


def study(folder):
    """Sweeps in one database are joined by this name."""
    return json.loads(Path(folder, "sweep.json").read_text())["study"]


def flip(name):
    x, y = np.load(name).values()
    np.savez(name, x=-x, y=y)


CHANGES = {
    "the second file": ("data.path=choice(a1.npz,a2.npz)", lambda: flip("a2.npz"), "a2.npz"),
    "a file that two keys choose": ("config=paths.yaml letter=a,b number=1,2", lambda: flip("b2.npz"), "b2.npz"),
    "starting weights": (
        "data.path=blobs.npz seed=0,1 model.weights=start.safetensors",
        lambda: write_weights("start.safetensors", -1),
        "model.weights",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_inputs_make_another_sweep_and_stop_this_one(cli, change):
    words, alter, named = CHANGES[change]
    cli("sweep", COMMON, words, "run.dir=one")
    alter()
    assert named in cli.refused("resume one")
    cli("sweep", COMMON, words, "run.dir=two")
    assert study("two") != study("one")


def test_the_same_sweep_is_joined_from_other_paths_at_another_time_but_not_with_other_code(cli):
    words = "model.note=${now:%H%M%S%f}-${hydra:runtime.output_dir} model.weights=start.safetensors"
    cli("sweep", COMMON, words, "data.path=choice(a1.npz,a2.npz) run.dir=one")
    cli("sweep", COMMON, words, "data.path=choice(b1.npz,b2.npz) run.dir=two data.workers=0")
    assert study("two") == study("one")
    Path("parts.py").write_text(PARTS + "\nSCALE = 2")
    assert "Your module parts has changed" in cli("resume one").out
    cli("sweep", COMMON, words, "data.path=choice(a1.npz,a2.npz) run.dir=three")
    assert study("three") != study("one")


def test_a_teacher_that_has_trained_on_is_another_teacher(cli):
    cli.fit("teacher", "config=blobs.yaml model=mlp train.steps=2")
    cli("sweep", COMMON, "data.path=blobs.npz task=distillation task.teacher=teacher seed=0,1 run.dir=one")
    Path("elsewhere").mkdir()
    cli("resume ../one", cwd="elsewhere")
    cli("resume teacher train.steps=40")
    assert "task.teacher" in cli.refused("resume one")


def test_a_key_from_the_environment_cannot_change_between_trials(cli):
    words = "data.path=blobs.npz optim.lr='${oc.decode:${oc.env:RATE}}' seed=0,1 run.dir=one"
    cli("sweep", COMMON, words, env={"RATE": "0.1"})
    assert "optim.lr was 0.1, and is 0.2" in cli.refused("resume one", env={"RATE": "0.2"})


def test_data_that_changes_under_a_sweep_stops_it(cli):
    words = "data.path=blobs.npz seed=0,1,2 run.dir=one sweep.time_limit=null"
    job = cli("sweep", COMMON, words, env={"REWRITE": "1"}, status=1)
    assert "blobs.npz changed while the sweep ran" in job.err and len(Sweep("one").trials) == 2
