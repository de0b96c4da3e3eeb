"""The benchmark's rows. In each, the first side is trainer; a side with several commands is timed at its fastest."""

import csv
import gzip
import subprocess
import tarfile
from functools import partial
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
DIGITS = f"data.path=train.npz data.val_path=val.npz data.test_path=test.npz run.code={HERE} task.metrics=[accuracy]"
DATA = HERE.parents[2] / "shared/data"
FLIGHTS = (
    f"data=table data.path=flights.csv data.target=delay data.batch_size=1024 train.epochs=1 run.code={HERE} "
    "model._target_=nets.small_mlp"
)
WORKERS = (0, 1, 2)


def write_digits(folder, share=1.0):
    def read(name, header):
        content = gzip.decompress((HERE.parents[1] / f"trainer/data/mnist_files/{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    for split, stem, rows in (
        ("train", "train", np.s_[:55_000]),
        ("val", "train", np.s_[55_000:]),
        ("test", "t10k", np.s_[:]),
    ):
        x, y = read(f"{stem}-images-idx3", 16).reshape(-1, 1, 28, 28), read(f"{stem}-labels-idx1", 8)
        kept = round(share * len(y[rows]))
        np.savez(folder / f"{split}.npz", x=x[rows][:kept], y=y[rows][:kept])


def fit(options):
    return [f"-m trainer fit run.dir=out/run {options}"]


def one_process(model, epochs):
    return {
        "trainer": fit(f"{DIGITS} model._target_=nets.{model} train.epochs={epochs}"),
        "Lightning": [f"{HERE}/peer_lightning.py {model} {epochs} {n}" for n in WORKERS],
        "plain loop": [f"{HERE}/peer_loop.py {model} {epochs} {n}" for n in WORKERS],
        "expert loop": [f"{HERE}/peer_loop.py {model} {epochs} expert"],
    }


def compute_bound(model):
    """One epoch over a fifth of the digits. Loading is next to nothing here, so the peers need no workers."""
    sides = {
        "trainer": fit(f"{DIGITS} model._target_=nets.{model} train.epochs=1"),
        "Lightning": [f"{HERE}/peer_lightning.py {model} 1 0"],
        "Lightning, bf16": [f"{HERE}/peer_lightning.py {model} 1 0 1 auto bf16-mixed"],
        "plain loop": [f"{HERE}/peer_loop.py {model} 1 0"],
    }
    return partial(write_digits, share=0.2), sides


def gan(model, epochs):
    example = HERE.parents[1] / "examples/dcgan"
    options = f"config={example}/config.yaml data=arrays data.path=train.npz data.val_fraction=0 data.test_fraction=0"
    options += f" run.code=[{example},{HERE}] model._target_=gans.{model} callbacks=null train.epochs={epochs}"
    return {"trainer": fit(options), "Lightning": [f"{HERE}/peer_gan.py {model} {epochs} {n}" for n in WORKERS[:2]]}


def two_replicas(model, epochs):
    return {
        "trainer": fit(f"{DIGITS} model._target_=nets.{model} train.epochs={epochs} runner.replicas=2"),
        "Lightning DDP": [f"{HERE}/peer_lightning.py {model} {epochs} {n} 2 ddp" for n in WORKERS[:2]],
    }


def fit_wrapped(strategy, replicas, width, depth, batch_size, steps):
    """As peer_wrappers.py does, with one checkpoint at the end."""
    return fit(
        f"data.path=val.npz data.val_fraction=0 data.test_fraction=0 run.code={HERE} optim.lr=1e-4 "
        f"model._target_=wrapped_nets.ResidualMlp model.width={width} model.depth={depth} runner.precision=fp32 "
        f"data.batch_size={batch_size} train.steps={steps} train.eval_every={steps} "
        f"runner.strategy={strategy} runner.replicas={replicas}"
    )


def same_wrapper(strategy):
    sizes = (2, 1024, 6, 250, 60)
    by_hand = f"{HERE}/peer_wrappers.py {strategy} {' '.join(map(str, sizes))}"
    return {"trainer": fit_wrapped(strategy, *sizes), f"{strategy} by hand": [by_hand]}


def sharded_memory():
    """Four replicas of a model with 203 million parameters. The column to read is the memory."""
    sizes = (4, 2048, 24, 16, 2)
    return {"trainer": fit_wrapped("fsdp", *sizes), "trainer with ddp": fit_wrapped("ddp", *sizes)}


def eight_trials():
    rates = "1e-4,2e-4,3e-4,5e-4,1e-3,2e-3,3e-3,5e-3"
    multirun = f"{HERE}/peer_multirun.py -m +lr={rates} hydra.sweep.dir=out"
    return {
        "trainer": [
            f"-m trainer sweep run.dir=out/run {DIGITS} model._target_=nets.mlp train.epochs=3 optim.lr={rates}"
        ],
        "Hydra multirun": [multirun],
        "Hydra with joblib": [f"{multirun} hydra/launcher=joblib hydra.launcher.n_jobs=-1"],
    }


def write_flights(folder, copies=1):
    """Three million US flights (Bureau of Transportation Statistics), from the npm package vega-datasets."""
    import pyarrow.csv
    import pyarrow.parquet

    subprocess.run(["npm", "pack", "--silent", "vega-datasets@3.2.1"], cwd=folder, check=True, capture_output=True)
    with tarfile.open(folder / "vega-datasets-3.2.1.tgz") as archive:
        table = pyarrow.parquet.read_table(archive.extractfile("package/data/flights-3m.parquet"))
    table = table.set_column(0, "date", table["date"].cast("timestamp[s]"))
    pyarrow.csv.write_csv(
        pyarrow.concat_tables([table] * copies), folder / "flights.csv", pyarrow.csv.WriteOptions(quoting_style="none")
    )


def unpack(name):
    def prepare(folder):
        with tarfile.open(DATA / f"images/{name}.tar.gz") as archive:
            archive.extractall(folder / name, filter="data")
        if (inner := folder / name / name).exists():
            inner.rename(folder / "inner")
            (folder / "inner").replace(folder / name)

    return prepare


def flights():
    return {
        "trainer": fit(FLIGHTS),
        "Lightning, csv module": [f"{HERE}/peer_files.py flights csv {n}" for n in (0, 2)],
        "Lightning, pandas": [f"{HERE}/peer_files.py flights pandas {n}" for n in (0, 2)],
    }


def pictures(name, side):
    options = (
        f"data=images data.path={name} data.flip=true data.shift=0.07 model._target_=nets.small_cnn run.code={HERE}"
    )
    return {"trainer": fit(options), "Lightning, Pillow": [f"{HERE}/peer_files.py {name} {side} {n}" for n in (0, 2)]}


def write_word_problems(folder):
    for split, source, count in (("train", "train", 160), ("val", "test", 16)):
        lines = (DATA / f"text/gsm8k_{source}.jsonl").read_text().splitlines(keepends=True)
        (folder / f"{split}.jsonl").write_text("".join(lines[:count]))


def lora():
    return {
        "trainer": fit("config=finetune_chat data.path=train.jsonl data.val_path=val.jsonl train.epochs=1"),
        "TRL": [f"{HERE}/peer_huggingface.py lora"],
        "TRL, no checkpointing": [f"{HERE}/peer_huggingface.py lora no-checkpointing"],
    }


def write_messages(folder):
    lines = [line.split("\t", 1) for line in (DATA / "text/sms.tsv").read_text().splitlines()]
    rows = [(text, int(label == "spam")) for label, text in lines]
    for split, tenths in (("train", range(8)), ("val", [8]), ("test", [9])):
        with (folder / f"{split}.csv").open("w", newline="") as file:
            chosen = [row for number, row in enumerate(rows) if number % 10 in tenths]
            csv.writer(file).writerows([("text", "label"), *chosen])


def text_classifier():
    splits = "data.path=train.csv data.val_path=val.csv data.test_path=test.csv data.target=label"
    return {"trainer": fit(f"config=finetune_text {splits}"), "Trainer": [f"{HERE}/peer_huggingface.py classifier"]}


ROWS = {
    "mlp": (write_digits, one_process("mlp", 10)),
    "cnn": (write_digits, one_process("cnn", 2)),
    "mnist": (
        write_digits,
        {"trainer": fit("config=mnist seed={repeat}"), "example, 1 epoch": [f"{HERE}/peer_example.py"]},
    ),
    **{model: compute_bound(model) for model in ("vgg", "wide_mlp", "transformer", "gru", "convnext")},
    "dcgan": (write_digits, gan("convolutional", 1)),
    "linear-gan": (write_digits, gan("linear", 3)),
    "mlp-replicas": (write_digits, two_replicas("mlp", 10)),
    "cnn-replicas": (write_digits, two_replicas("cnn", 2)),
    "ddp": (write_digits, same_wrapper("ddp")),
    "fsdp": (write_digits, same_wrapper("fsdp")),
    "fsdp-memory": (write_digits, sharded_memory()),
    "sweep": (write_digits, eight_trials()),
    "lora": (write_word_problems, lora()),
    "finetune-text": (write_messages, text_classifier()),
    "flights": (write_flights, flights()),
    "photos": (unpack("ants_bees"), pictures("ants_bees", 96)),
    "cifar": (unpack("cifar10"), pictures("cifar10", 32)),
}
