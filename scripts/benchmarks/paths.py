"""Time every verb on every kind of data, each beside a plain script that does the same job.

A cell gives trainer's seconds, how many times as long the plain script took, and trainer's peak megabytes.
"""

import argparse
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import inputs
from compare import time_command
from rows import HERE

TABLE = "data=table data.target=y model._target_=nets.small_mlp"
IMAGES = "data=images model._target_=nets.small_cnn"
DOCUMENTS = "data=text model._target_=nets.Bag"
SERIES = "data=series data.target=x0 data.context=24 data.horizon=4 model._target_=nets.flat_mlp"
CUSTOM = (
    "data=custom data.train._target_=nets.Samples data.train.path={path} data.val_fraction=0.1 data.test_fraction=0.1 "
    "model._target_=nets.small_mlp"
)
# For each writer in inputs.py: the ending of its path, the plain script's name for the kind, and trainer's keys.
INPUTS = {
    "wide": (".csv", "table", TABLE),
    "categories": (".csv", "table", TABLE),
    "parquet": (".parquet", "table", TABLE),
    "json_lines": (".jsonl", "table", TABLE),
    "shards": ("", "table", TABLE),
    "icons": ("", "images", IMAGES),
    "photos": ("", "images", f"{IMAGES} data.size=96"),
    "notes": ("", "documents", DOCUMENTS),
    "documents": ("", "documents", DOCUMENTS),
    "book": (".txt", "text", "data=text data.test_fraction=0.1 model._target_=nets.bigram"),
    "series": (".csv", "series", SERIES),
    "arrays": (".npz", "arrays", "model._target_=nets.small_mlp"),
    "samples": (".npz", "custom", CUSTOM),
    "few_samples": (".npz", "large", "model._target_=nets.large_mlp model.megabytes={megabytes}"),
}
VERBS = ("check", "fit", "warm fit", "resume", "eval", "predict", "export", "report")


def time_verbs(name, scale, verbs, folder, alone):
    suffix, kind, options = INPUTS[name]
    path = folder / f"{name}-{scale}{suffix}"
    if not path.exists():
        with ProcessPoolExecutor(1) as apart:  # a child inherits its parent's peak memory, so the parent stays small
            apart.submit(getattr(inputs, name), path, scale).result()
    options = options.format(path=path, megabytes=500 * scale) + f" data.path={path}" * (kind != "custom")
    options += f" data.batch_size=256 train.epochs=1 run.code={HERE}"
    ours = {
        "check": f"check {options}",
        "fit": f"fit {options} run.dir=out/run",
        "warm fit": f"fit {options} run.dir=out/again",
        "resume": "resume out/run train.epochs=2",
        "eval": "eval out/run",
        "predict": f"predict out/run {'prompt=the' if kind == 'text' else f'{path} out=out/predicted.csv'}",
        "export": "export out/run",
        "report": "report out/run",
    }
    print(f"{name:12} {scale:<5}", end="")
    for verb in verbs:
        if verb in ("check", "fit"):
            shutil.rmtree(folder / "out", ignore_errors=True)
        timing = time_command(f"-m trainer {ours[verb]}", folder)
        if not alone and verb != "warm fit":  # the plain script has no cache, so its one fit stands for both
            plain = time_command(f"{HERE}/peer_plain.py {verb} {kind} {path} {scale}", folder)
        ratio = "" if alone else f"{plain.seconds / timing.seconds:4.1f}x"
        print(f"{timing.seconds:6.1f} {ratio:5} {timing.megabytes:4.0f}", end=" |", flush=True)
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", help=f"any of {', '.join(INPUTS)}; by default all")
    parser.add_argument("--scales", type=float, nargs="+", default=[0.01, 0.1, 1])
    parser.add_argument("--verbs", nargs="+", default=VERBS, choices=VERBS, help="the later ones need fit")
    parser.add_argument("--alone", action="store_true", help="leave the plain script out")
    parser.add_argument("--keep", type=Path, help="a folder in which the inputs stay for the next time")
    chosen = parser.parse_args()
    print(" " * 18 + "".join(f"{verb:>17} |" for verb in chosen.verbs))
    with tempfile.TemporaryDirectory() as scratch:
        for each in chosen.inputs or INPUTS:
            for size in chosen.scales:
                time_verbs(each, size, chosen.verbs, (chosen.keep or Path(scratch)).absolute(), chosen.alone)
