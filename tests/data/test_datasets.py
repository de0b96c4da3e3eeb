"""What a user's dataset may be and do: guarantees U1, U4, L2 and L5, and files that change."""

import os
import re
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from harness import assert_close_runs, assert_equal_runs, seen

import trainer
from trainer.data.loading import stalls
from trainer.data.streams import pmap

RECORDED = "config=own.yaml model._target_=nets.Recorder"


def own(name):
    return f"data.train._target_=awkward.{name}"


def first_features(name="seen"):
    return [value for step in seen(".", name) for value in step]


def write_records():
    Path("records.bin").write_text("".join(f"{index:100}" for index in range(48)))
    with zipfile.ZipFile("records.zip", "w") as archive:
        for index in range(48):
            archive.writestr(str(index), f"{index:20000}")
    with closing(sqlite3.connect("records.db")) as database, database:
        database.execute("create table records (value)")
        database.executemany("insert into records values (?)", [[index] for index in range(48)])


@pytest.mark.parametrize("kind", ["bin", "zip", "db"])
def test_a_handle_opened_on_first_use_is_opened_by_each_worker_and_not_by_the_trainer(cli, kind):
    write_records()
    job = cli("fit", RECORDED, own("Records"), f"data.train.kind={kind} data.workers=2 data.val_fraction=0.25")
    assert len(set(first_features())) == 36
    assert str(job.pid) not in Path("opened.txt").read_text().split()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_opened_by_the_constructor_keeps_its_position_in_each_process(cli, workers):
    write_records()
    cli("fit", RECORDED, own("Records"), f"data.train.kind=bin data.train.eager=true data.workers={workers}")
    assert sorted(first_features()) == sorted(2 * list(range(48)))


@pytest.mark.parametrize("kind", ["python", "closure", "transform", "module", "lazy", "unseeded", "stream"])
def test_an_owned_generator_draws_anew_and_alike_with_workers_and_after_a_resume(cli, kind):
    dataset = own("DrawingStream") if kind == "stream" else f"{own('Drawing')} data.train.kind={kind}"
    options = f"{RECORDED} {dataset} train.eval_every=1 {dataset.replace('data.train', 'data.val')}"
    inline = cli.fit("inline", options, "data.workers=0")
    assert len(set(first_features())) == 2 * 24
    paused = cli.fit("paused", options, "data.workers=2 train.stop_at=4", env={"SEEN": "other"})
    cli("resume paused", env={"SEEN": "other"})
    assert_equal_runs(inline, paused)


def test_looking_at_a_dataset_leaves_it_unread(cli):
    cli("fit", RECORDED, own("Counting"))
    assert sorted(first_features()) == list(range(32))


@pytest.mark.parametrize("name", ["Pooled", "Homebound"])
def test_a_dataset_that_cannot_be_forked_is_read_in_the_trainer(cli, name):
    cli("fit", RECORDED, own(name), "train.epochs=1")
    assert sorted(first_features()) == list(range(16))


@pytest.mark.parametrize(("dataset", "is_inline"), [("size=1000000", True), ("size=200 data.train.pause=0.003", False)])
def test_workers_start_for_a_slow_dataset_and_not_for_one_slow_sample(cli, dataset, is_inline):
    job = cli("fit", RECORDED, own("Paced"), f"data.train.{dataset} data.classes=3 train.steps=2")
    assert (set(first_features()) == {job.pid}) == is_inline


def test_workers_send_any_tensor_unchanged_and_without_dev_shm():
    image = torch.arange(24.0).view(1, 2, 3, 4)
    tensors = [image.contiguous(memory_format=torch.channels_last), image[0, :, 1::2], image.bfloat16(), image > 3]
    tensors += [torch.tensor(1j).conj(), torch.empty(0, 3), image.to_sparse(), torch.ones(3).expand(2, 3)]
    tensors += [torch.ones(70_000_000, dtype=torch.uint8)]  # more than Docker's /dev/shm
    with closing(pmap(tensors.__getitem__, range(len(tensors)), workers=2, processes=True)) as results:
        received = [next(results) for _ in tensors]
        used = [*psutil.Process().memory_maps(), *psutil.Process().open_files()]
    assert not [file.path for file in used if file.path.startswith("/dev/shm/torch")]
    torch.testing.assert_close(received, tensors, rtol=0, atol=0)
    assert received[0].stride() == tensors[0].stride()


