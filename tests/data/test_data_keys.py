"""Keys that mean the same for every source: `data.weights`, `data.limit`, several validation sets, ignored labels."""

import os
from pathlib import Path

import numpy as np
import pytest
import samples
import torch
from harness import assert_close_runs, seen
from sklearn.utils.class_weight import compute_sample_weight
from torch.nn import functional

import trainer

LINEAR = "model._target_=torch.nn.Linear model.in_features=2 model.out_features=3"
STILL = "optim.lr=0 train.steps=1 train.log_every=1 data.batch_size=999"  # the one logged loss is the final weights'
WHOLE = "data.val_fraction=0 data.test_fraction=0"
RECORDED = "config=own.yaml model._target_=nets.Recorder"
LABELS = np.array([0] * 15 + [1] * 4 + [2])
POINTS = torch.randn(20, 2, generator=torch.Generator().manual_seed(0)).numpy()  # as in awkward.lopsided
CUSTOM = "data=custom data.train._target_=awkward.lopsided"


def mean_loss(run, inputs, labels, weights):
    losses = functional.cross_entropy(trainer.load(run.path)(inputs), torch.as_tensor(labels), reduction="none")
    return pytest.approx(np.average(losses.numpy(), weights=weights), rel=1e-5)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("data.path=lopsided.npz", "balanced"),
        ("data.path=lopsided.npz", "importance"),
        ("data.path=lopsided.npz", "importance.npy"),
        (CUSTOM, "balanced"),
        (CUSTOM, "importance"),
        (CUSTOM, "importance.npy"),
    ],
)
def test_the_training_loss_is_a_weighted_mean(cli, source, name):
    np.savez("lopsided.npz", x=POINTS, y=LABELS, importance=np.arange(20))
    np.save("importance.npy", np.arange(20.0))
    run = cli.fit("run", source, LINEAR, STILL, WHOLE, f"data.weights={name}")
    weights = compute_sample_weight("balanced", LABELS) if name == "balanced" else np.arange(20)
    assert run.losses[0] == mean_loss(run, POINTS, LABELS, weights)


def test_weights_follow_their_samples_over_replicas_and_a_resume_and_stay_out_of_validation(cli):
    np.save("importance.npy", np.arange(20.0))
    options = f"config=own.yaml {CUSTOM} data.val._target_=awkward.lopsided optim=sgd optim.lr=0.1"
    options += " data.weights=importance.npy"
    whole = cli.fit("whole", options)
    assert whole.metrics["val/loss"] == mean_loss(whole, POINTS, LABELS, None)
    cut = cli.fit("cut", options, "train.stop_at=2 train.micro_batch_size=3")
    os.mkdir("elsewhere")
    cli("resume ../cut runner.replicas=2", cwd="elsewhere")
    assert_close_runs(whole, cut)


def test_balanced_weights_for_a_stream_and_for_mixed_up_images(cli):
    options = "config=own.yaml data.train._target_=sets.Stream data.train.size=4"
    run = cli.fit("stream", options, STILL, "data.weights=balanced")
    inputs = np.array([[index, index % 3, index % 5, 1] for index in range(4)], np.float32)
    assert run.losses[0] == mean_loss(run, inputs, [0, 1, 2, 0], [1, 2, 2, 1])
    samples.write_images("photos", 6)
    options = f"config=images data.path=photos data.mixup=0.4 model.channels=[4] {STILL} {WHOLE}"
    assert_close_runs(cli.fit("plain", options), cli.fit("even", options, "data.weights=balanced"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("data.path=line.npz data.weights=balanced", "one class for each sample"),
        ("data.path=blobs.npz data.weights=balance", "Did you mean balanced"),
        ("data.path=blobs.npz data.weights=x", "one number for each of the 250 samples"),
        ("data.path=line.npz data.weights=y", "A weight is 0 or more"),
        ("config=own.yaml data.weights=importance", "an attribute of Points"),
        ("config=own.yaml data.train._target_=sets.Stream data.limit=0.5", "Give a count"),
        ("data.path=blobs.npz +data.val_path.a/b=blobs.npz", "a/b"),
    ],
)
def test_what_cannot_be_done_is_refused(cli, options, expected):
    assert expected in cli.refused("fit", options)


