"""Arrays and users' datasets, and guarantees L1 to L4."""

import gzip
import hashlib
import os
import re
import struct
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy
import torch
from harness import ROOT, Run, assert_close_runs, assert_equal_runs, seen
from hypothesis import given
from hypothesis import strategies as st

import trainer
from trainer.data.splitting import Holdout

RECORDED = "config=own.yaml model._target_=nets.Recorder"


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("source", ["Points", "Stream", "Stream data.sharded=true"])
def test_each_sample_is_seen_once_per_epoch(cli, source, workers):
    run = cli.fit("run", RECORDED, f"data.workers={workers} data.train._target_=sets.{source}")
    epochs = {1: [], 2: []}
    for row, ids in zip(run.rows, seen("."), strict=True):
        epochs[row["epoch"]] += ids
    assert sorted(epochs[1]) == sorted(epochs[2]) == list(range(37))
    assert (epochs[1] != epochs[2]) == (source == "Points")


def test_a_stream_with_no_length_needs_steps_for_a_schedule(cli):
    options = "config=own.yaml data.train._target_=sets.Stream schedule=cosine"
    assert "train.steps" in cli.refused("fit", options)
    assert cli.fit("run", options, "train.steps=12").rows[-1]["epoch"] == 3


@pytest.mark.parametrize("source", ["Points", "Stream"])
def test_random_draws_do_not_depend_on_workers_and_never_repeat(cli, source):
    options = f"{RECORDED} data.train._target_=sets.{source} data.train.noisy=true model.dropout=0.3"
    runs = [cli.fit(f"run{n}", options, f"data.workers={n}", env={"SEEN": f"seen{n}"}) for n in (0, 1, 3)]
    assert_equal_runs(runs[0], runs[1])
    assert_equal_runs(runs[0], runs[2])
    assert len({draw for step in seen(".", "seen3") for draw in step}) == 2 * 37


@pytest.mark.parametrize(
    ("trouble", "workers", "status", "expected"),
    [
        ("raise", 0, 1, r"Sample 301 .*unreadable sample[\s\S]*sets.py"),
        ("raise", 2, 1, r"Sample 301 .*unreadable sample[\s\S]*sets.py"),
        ("die", 2, 1, r"worker \(pid"),
        ("short", 0, 2, r"Sample 301 .*\[3\].*features=4"),
    ],
)
def test_a_bad_sample_or_dead_worker_ends_the_run_by_name(cli, trouble, workers, status, expected):
    options = f"data.train.size=999 data.train.trouble={trouble} data.workers={workers} data.classes=3"
    job = cli("fit config=own.yaml", options, status=status)
    assert re.search(expected, job.err), job.err
    assert job.family() == []


def test_memory_and_open_files_stay_flat_over_epochs(cli):
    run = Run("run")
    job = cli.start("fit config=own.yaml run.dir=run data.workers=2 train.epochs=999 train.log_every=99")
    process, readings = psutil.Process(job.pid), []
    for epochs in (5, 35):
        job.until(lambda: len(run.rows) >= epochs)  # noqa: B023
        readings.append((process.memory_info().rss, process.num_fds()))
    assert readings[1][0] - readings[0][0] < 10e6 and readings[1][1] - readings[0][1] < 30


@pytest.mark.parametrize(("size", "batch"), [(1, 8), (2, 1), (9, 8), (9, 1000)])
def test_any_size_trains_with_any_batch_size(cli, size, batch):
    validation = f"data.val={{_target_:sets.Points,size:{size}}} data.classes=3"
    run = cli.fit("run", RECORDED, f"data.train.size={size} data.batch_size={batch} model.norm=true", validation)
    assert sum(map(len, seen("."))) == 2 * size and run.metrics["val/count"] == size


@pytest.mark.parametrize("size", [1, 2, 5])
def test_tiny_arrays_train(cli, size):
    np.savez("tiny.npz", x=np.ones((size, 1, 3, 3), np.uint8), y=np.arange(size) / 3)
    assert cli.fit("run", "data.path=tiny.npz model=cnn train.epochs=2").result["steps"] == 2


@pytest.mark.parametrize("pooled", ["true", "false"])
def test_variable_lengths_are_padded_masked_and_counted(cli, pooled):
    options = f"config=own.yaml model._target_=nets.Tagger model.pooled={pooled} data.train._target_=sets.Sentences "
    options += f"data.train.pooled={pooled} data.val_fraction=0.3"
    whole = cli.fit("whole", options)
    assert_close_runs(whole, cli.fit("single", options, "train.micro_batch_size=1"))
    model = trainer.load("whole")
    together, alone = model({"tokens": [[1, 2], [3, 4, 5, 6]]}), model({"tokens": [[1, 2]]})
    torch.testing.assert_close(together[0, :2], alone[0, :2])


def test_tuple_and_dict_inputs_and_named_labels(cli):
    options = "config=own.yaml model._target_=nets.TwoInputs data.train._target_=sets.Pairs optim.lr=0.1"
    assert_equal_runs(cli.fit("tuple", options), cli.fit("dict", options, "data.train.named=true"))
    assert trainer.load("dict").predict({"left": np.ones((1, 3)), "right": np.arange(5.0)[None] * 2}) in (["b"], ["c"])