@pytest.mark.parametrize("kind", [torch.full, np.full])
def test_large_results_stay_intact_however_long_they_are_held(kind):
    held = []
    for number, result in enumerate(pmap(lambda n: kind((300_000,), float(n)), range(30), workers=2, processes=True)):
        held += [(number, result[5:])] * (number % 3 == 0)
    assert all((result == number).all() for number, result in held)


def be_impatient():
    stalls.SECONDS = 0.3


@pytest.mark.parametrize("workers", [0, 1])
def test_a_hung_read_is_named_while_it_hangs(cli, workers):
    Path("hang").touch()
    job = cli.start("fit config=own.yaml", own("Hanging"), f"data.workers={workers}", prepare=be_impatient)
    job.until(lambda: re.search(r"Sample 7 of data.train is still being read[\s\S]*the line that hangs", job.err))
    os.remove("hang")
    job.wait(0)


@pytest.mark.parametrize("kind", ["tensor", "array", "tuple", "dict"])
def test_samples_need_no_target(cli, kind):
    options = f"config=own.yaml {own('unlabelled')} data.train.kind={kind} model._target_=awkward.Keyed"
    run = cli.fit("run", options, "task._target_=awkward.Shrink data.val_fraction=0.2 optim.lr=0.05")
    assert run.record["schema"]["target"] is None and run.metrics["val/count"] == 4
    assert run.losses[-1] < run.losses[0]
    assert "no target" in cli.refused("fit", options)


def test_arrays_need_no_target(cli):
    points = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
    np.save("points.npy", points)
    cli.fit("run", "data.path=points.npy model._target_=awkward.Keyed task._target_=awkward.Shrink train.epochs=1")
    assert "test/loss" in cli("eval run points.npy out=scores.json").out + Path("scores.json").read_text()


@pytest.mark.parametrize("kind", ["list", "numpy", "loader"])
def test_each_ready_batch_is_one_step_and_resumes_exactly(cli, kind):
    options = f"{RECORDED} {own('ready')} data.train.kind={kind} data.batched=true schedule=cosine"
    whole = cli.fit("whole", options)
    steps = seen(".")
    assert sorted(map(len, steps[:6])) == ([1, 4, 4, 4, 4, 4] if kind == "loader" else [1, 2, 3, 4, 5, 6])
    assert sorted(first_features()) == sorted(2 * list(range(21))) and steps[:6] != steps[6:]
    paused = cli.fit("paused", options, "train.stop_at=8 data.workers=1", env={"SEEN": "other"})
    cli("resume paused", env={"SEEN": "other"})
    assert_equal_runs(whole, paused)


@pytest.mark.parametrize("kind", ["list", "loader"])
def test_ready_batches_are_cut_over_replicas_and_micro_batches(cli, kind):
    options = f"config=own.yaml {own('ready')} data.train.kind={kind} data.batched=true optim=sgd optim.lr=0.01"
    options += " data.val._target_=awkward.ready"
    whole = cli.fit("whole", options)
    assert whole.metrics["val/count"] == 21
    assert_close_runs(whole, cli.fit("cut", options, "runner.replicas=2 train.micro_batch_size=2"))


def test_ready_batches_that_cannot_be_cut_train_whole(cli):
    options = f"config=own.yaml {own('graphs')} data.batched=true model._target_=awkward.GraphNet"
    run = cli.fit("run", options, "data.val._target_=awkward.graphs")
    assert (run.result["steps"], run.metrics["val/count"]) == (6, 36)
    assert "first dimension" in cli.refused("fit", options, "train.micro_batch_size=4")