@pytest.mark.parametrize("limit", [20, 0.2])
def test_a_limit_takes_the_same_random_part_of_every_split_each_time(cli, limit):
    np.savez("sorted.npz", x=np.arange(200.0)[:, None], y=np.arange(200) // 50)
    options = f"data.path=sorted.npz model._target_=nets.Recorder data.limit={limit} train.epochs=2"
    metrics = cli.fit("run", options, "data.val_fraction=0.25 data.test_fraction=0.25").metrics
    first, second = seen(".")
    assert len(set(first)) == 20 and set(first) == set(second) and len({row // 50 for row in first}) == 4
    assert metrics["val/count"] == metrics["test/count"] == (20 if limit == 20 else 10)


@pytest.mark.parametrize("stream", ["Stream", "SeekingStream", "Stream data.sharded=true data.workers=2"])
def test_a_limit_takes_the_start_of_a_stream_also_after_a_resume(cli, stream):
    cli.fit("run", RECORDED, f"data.train._target_=sets.{stream} data.limit=20 train.stop_at=2")
    cli("resume run")
    assert sorted(number for step in seen(".") for number in step) == sorted(2 * list(range(20)))


def write_sources():
    """For each kind of data: its options, and a small and a large set."""
    np.savez("few.npz", **{name: array[:30] for name, array in np.load("blobs.npz").items()})
    samples.write_csv("few.csv", samples.people(30)), samples.write_csv("many.csv", samples.people(60))
    samples.write_images("few", 2), samples.write_images("many", 4)
    Path("few.txt").write_text("so fine. " * 20), Path("many.txt").write_text("so fine. " * 40)
    return {
        "arrays": ("data=arrays", "few.npz", "blobs.npz"),
        "table": ("data=table data.target=outcome", "few.csv", "many.csv"),
        "images": ("data=images", "few", "many"),
        "text": ("data=text model=recurrent model.width=4 data.context=4", "few.txt", "many.txt"),
    }


@pytest.mark.parametrize("source", ["arrays", "table", "images", "text", "custom"])
def test_each_of_several_validation_sets_scores_as_it_would_alone(cli, source):
    if source == "custom":
        options, key = "config=own.yaml", "data.val"
        few, many = "{_target_:sets.Points,size:5}", "{_target_:sets.Points,size:9}"
    else:
        (options, few, many), key = write_sources()[source], "data.val_path"
        options += f" data.path={many}"
    both = cli.fit("both", options, f"{key}={{few:{few},many:{many}}} train.steps=2 train.stop_at=1")
    cli("resume both")
    alone = cli.fit("alone", options, f"{key}={many} train.steps=2")
    assert both.rows[-1]["val/many/loss"] == alone.rows[-1]["val/loss"]
    assert both.rows[-1]["val/few/count"] < both.rows[-1]["val/many/count"] == alone.rows[-1]["val/count"]


@pytest.mark.parametrize("source", ["data.path=ignored.npz", "data=custom data.train._target_=awkward.with_ignored"])
@pytest.mark.parametrize(
    "key", ["task.loss={_target_:torch.nn.CrossEntropyLoss,ignore_index:255}", "data.ignore_index=255"]
)
def test_an_ignored_label_is_no_class_and_counts_nowhere(cli, source, key):
    inputs, labels = (
        torch.randn(24, 2, generator=torch.Generator().manual_seed(0)).numpy(),
        np.array([0, 1, 2, 255] * 6),
    )
    np.savez("ignored.npz", x=inputs, y=labels)
    run = cli.fit("run", source, key, "model._target_=nets.Mlp data.weights=balanced", STILL, WHOLE)
    assert len(run.weights()["head.bias"]) == 3
    assert run.losses[0] == mean_loss(run, inputs[labels < 3], labels[labels < 3], None)


def test_a_label_of_zero_that_is_ignored_leaves_the_others_their_numbers(cli):
    np.savez("padded.npz", x=POINTS, y=np.arange(20) % 3)
    run = cli.fit(
        "run", "data.path=padded.npz task.loss={_target_:torch.nn.CrossEntropyLoss,ignore_index:0}", STILL, WHOLE
    )
    counted = np.arange(20) % 3 > 0
    assert run.losses[0] == mean_loss(run, POINTS[counted], (np.arange(20) % 3)[counted], None)
