"""Images, text and series, with guarantee F4; and R1, L1 and P1 for every source."""

import datetime
import json
import os
import signal
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from harness import assert_close_runs, assert_equal_runs
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import people, read_csv, write_csv, write_documents, write_images, write_series

import trainer
from trainer.data.encoders.tokenizer import fit
from trainer.data.loading.augment import DRAWS, Augment
from trainer.data.loading.order import keys_in_order
from trainer.data.readers.pictures import Framing, decode_all
from trainer.data.source import Epoch
from trainer.runner.group import Group

SMALL = "model.width=16 model.depth=1 model.heads=2 model.dropout=0"
SOURCES = {
    "table": "config=table data.path=t.csv data.target=outcome model.dropout=0",
    "images": "config=images data.path=pictures model=mlp data.crop=0.3 data.jitter=0.2 data.cutout=0.2 data.mixup=0.3",
    "text": f"config=text data.path=t.txt data.context=8 {SMALL}",
    "documents": f"config=text data.path=documents {SMALL}",
    "series": "config=series data.path=s.csv data.context=12 data.horizon=3",
}
VERSE = "the quick brown fox jumps over the lazy dog.\n"


@pytest.fixture
def files(cli):
    write_csv("t.csv", people())
    write_images("pictures")
    write_documents("documents")
    write_series("s.csv", gaps=True)
    Path("t.txt").write_text(VERSE * 20)


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_every_source_resumes_equal_and_is_close_on_replicas(cli, files, source):
    options = f"{source} data.batch_size=17 train.epochs=2 train.log_every=1 optim=sgd optim.lr=0.05"
    whole, paused = cli.fit("whole", options), cli.fit("paused", options, "train.stop_at=2")
    cli.fit("paused", options, "run.resume=true data.memory_limit=1KB data.workers=2")
    assert_equal_runs(whole, paused)
    assert_close_runs(whole, cli.fit("three", options, "runner.replicas=3"))
    cli("eval whole out=scores.json")
    scores = json.loads(Path("scores.json").read_text())
    assert {key: scores[key] for key in scores.keys() & whole.metrics.keys()}.items() <= whole.metrics.items() and len(
        scores
    ) > 3


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_every_source_gives_each_sample_once_per_epoch(cli, files, source):
    cli.fit("run", source, "train.steps=1")
    opened = trainer.load("run")
    loader = opened.evaluator(opened.training_data()).loader
    split, asked = loader.data.splits["train"], []
    gather, split.augments = split.gather, False
    split.gather = lambda rows, epoch: asked.extend(rows.tolist()) or gather(rows, epoch)
    for rank in range(3):
        group = type("Three", (Group,), {"rank": rank, "size": 3})()
        list(loader.steps("train", training=True, number=1, replicas=group, batch_size=7))
    assert sorted(asked) == split.rows.tolist() != asked


@given(st.integers(1, 5000), st.integers(1, 300), st.sampled_from([1, 2**16, 2**18]), st.integers(0, 20))
def test_the_order_is_a_permutation_that_can_be_entered_anywhere(size, batch, row_bytes, steps):
    def order(position):
        epoch = Epoch(None, Group(), batch, training=True, position=position)
        return [place for keys in keys_in_order(size, epoch, row_bytes) for place in keys.everyones.tolist()]

    assert sorted(order(0)) == list(range(size))
    assert order(min(size, steps * batch)) == order(0)[steps * batch :]


def test_a_large_file_sorted_by_label_is_mixed_in_every_batch():
    batches = keys_in_order(20_000_000, Epoch(None, Group(), 4096, training=True), row_bytes=64)
    assert all(0.4 < np.mean(next(batches).everyones < 10_000_000) < 0.6 for _ in range(600))