def test_a_collate_function_is_used(cli):
    cli.fit("run", RECORDED, "data.collate=sets.doubling_collate train.epochs=1")
    assert sorted(id_ for step in seen(".") for id_ in step) == list(range(0, 74, 2))


def write_idx(path, array):
    content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
    Path(path).write_bytes(gzip.compress(content) if path.endswith(".gz") else content)


def test_every_array_format_gives_the_same_run(cli):
    generator = np.random.default_rng(0)
    x, y = generator.integers(0, 256, (90, 1, 6, 6), np.uint8), (np.arange(90) % 3).astype(np.uint8)
    for folder in ("npy", "idx", "shards"):
        os.mkdir(folder)
    np.savez("plain.npz", x=x, y=y)
    np.savez_compressed("keras.npz", X_train=x, Y_train=y[:, None])
    np.savez("named.npz", pixels=(x / np.float32(255)).astype(">f8"), digit=np.eye(3)[y])
    np.savez("words.npz", x=np.asfortranarray(x), y=np.array(["a", "b", "c"])[y])
    np.savez("from_one.npz", x, y + 1.0)
    safetensors.numpy.save_file({"x": x, "y": y}, "plain.safetensors")
    np.save("npy/x.npy", x), np.save("npy/y.npy", y)
    write_idx("idx/train-images-idx3-ubyte.gz", x[:, 0]), write_idx("idx/train-labels.idx1-ubyte", y)
    for shard in range(10, 0, -1):
        np.savez(f"shards/part-{shard}.npz", x=x[9 * shard - 9 : 9 * shard], y=y[9 * shard - 9 : 9 * shard])
    first = cli.fit("first", "config=blobs.yaml data.path=plain.npz")
    others = [
        "keras.npz",
        "words.npz",
        "from_one.npz",
        "plain.safetensors",
        "npy",
        "[npy/x.npy,npy/y.npy]",
        "idx",
        "shards/*.npz",
    ]
    for index, path in enumerate([*others, "named.npz data.input=pixels data.target=digit"]):
        assert_equal_runs(first, cli.fit(f"run{index}", f"config=blobs.yaml data.path={path}"))
    assert set(trainer.load("run1").predict(x)) <= {"a", "b", "c"}
    assert set(trainer.load("run2").predict(x[:, 0])) <= {1, 2, 3}


def test_whole_numbers_are_counts_or_tokens_as_the_model_takes_them(cli):
    x, y = np.arange(400, dtype=np.uint8).reshape(100, 4) % 7, np.arange(100) % 3
    np.savez("ints.npz", x=x, y=y)
    np.savez("floats.npz", x=x.astype(float), y=y)
    assert_equal_runs(*(cli.fit(name, f"config=blobs.yaml data.path={name}.npz") for name in ("ints", "floats")))
    tokens = cli.fit("tokens", "config=blobs.yaml data.path=ints.npz model._target_=nets.Tagger model.pooled=true")
    assert tokens.weights()["embedding.weight"].shape == (7, 8)


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"a": [1], "b": [1]}, "data.input"),
        ({"x": np.ones((3, 8)), "y": [0, 1]}, "input has 3, target has 2"),
        ({"x": np.ones((0, 8)), "y": []}, "at least one"),
        ({"x": np.r_[np.ones((2, 8)), [[np.nan] * 8]], "y": [0, 1, 2]}, "nan in row 2"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "pickled"),
        ({"x": np.ones((2, 8)), "y": [0, 7]}, "lacks: 7"),
        (None, "Cannot read"),
    ],
)
def test_bad_arrays_are_refused_by_cause(cli, arrays, expected):
    np.savez("bad.npz", **arrays) if arrays else Path("bad.npz").write_text("not a zip")
    message = cli.refused("fit config=blobs.yaml data.val_path=bad.npz")
    assert expected in message and "bad.npz" in message


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.floats(0, 0.45), st.floats(0, 0.45), st.integers(0, 9))
def test_splits_are_disjoint_stratified_and_leave_every_class_in_training(counts, val, test, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    rows = Holdout(val, test, None, seed).random(len(labels), labels.__getitem__)
    assert sorted(np.concatenate(list(rows.values()))) == list(range(len(labels)))
    assert set(labels[rows["train"]]) == set(labels)
    if min(counts) >= 10 and "test" in rows:
        assert np.abs(np.bincount(labels[rows["test"]], minlength=len(counts)) - test * np.array(counts)).max() <= 2


def test_the_packaged_mnist_is_the_original():
    folder = ROOT / "trainer/data/mnist_files"
    listed = re.findall(r"(\w{64})  (\S+)", (folder / "README.md").read_text())
    assert len(listed) == 4
    for digest, name in listed:
        assert hashlib.sha256(gzip.decompress((folder / f"{name}.gz").read_bytes())).hexdigest() == digest


def test_mnist_reaches_its_accuracy(cli):
    metrics = cli.fit("run", "config=mnist").metrics
    assert (metrics["val/count"], metrics["test/count"]) == (5_000, 10_000)
    assert metrics["test/accuracy"] >= 0.993
