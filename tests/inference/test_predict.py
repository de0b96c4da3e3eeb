"""What `predict` takes, from Python and from files, and that a sample's prediction owes nothing to its neighbours."""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import read_csv, write_images

import trainer
from trainer.report import predictions


def test_arrays_in_memory_are_held_to_the_rules_of_files(cli):
    x, y = np.load("blobs.npz").values()
    pixels = np.random.default_rng(0).integers(0, 256, (250, 4, 4), np.uint8)
    for name, inputs in (("pixels", pixels), ("floats", pixels / 255), ("tokens", pixels[:, 0] % 7)):
        np.savez(f"{name}.npz", x=inputs, y=y)
        model = "model._target_=nets.Tagger model.pooled=true" if name == "tokens" else ""
        cli.fit(name, f"config=blobs.yaml data.path={name}.npz train.steps=1", model)
    refused = [
        ("floats", pixels, "is uint8 .* training data is float32"),
        ("floats", np.where(pixels > 250, np.nan, pixels / 255), "holds nan in row"),
        ("floats", x, r"\[8\] for each sample"),
        ("floats", pixels[:0] / 255, "must hold numbers"),
        ("pixels", pixels / 255, "uint8 images"),
        ("pixels", pixels.astype(int) + 200, "uint8 images"),
        ("tokens", pixels[:, 0] % 7 / 2, "training data is int64"),
        ("tokens", [[1, 2, 3, 4], [1, 2]], "differ in length"),
    ]
    for name, inputs, message in refused:
        with pytest.raises(trainer.Refused, match=message):
            trainer.load(name).predict(inputs)
    trained = trainer.load("pixels")
    expected = trained.model(torch.tensor(pixels) / 255).detach()
    for inputs in (pixels, torch.tensor(pixels)[:, None], pixels.tolist(), {"images": pixels}):
        torch.testing.assert_close(trained(inputs), expected)


def test_a_mapped_array_keeps_the_changes_that_were_made_in_memory(cli):
    trained = trainer.load(cli.fit("run", "config=blobs.yaml train.steps=1").path)
    np.save("x.npy", np.ones((9, 8), np.float32))
    mapped = np.load("x.npy", mmap_mode="c")
    mapped *= 2
    torch.testing.assert_close(trained(mapped), trained.model(torch.full((9, 8), 2.0)).detach())
    assert (mapped == 2).all()


@pytest.mark.parametrize("flatten", ["flatten(1)", "view(len(images), -1)"])
def test_images_go_channels_last_only_where_the_model_takes_that(cli, flatten):
    Path(f"net_{flatten[:4]}.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Conv2d):\n"
        "    def __init__(self): super().__init__(3, 3, 3)\n"
        f"    def forward(self, images): return super().forward(images).{flatten}[:, :3]\n"
    )
    images = torch.rand(30, 3, 5, 5)
    np.savez("images.npz", x=images, y=np.arange(30) % 3)
    fit = f"data.path=images.npz model._target_=net_{flatten[:4]}.Net train.steps=1 train.micro_batch_size=2"
    trained = trainer.load(cli.fit("run", fit).path)
    expected, sizes = trained.model(images).detach(), []
    trained.model.register_forward_hook(lambda model, inputs, output: sizes.append(len(output)))
    torch.testing.assert_close(trained(images), expected)
    assert trained.model.weight.is_contiguous() and sizes == [8, 8, 8, 6]


def test_every_file_is_predicted_whatever_split_its_name_speaks_of(cli):
    cli.fit("run", "config=blobs.yaml")
    x = np.load("blobs.npz")["x"]
    for name, rows in (("train", x[:5]), ("new", x[5:7]), ("test", x[7:20])):
        np.savez(f"{name}.npz", x=rows)
    trained = trainer.load("run")
    torch.testing.assert_close(trained(["train.npz", "new.npz", "test.npz"]), trained(x[:20]))
    np.savez("both.npz", x_train=x[:5], x_test=x[5:7])
    assert "named for train" in cli("predict run both.npz out=p.csv").out and len(read_csv("p.csv")) == 2


def test_padding_gets_no_labels(cli):
    options = "config=own.yaml model._target_=nets.Tagger data.train._target_=sets.Sentences data.batch_size=2"
    trained = trainer.load(cli.fit("run", options, "train.steps=3").path)
    dataset = importlib.import_module("sets").Sentences()
    sentences = [dataset[index][0]["tokens"] for index in range(len(dataset))]
    alone = [trained.model(torch.tensor([tokens]))[0].argmax(1).tolist() for tokens in sentences]
    assert trained.predict({"tokens": sentences}) == trained.predict(dataset) == alone
    assert trained.predict_table(dataset)["prediction"].to_pylist() == alone
    assert trained(dataset).shape == (37, 11, 3)


def test_images_are_predicted_from_a_list_of_names_of_any_spelling(cli):
    write_images("photos", 5)
    trained = trainer.load(cli.fit("run", "data=images data.path=photos train.steps=1").path)
    torch.testing.assert_close(trained(["photos/green/0.png", "photos/green/1.png"]), trained("photos/green")[:2])
    shutil.copy("photos/red/0.png", b"photos/red/caf\xe9.png")
    cli("predict run photos/red out=p.csv")
    assert read_csv("p.csv")[-1]["path"].endswith("caf\\xe9.png")


def test_a_student_reads_its_teacher_as_the_teachers_task_does_and_predicts_without_it(cli):
    Path("sure.py").write_text("from torch import nn\ndef net(): return nn.Sequential(nn.Linear(8, 1), nn.Sigmoid())")
    x, y = np.load("blobs.npz").values()
    np.savez("two.npz", x=x, y=y % 2)
    data = "data.path=two.npz data.val_fraction=0 data.test_fraction=0 data.batch_size=250 optim=sgd"
    cli.fit("teacher", data, "model._target_=sure.net task=classification task.loss=BCELoss train.steps=2")
    student = [
        data,
        "task=distillation task.teacher=teacher task.alpha=1 task.temperature=1 optim.lr=0 train.log_every=1",
    ]
    run = cli.fit("run", *student, "train.steps=3 train.stop_at=1")
    taught = torch.tensor(trainer.load("teacher").predict_table(x).to_pandas().to_numpy()[:, 1:])
    cli("resume teacher train.steps=4")
    assert "task.teacher has changed" in cli.refused("resume run")
    shutil.rmtree("teacher")
    divergence = torch.nn.functional.kl_div(trainer.load("run")(x).log_softmax(1), taught, reduction="batchmean")
    assert run.losses[0] == pytest.approx(divergence.item(), rel=1e-4)


def test_written_predictions_are_valid_json_and_a_kept_column_may_change_its_type(tmp_path):
    pieces = [{"id": [1], "prediction": np.float32([np.nan])}, {"id": ["x"], "prediction": np.float32([2])}]
    for suffix in (".jsonl", ".csv"):
        with (tmp_path / f"p{suffix}").open("wb") as file:
            assert predictions.write(pieces, file, suffix) == 2
    lines = (tmp_path / "p.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == [{"id": 1, "prediction": None}, {"id": "x", "prediction": 2}]
    assert [row["id"] for row in read_csv(tmp_path / "p.csv")] == ["1", "x"]