def test_the_cache_notices_changes_survives_kills_and_can_be_listed_and_cleared(cli):
    env, options = (
        {"TRAINER_CACHE": os.path.abspath("cache")},
        "config=table data.path=t.csv data.target=y train.steps=2",
    )
    Path("t.csv").write_text("x,y\n" + "".join(f"{n * 7919 % 10007}.5,{n % 2}\n" for n in range(600_000)))
    job = cli.start("fit", options, env=env).until(lambda: list(Path("cache").glob("*.part")))
    job.signal(signal.SIGKILL).wait()
    for job in [cli.start("fit", options, f"run.dir=run{n}", env=env) for n in range(3)]:
        job.wait(0)
    assert cli.fit("again", options, env=env).metrics["val/count"] == 60_000
    assert "1 entries" in cli("cache", env=env).out and "t.csv" in cli.jobs[-1].out
    Path("t.csv").write_text("x,y\n" + "".join(f"{n}.5,{n % 2}\n" for n in range(50)))
    assert cli.fit("changed", options, env=env).metrics["val/count"] == 5
    assert "has changed" in cli.refused("eval again", env=env)
    cli("cache clear", env=env)
    assert "0 entries" in cli("cache", env=env).out


def test_images_load_as_a_person_sees_them(tmp_path):
    seen = np.full((8, 8, 3), 255, np.uint8)
    seen[:4, :6] = 100
    upright, exif = Image.fromarray(seen), Image.Exif()
    exif[0x0112] = 6
    see_through = np.dstack([np.where(seen == 255, 0, seen), np.where(seen[..., 0] == 255, 0, 255)]).astype(np.uint8)
    versions = {
        "grey.png": upright.convert("L"),
        "palette.gif": upright.quantize(4),
        "cmyk.tif": upright.convert("CMYK"),
        "deep.png": Image.fromarray(seen[..., 0].astype(np.uint16) * 257),
        "clear.png": Image.fromarray(see_through),
        "turned.png": upright.rotate(90),
    }
    for name, image in versions.items():
        image.save(tmp_path / name, **({"exif": exif} if name == "turned.png" else {}))
    ((images, _),) = decode_all([str(tmp_path / name) for name in versions], Framing(3, 8, 8), workers=0)
    assert (images == seen.transpose(2, 0, 1)).all()


def test_a_folder_of_images_trains_and_predicts_despite_clutter(cli):
    write_images("data/train")
    write_images("data/Valid", count=5)
    for junk in (
        "data/train/.DS_Store",
        "data/train/red/Thumbs.db",
        "data/train/red/._0.png",
        "data/train/__MACOSX/a.png",
    ):
        Path(junk).parent.mkdir(exist_ok=True)
        Path(junk).write_text("junk")
    Image.new("RGB", (90, 40), "red").save("data/train/red/large.JPG")
    run = cli.fit("run", "config=images data.path=data train.epochs=8")
    assert (run.metrics["val/count"], run.metrics["val/accuracy"]) == (10, 1) and "44 train" in cli.jobs[-1].out
    cli("predict run data/Valid out=p.csv")
    assert [Path(row["path"]).parent.name for row in read_csv("p.csv")] == [
        row["prediction"] for row in read_csv("p.csv")
    ]
    cli("report run")

    rows = [[path.parent.name, path.relative_to("data")] for path in sorted(Path("data/Valid").glob("*/*.png"))]
    write_csv("data/list.csv", rows, ["colour", "file"])
    assert (
        cli.fit("listed", "config=images data.path=data/list.csv data.target=colour train.steps=1").metrics["val/count"]
        == 1
    )

    Path("data/train/red/cut.png").write_bytes(Path("data/train/red/0.png").read_bytes()[:200])
    assert "cut.png" in cli.refused("fit config=images data.path=data")
    Image.new("1", (14_000, 14_000)).save("data/train/red/cut.png")
    assert "limit" in cli.refused("fit config=images data.path=data")