def test_many_integer_labels_are_classes_unless_the_model_or_the_labels_say_otherwise(cli):
    options = f"config=own.yaml {own('many_labels')} data.val_fraction=0.1 train.steps=1"
    assert len(cli.fit("classes", options).weights()["head.bias"]) == 100
    assert "val/rmse" in cli.fit("one_output", options, "model.out_features=1").metrics
    assert "val/rmse" in cli.fit("years", options, "data.train.first=1900").metrics


@pytest.mark.parametrize(("counts", "outputs"), [(False, 100), (True, 1)])
def test_many_integers_in_an_array_are_classes_unless_they_tail_off_like_counts(cli, counts, outputs):
    labels = np.random.default_rng(0).geometric(0.15, 2000) if counts else np.arange(2000) % 100
    np.savez("many.npz", x=np.ones((2000, 2), np.float32), y=labels)
    run = cli.fit("run", "data.path=many.npz model._target_=nets.Mlp train.steps=1")
    assert len(run.weights()["head.bias"]) == outputs


def test_sparse_inputs_train_as_dense_ones_do(cli):
    options = "config=own.yaml model._target_=torch.nn.Linear model.in_features=2 model.out_features=3"
    dense = cli.fit("dense", options, own("lopsided"))
    assert_close_runs(dense, cli.fit("sparse", options, own("sparse"), "train.micro_batch_size=3 data.workers=1"))


def write_samples(count=200):
    for index in range(count):
        Path(f"samples/{index % 2}").mkdir(parents=True, exist_ok=True)
        np.save(f"samples/{index % 2}/{index:03}.npy", np.full(2, 1 + index, np.float32))


FOLDER = f"config=own.yaml {own('Folder')} data.train.root=samples model._target_=awkward.Rewriting train.epochs=1"


def test_a_datasets_folder_counts_among_its_files(cli):
    write_samples()
    cli.fit("run", FOLDER, "train.stop_at=2")
    (
        shutil.copytree("samples", "copy", copy_function=shutil.copy),
        shutil.rmtree("samples"),
        os.rename("copy", "samples"),
    )
    Path("samples/notes.txt").write_text("Neither a copy nor a file beside the data is a change.")
    cli("resume run train.stop_at=4")
    np.save("samples/0/004.npy", np.zeros(2, np.float32))  # not among the 128 samples that are compared
    assert re.search(r"data.train.root .* has changed .*samples", cli.refused("resume run"), re.S)


def test_a_file_that_changes_under_a_dataset_ends_the_run_if_it_is_still_being_read(cli):
    write_samples()
    rewrite = {"REWRITE": "samples/1/007.npy"}
    calm = cli.fit("calm", FOLDER)
    assert_equal_runs(calm, cli.fit("same_content", FOLDER, env=rewrite | {"FACTOR": "1"}))
    assert_equal_runs(calm, cli.fit("in_memory", FOLDER, "data.train.in_memory=true", env=rewrite))
    assert "007.npy changed while" in cli("fit", FOLDER, env=rewrite, status=1).err


def test_an_array_file_that_changes_ends_the_run_and_can_be_put_back(cli):
    os.mkdir("arrays")
    for name, array in np.load("blobs.npz").items():
        np.save(f"arrays/{name}.npy", array)
    options = "data.path=arrays model._target_=awkward.Rewriting data.batch_size=32 train.epochs=3 train.log_every=1"
    calm = cli.fit("calm", options)
    assert "x.npy changed while" in cli("fit run.dir=run", options, env={"REWRITE": "arrays/x.npy"}, status=1).err
    np.save("arrays/x.npy", -np.load("arrays/x.npy"))
    cli("resume run")
    assert_equal_runs(calm, type(calm)("run"))
    assert len(trainer.load("run").predict("arrays/x.npy")) == 250
