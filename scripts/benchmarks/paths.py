"""Time every verb on every kind of data, each beside a plain script that does the same job.

For one kind and size at a time: `paths.py wide --scales 1 --verbs fit predict --keep FOLDER`.
`check` and `fit` start from an empty cache. The peak counts the mapped pages of the cache.
"""

import argparse
import shutil
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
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
    "wide_words": (".csv", "table", TABLE),
    "csv": (".csv", "table", TABLE),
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
VERBS = ("check", "fit", "warm-fit", "resume", "eval", "predict", "export", "report")


def write_input(name, scale, folder):
    path = folder / f"input{INPUTS[name][0]}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(1) as apart:  # a child inherits its parent's peak memory, so the parent stays small
            apart.submit(getattr(inputs, name), path, scale).result()
    return path


def commands(name, scale, path, verb):
    """trainer's and the plain script's. The script has no cache, so its warm fit is a fit."""
    _, kind, options = INPUTS[name]
    options = options.format(path=path, megabytes=500 * scale) + f" data.path={path}" * (kind != "custom")
    options += f" data.batch_size=256 train.epochs=1 run.code={HERE}"
    ours = {
        "check": f"check {options}",
        "fit": f"fit {options} run.dir=out/run",
        "warm-fit": f"fit {options} run.dir=out/again",
        "resume": "resume out/again train.epochs=2",
        "eval": "eval out/run",
        "predict": f"predict out/run {'prompt=the' if kind == 'text' else f'{path} out=out/predicted.csv'}",
        "export": "export out/run",
        "report": "report out/run",
    }
    return f"-m trainer {ours[verb]}", f"{HERE}/peer_plain.py {verb.removeprefix('warm-')} {kind} {path} {scale}"


def time_verb(name, scale, verb, folder, alone):
    """trainer's timing and, unless it runs `alone`, the plain script's. A verb that needs a run fits one, untimed."""
    path, out = write_input(name, scale, folder), folder / "out"
    if verb in ("check", "fit"):
        shutil.rmtree(out, ignore_errors=True)
    elif not (out / "run/result.json").exists() or not (alone or (out / "plain.pickle").exists()):
        time_verb(name, scale, "fit", folder, alone)
    shutil.rmtree(out / "again", ignore_errors=True)
    if verb == "resume":
        shutil.copytree(out / "run", out / "again")
    ours, plain = commands(name, scale, path, verb)
    return [time_command(command, folder) for command in ([ours] if alone else [ours, plain])]


def table_row(name, scale, verb, rounds):
    cells, medians = [name, f"{scale:g}", verb], []
    for timings in zip(*rounds, strict=True):
        medians.append(statistics.median(timing.seconds for timing in timings))
        cells += [f"{medians[-1]:.1f} s", f"{max(timing.megabytes for timing in timings):.0f} MB"]
    cells += [f"{medians[1] / medians[0]:.2f}"] if len(medians) > 1 else ["", "", ""]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", help=f"any of {', '.join(INPUTS)}; by default all")
    parser.add_argument("--scales", type=float, nargs="+", default=[0.01, 0.1, 1])
    parser.add_argument("--verbs", nargs="*", default=VERBS, choices=VERBS, help="with none, only write the inputs")
    parser.add_argument("--repeats", type=int, default=1, help="give the median of this many runs")
    parser.add_argument("--alone", action="store_true", help="leave the plain script out")
    parser.add_argument("--keep", type=Path, help="a folder in which inputs and runs stay for the next time")
    chosen = parser.parse_args()
    print("| Input | Scale | Verb | trainer | Its peak | Script | Its peak | Speed-up |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, scale in product(chosen.inputs or INPUTS, chosen.scales):
            folder = (chosen.keep or Path(scratch)).absolute() / f"{name}-{scale:g}"
            write_input(name, scale, folder)
            for verb in chosen.verbs:
                rounds = [time_verb(name, scale, verb, folder, chosen.alone) for _ in range(chosen.repeats)]
                print(table_row(name, scale, verb, rounds), flush=True)