def test_each_augmentation_does_what_it_says():
    images, high = torch.rand(4, 3, 8, 8), torch.full((4, DRAWS), 0.999)
    assert torch.equal(Augment(flip=True).transform(images, 0 * high), images.flip(3))
    assert torch.equal(Augment(flip=True).transform(images, high), images)
    assert torch.equal(Augment(shift=0.25).transform(images, high)[..., :6, :6], images[..., 2:, 2:])
    torch.testing.assert_close(
        Augment(crop=0.5, jitter=0.5).transform(images, torch.tensor([[0] + [0.5] * 11] * 4)), images
    )
    assert (Augment(cutout=0.5).transform(images, high / 2) == 0.5).sum() == 4 * 3 * 16
    mixed, labels = Augment(mixup=0.4).mix(
        images, torch.zeros(4).long(), 0 * images, torch.ones(4).long(), high.round() / 2, 2
    )
    torch.testing.assert_close((mixed, labels), (0.8 * images, torch.tensor([[0.8, 0.2]] * 4)))


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_a_language_model_learns_scores_every_token_and_generates(cli, tokenizer):
    Path("t.txt").write_text(VERSE * 60, encoding="utf-16")
    options = f"data.tokenizer={tokenizer} data.context=16 model.width=32 model.depth=1 train.steps=150 optim.lr=0.01"
    run = cli.fit("run", "config=text data.path=t.txt", options)
    assert run.metrics["val/perplexity"] == pytest.approx(np.exp(run.metrics["val/loss"]), rel=1e-4)
    assert (VERSE * 2)[4:] in cli("predict run temperature=0 length=90", ["prompt=the quick"]).out
    if tokenizer == "char":
        assert "'['" in cli.refused("predict run", ["prompt=[a,b]"])
        Path("short.txt").write_text(VERSE[:12])
        cli("eval run short.txt out=scores.json")
        characters = json.loads(Path("run/preprocessing.json").read_text())["characters"]
        tokens = torch.tensor([[characters.index(each) for each in VERSE[:12]]])
        by_hand = torch.nn.functional.cross_entropy(trainer.load("run").model(tokens[:, :-1])[0], tokens[0, 1:])
        assert json.loads(Path("scores.json").read_text())["test/loss"] == pytest.approx(by_hand.item(), rel=1e-3)


def test_the_vocabulary_comes_from_the_training_text_alone(cli):
    Path("t.txt").write_text("ab" * 450 + "z" * 100)
    run = cli.fit("run", f"config=text data.path=t.txt train.steps=1 {SMALL}")
    assert json.loads((run.path / "preprocessing.json").read_text())["characters"] == "ab"


def test_documents_in_folders_or_a_table_are_classified(cli):
    write_documents("documents")
    assert cli.fit("run", "config=text data.path=documents").metrics["test/accuracy"] == 1
    write_csv("new.csv", [["day 3 was so grim so grim", "sad"], ["day 7 was so fine", "glad"]], ["message", "mood"])
    cli("predict run new.csv out=p.csv data.column=message")
    assert [row["prediction"] for row in read_csv("p.csv")] == ["sad", "glad"]
    assert "1.0000" in cli("eval run new.csv data.target=mood").out
    assert '"sad"' in cli("predict run documents/sad/3.txt").out


