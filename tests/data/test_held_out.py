"""Which rows are held out, and that weights are never scored on rows that they saw (F5)."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import samples
import torch
from harness import Run, assert_equal_runs
from hypothesis import given
from hypothesis import strategies as st
from samples import write_csv

import trainer
from trainer.data.seen_rows import SeenRows, digest_rows
from trainer.data.splitting import Holdout

TABLE = "config=table data.target=y train.steps=4 model.width=4 model.members=1"
HEADER = ["number", "colour", "note", "y"]


def numbered_rows(count, labels=("no", "yes")):
    return [
        [n + 0.5, "rgb"[n % 3], f"word{n % 7} and {'abcdefghijklmnopqrs'[n % 19]} too", labels[n % 2]]
        for n in range(count)
    ]


def splits_of(run):
    """For each split, the `number` of each of its rows."""
    trained = trainer.load(run)
    numbers = np.array([float(row["number"]) for row in samples.read_csv(trained.config.data.path[0])])
    return {name: set(numbers[split.rows]) for name, split in trained.training_data().splits.items()}


def test_only_the_split_seed_moves_the_held_out_rows(cli):
    write_csv("t.csv", numbered_rows(110), HEADER)  # 11 rows test, so one of the two classes gets the odd one
    write_csv("renamed.csv", numbered_rows(110, ("zero", "one")), HEADER)
    cli.fit("first", TABLE, "data.path=t.csv")
    cli.fit("same", TABLE, "data.path=renamed.csv seed=1")
    cli.fit("other", TABLE, "data.path=t.csv data.split_seed=1")
    assert splits_of("first") == splits_of("same") != splits_of("other")


def test_renaming_a_class_folder_holds_out_the_same_files(tmp_path):
    samples.write_images(tmp_path, 25)

    def held_out():
        files = sorted(tmp_path.glob("*/*.png"))
        rows = Holdout(0.1, 0.1, (1, 2)).random_files(list(map(str, files)), np.array([f.parent.name for f in files]))
        return {name: {files[row].read_bytes() for row in chosen} for name, chosen in rows.items()}

    before = held_out()
    (tmp_path / "green").rename(tmp_path / "verdant")
    assert held_out() == before


def test_a_warm_start_keeps_the_splits_of_a_file_that_was_extended_and_sorted(cli):
    write_csv("t.csv", numbered_rows(100), HEADER)
    cli.fit("first", TABLE, "data.path=t.csv")
    before = splits_of("first")
    write_csv("t.csv", [row[::-1] for row in numbered_rows(200, ("N", "Y"))[::-1]], HEADER[::-1])
    options = [TABLE, "data.path=t.csv model.weights=first data.split_seed=3"]
    whole, paused = cli.fit("whole", *options), cli.fit("paused", *options, "train.stop_at=2")
    assert "change their split" in cli.jobs[-1].out and "not known" not in cli.jobs[-1].out
    os.rename("first", "gone")
    after = splits_of("whole")
    assert all(before[name] < after[name] for name in ("train", "val", "test"))
    cli("resume paused")
    assert_equal_runs(whole, paused)


def test_rows_seen_two_runs_ago_are_left_out_of_a_test_file(cli):
    rows = numbered_rows(160)
    for name, part in (("a", rows[:60]), ("b", rows[60:120]), ("test", rows[:60] + rows[120:])):
        write_csv(f"{name}.csv", part, HEADER)
    cli.fit("first", TABLE, "data.path=a.csv data.val_fraction=0 data.test_fraction=0")
    cli.fit("second", TABLE, "data.path=b.csv model.weights=first")
    options = [TABLE, "data.path=b.csv model.weights=second"]
    assert cli.fit("third", *options, "data.test_path=test.csv").metrics["test/count"] == 40
    assert "every row of the test split" in cli.refused("fit", *options, "data.test_path=a.csv")
    os.remove("b.csv")
    assert "Left out 60 of 100 rows" in cli("eval third out=scores.json").out
    scores = json.loads(Path("scores.json").read_text())
    assert scores["test/count"] == 40 and scores["test/loss"] == pytest.approx(Run("third").metrics["test/loss"])


@pytest.mark.parametrize("kind", ["arrays", "images"])
def test_arrays_and_images_are_known_by_their_content(cli, kind):
    samples.write_images("pictures", 20)
    data = "config=blobs.yaml train.steps=1" if kind == "arrays" else "data=images data.path=pictures train.steps=1"
    cli.fit("first", data)
    cli.fit("second", data, "model.weights=first data.split_seed=1")
    first, second = (trainer.load(run).training_data().splits for run in ("first", "second"))
    assert all(np.array_equal(first[name].rows, second[name].rows) for name in first)


@given(st.lists(st.integers(0, 9), min_size=10, max_size=40), st.lists(st.integers(0, 12), min_size=10, max_size=40))
def test_no_more_copies_of_a_row_are_held_out_than_were_never_trained_on(tmp_path_factory, earlier, later):
    def run(values, seed, earlier_file):
        values, seen = np.array(values), SeenRows(earlier_file, lambda text: None)
        rows = Holdout(0.2, 0.2, None, seed).random(len(values))
        rows = seen.follow(rows, lambda: digest_rows([values], values % 2), 0, ["val", "test"])
        assert sorted(np.concatenate(list(rows.values()))) == list(range(len(values)))
        seen.save(folder := tmp_path_factory.mktemp("run"))
        return np.bincount(values[rows["train"]], minlength=13), folder / "rows.safetensors"

    trained_before, record = run(earlier, 0, None)
    trained_now, _ = run(later, 1, record)
    assert (trained_now >= np.minimum(trained_before, np.bincount(later, minlength=13))).all()


def test_weights_come_from_a_state_dict_or_a_lightning_checkpoint_and_no_code_runs(cli):
    weights = cli.fit("first", "config=blobs.yaml train.steps=3").weights()
    wrapped = {f"net.{name}": tensor for name, tensor in weights.items()} | {"loss.weight": torch.ones(3)}
    torch.save(weights, "bare.pt")
    torch.save({"epoch": 3, "state_dict": wrapped, "hyper_parameters": {"lr": 0.1}}, "last.ckpt")
    unmoved = "config=blobs.yaml optim=sgd optim.lr=0 train.steps=1"
    for file in ("bare.pt", "last.ckpt"):
        run = cli.fit(Path(file).stem, unmoved, f"model.weights={file}")
        torch.testing.assert_close(run.weights(), weights, rtol=0, atol=0)
        assert "is not known" in cli.jobs[-1].out

    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch.save({"state_dict": weights, "extra": Trap()}, "trap.pt")
    assert "could run code" in cli.refused("fit", unmoved, "model.weights=trap.pt") and not Path("sprung").exists()
    torch.save(wrapped | {f"ema.{name}": tensor for name, tensor in weights.items()}, "two.pt")
    assert "net., ema." in cli.refused("fit", unmoved, "model.weights=two.pt")
    Path("text.pt").write_text(json.dumps([1]))
    assert "text.pt" in cli.refused("fit", unmoved, "model.weights=text.pt")
