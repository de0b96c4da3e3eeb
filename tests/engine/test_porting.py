"""What people meet when they bring a script of their own."""

import importlib
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import Run, assert_equal_runs, seen
from samples import read_csv

import trainer

PORTED = (
    "data=custom data.train._target_=ported.Messages data.train.transform._target_=ported.doubled "
    "data.val_fraction=0.3 data.collate=ported.pad data.batch_size=8 model._target_=ported.Net "
    "task.metrics=[accuracy,ported.hits] train.epochs=1"
)
STEP_LR = "config=blobs.yaml schedule._target_=torch.optim.lr_scheduler.StepLR schedule.step_size=1 schedule.gamma=0.5"


def test_a_script_with_its_own_padding_transform_and_metric_trains_and_predicts(cli):
    run = cli.fit("run", PORTED)
    assert run.metrics["val/hits"] == pytest.approx(run.metrics["val/accuracy"])
    trained, ported = trainer.load(run.path), importlib.import_module("ported")
    messages = ported.Messages(5, ported.doubled)
    inputs, _ = ported.pad([messages[index] for index in range(5)])
    expected = trained.model(**inputs).detach()
    torch.testing.assert_close(trained(messages), expected)
    np.savez("new.npz", **inputs)
    cli("predict run new.npz out=new.csv")
    assert [float(row["probability_1"]) for row in read_csv("new.csv")] == pytest.approx(expected.sigmoid().tolist())
    assert "data.test._target_" in cli.refused("eval run own.yaml")


def test_padded_arrays_are_predicted_with_their_mask_and_not_without(cli):
    data = "config=own.yaml data.train._target_=sets.Sentences data.train.pooled=true"
    trained = trainer.load(cli.fit("run", data, "model._target_=nets.Tagger model.pooled=true").path)
    tokens = np.array([[1, 2, 3], [4, 0, 0]])
    expected = trained({"tokens": [[1, 2, 3], [4]]})
    torch.testing.assert_close(expected[1:], trained({"tokens": [[4]]}))
    torch.testing.assert_close(trained({"tokens": tokens, "mask": tokens > 0}), expected)
    np.savez("masked.npz", tokens=tokens, mask=tokens > 0)
    cli("predict run masked.npz out=masked.csv")
    probabilities = [float(row["probability_0"]) for row in read_csv("masked.csv")]
    assert probabilities == pytest.approx(expected.softmax(1)[:, 0].tolist())
    np.savez("bare.npz", tokens=tokens, y=[0, 1])
    for verb in ("predict", "eval"):
        assert "may be padding" in cli.refused(verb, "run bare.npz")


@pytest.mark.parametrize("replicas", [1, 2])
def test_drop_last_ends_each_epoch_at_its_last_full_batch(cli, replicas):
    options = f"config=own.yaml model._target_=nets.Recorder data.drop_last=true runner.replicas={replicas}"
    run = cli.fit("run", options, "schedule=linear")
    steps = seen(".")
    assert [len(ids) for ids in steps] == [8] * 8  # of 37 samples
    epochs = [{sample for ids in steps[start : start + 4] for sample in ids} for start in (0, 4)]
    assert len(epochs[0]) == len(epochs[1]) == 32 and epochs[0] != epochs[1]
    assert [row["epoch"] for row in run.rows] == [1] * 4 + [2] * 4
    assert run.rows[-1]["lr"] == pytest.approx(1e-3 / 8)
    resumed = cli.fit("resumed", options, "schedule=linear train.stop_at=3")
    cli("resume resumed")
    assert_equal_runs(run, resumed)


def test_drop_last_is_refused_where_it_cannot_work_and_offered_where_it_would(cli):
    assert "none of the 37" in cli.refused("fit config=own.yaml data.drop_last=true data.batch_size=40")
    assert "count" in cli.refused("fit config=own.yaml data.drop_last=true data.train._target_=sets.Stream")
    failure = cli("fit config=own.yaml model._target_=ported.NotOfOne data.batch_size=6", status=1).err
    assert "data.drop_last=true" in failure and "ported.py" in failure and "module.py" not in failure


def test_a_graph_network_trains_on_a_ready_batch_that_cannot_be_cut_down(cli):
    options = "data=custom data.train._target_=ported.graph data.batched=true model._target_=ported.GraphNet optim=sgd"
    job = cli("fit", options, "optim.lr=0.5 train.epochs=3 run.dir=run")
    assert "1 train batch" in job.out and "batches of 64" not in job.out
    ported = runpy.run_path("ported.py")
    torch.manual_seed(0)
    model, ((inputs, labels),) = ported["GraphNet"](), ported["graph"]()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(*inputs), labels).backward()
        optimizer.step()
    torch.testing.assert_close(Run("run").weights(), model.state_dict())
    assert "does not fit" in cli.refused("fit", options, "train.micro_batch_size=70")


def test_a_torch_scheduler_must_say_what_it_counts(cli):
    assert "schedule.interval" in cli.refused("fit", STEP_LR)
    rates = {row["lr"] for row in cli.fit("run", STEP_LR, "schedule.interval=epoch").rows}
    assert rates == {0.01, 0.005, 0.0025}
    plateau = "config=blobs.yaml schedule._target_=torch.optim.lr_scheduler.ReduceLROnPlateau schedule.mode=max"
    assert "train.monitor" in cli.refused("check", plateau)


def test_a_module_that_parses_arguments_as_it_is_imported_is_named(cli):
    Path("script.py").write_text("import argparse\nargparse.ArgumentParser().parse_args()")
    assert "script exits when it is imported" in cli.refused("check config=blobs.yaml model._target_=script.Net")