def test_a_series_is_split_in_time_and_forecast_past_its_end(cli):
    rows = write_series("s.csv", count=400)
    options = "model=forecaster data.season=1 data.target=load data.context=24 data.horizon=6"
    options += " data.split_rows=[200,100,100] optim.lr=0.01"
    run = cli.fit("run", "config=series data.path=s.csv", options)
    load = np.array([row[1] for row in rows])
    assert run.record["schema"]["target"]["mean"] == pytest.approx([load[:200].mean()])
    errors = np.array([load[start : start + 6] - load[start - 1] for start in range(300, 395)])
    assert run.metrics["test/count"] == 95 and run.metrics["test/rmse"] < 0.5
    assert run.result["baseline"]["test/mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)
    assert run.result["baseline"]["test/mse"] == pytest.approx(np.mean(errors**2) / load[:200].var(), rel=1e-4)

    write_csv("newest_first.csv", rows[::-1], ["when", "load", "shift"])
    cli("predict run newest_first.csv out=p.csv")
    future = write_series("later.csv", count=406)[400:]
    assert [row["when"] for row in read_csv("p.csv")] == [str(row[0]) for row in future]
    assert [float(row["prediction"]) for row in read_csv("p.csv")] == pytest.approx([row[1] for row in future], abs=1)


@pytest.mark.parametrize(
    ("times", "following"),
    [
        ([f"{2000 + n // 12}-{n % 12 + 1:02d}" for n in range(71)], ["2005-12-01", "2006-01-01"]),
        ([np.busday_offset("2024-01-01", n) for n in range(70)], ["2024-04-08", "2024-04-09"]),
        ([datetime.date(1950 + n, 12, 31) for n in range(70)], ["2020-12-31", "2021-12-31"]),
    ],
)
def test_forecasts_follow_the_calendar(cli, times, following):
    write_csv("s.csv", [[time, index % 9] for index, time in enumerate(times)], ["when", "value"])
    cli.fit("run", "config=series data.path=s.csv data.horizon=2 train.steps=1")
    cli("predict run s.csv out=p.csv")
    assert [row["when"] for row in read_csv("p.csv")] == following


def test_timestamps_in_parquet_are_dates(cli):
    rows = write_series("s.csv")
    pyarrow.parquet.write_table(pyarrow.table(list(zip(*rows, strict=True)), ["when", "load", "shift"]), "s.parquet")
    for kind in ("series", "table"):
        options = f"config={kind} data.target=load train.steps=3 data.path=s"
        assert_equal_runs(cli.fit(f"{kind}1", f"{options}.csv"), cli.fit(f"{kind}2", f"{options}.parquet"))


def test_a_run_on_a_dataset_scores_the_file_that_it_is_given(cli):
    cli.fit("run", "config=own.yaml data.test._target_=sets.Points")
    np.savez("other.npz", x=np.ones((5, 4)), y=np.arange(5) % 3)
    for arguments, count in (("", 37), ("other.npz", 5), ("data.test.size=9", 9)):
        cli("eval run out=scores.json", arguments)
        assert json.loads(Path("scores.json").read_text())["test/count"] == count


def test_series_that_nothing_tells_apart_are_refused(cli):
    rows = write_series("s.csv")
    write_csv("s.csv", rows + rows, ["when", "load", "shift"])
    assert "not one series" in cli.refused("fit config=series data.path=s.csv")


def test_arrays_are_predicted_and_scored_from_files(cli):
    cli.fit("run", "config=blobs.yaml")
    x, y = np.load("blobs.npz").values()
    np.save("new.npy", x[:9])
    cli("predict run new.npy out=p.csv")
    assert [int(row["prediction"]) for row in read_csv("p.csv")] == trainer.load("run").predict(x[:9])
    cli("eval run blobs.npz checkpoint=last out=scores.json")
    right = np.mean(np.array(trainer.load("run", checkpoint="last").predict(x)) == y)
    assert json.loads(Path("scores.json").read_text())["test/accuracy"] == right
    assert "does not take seed" in cli.refused("eval run seed=1")
    assert "belongs to the run" in cli.refused("eval run out=run/result.json")


def test_labels_in_a_table_of_texts_match_whatever_their_case(cli):
    rows = [[f"day {index} was so {word}", word] for index in range(20) for word in ("fine", "Grim")]
    write_csv("clean.csv", rows, ["text", "mood"])
    write_csv("typed.csv", [*rows[:2], *([text, mood.upper()] for text, mood in rows[2:])], ["text", "mood"])
    fit = "config=text data.target=mood train.steps=4"
    clean = cli.fit("clean", fit, "data.path=clean.csv")
    typed = cli.fit("typed", fit, "data.path=typed.csv train.stop_at=2")
    cli("resume typed")
    assert_equal_runs(clean, typed)
    assert typed.record["schema"]["target"]["classes"] == ["Grim", "fine"]


@pytest.mark.parametrize("path", ["letters", "letters/glad/0.txt data.context=2 data.val_fraction=0"])
def test_an_edited_tokenizer_file_is_read_again(cli, path):
    write_documents("letters")
    for size in (260, 262):
        Path("mine.json").write_text(json.dumps(fit("bpe", size, ["so fine so grim " * 9])["subwords"]))
        assert f"{size} tokens" in cli(f"check config=text data.path={path} data.tokenizer=mine.json").out
