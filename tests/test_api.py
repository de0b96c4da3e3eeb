"""`trainer.fit` and `trainer.load`."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import Run, assert_equal_runs
from project import nets

import trainer


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def test_fit_equals_the_command_and_leaves_the_process_as_it_was(cli, capsys):
    handler = signal.getsignal(signal.SIGINT)
    result = trainer.fit("blobs.yaml", "optim.lr=0.05", model={"_target_": nets.Mlp, "hidden": 4}, quiet=True)
    assert capsys.readouterr().out == "" and signal.getsignal(signal.SIGINT) is handler
    assert torch.tensor(1e-40) > 0
    assert (result.status, result.metrics) == ("finished", Run(result.dir).metrics)
    assert_equal_runs(Run(result.dir), cli.fit("run", "config=blobs.yaml optim.lr=0.05 model.hidden=4"))


def test_fit_takes_a_dict_and_raises_refusals(cli):
    config = {"data": {"path": Path("blobs.npz")}, "model": nets.make_mlp, "optim": "sgd", "train.steps": np.int64(3)}
    assert trainer.fit(config, quiet=True).steps == 3
    with pytest.raises(trainer.Refused, match=r"train\.epochs"):
        trainer.fit(config, train={"epoch": 1})
    with pytest.raises(trainer.Refused, match="top level"):
        trainer.fit(config, model=nets.Mlp(8, 3))


def test_load_needs_no_training_data_and_predicts_as_the_run_scored(cli):
    run = cli.fit("run", "config=blobs.yaml data.test_path=blobs.npz model.dropout=0.5")
    x, y = np.load("blobs.npz").values()
    os.remove("blobs.npz")
    model = trainer.load(run.path)
    assert np.mean(np.array(model.predict(x)) == y) == run.metrics["test/accuracy"]
    assert trainer.load(run.path, checkpoint="last").step == 45
    with pytest.raises(trainer.Refused, match=r"training data is float32 \[8\]"):
        model.predict(x[:, :3])


def test_two_runs_may_each_have_a_module_of_the_same_name(cli):
    for width in (2, 5):
        os.mkdir(f"p{width}")
        source = f"from torch import nn\nnet = lambda: nn.Sequential(nn.Linear(8, {width}), nn.Linear({width}, 3))"
        Path(f"p{width}/mine.py").write_text(source)
        cli("fit data.path=../blobs.npz model._target_=mine.net train.steps=1 run.dir=run", cwd=f"p{width}")
    assert [trainer.load(f"p{width}/run").model[0].out_features for width in (2, 5)] == [2, 5]
