"""How much sooner a pruned 30-trial search reaches the best score of the same search unpruned, for three seeds.

Also the overhead of a trial and the sweep's memory, from 200 trials of one step each.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from rows import DIGITS, write_digits

SWEEP = f"{sys.executable} -m trainer sweep {DIGITS} model=mlp"
SEARCH = (
    "model.hidden=[64] data.batch_size=256 train.epochs=8 sweep.trials=30 sweep.metric=accuracy train.monitor=accuracy "
    "optim.lr=tag(log,interval(1e-5,1e-1)) model.dropout=interval(0,0.7)"
)


def search(folder, seed, prune):
    """The time in all, and (seconds, score) for each trial that finished."""
    name, began = f"{seed}-{prune}", time.time()
    command = f"{SWEEP} {SEARCH} seed={seed} sweep.prune={prune} run.dir={name}"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    results = {path: json.loads(path.read_text()) for path in (folder / name).glob("trials/*/result.json")}
    finished = {path: result for path, result in results.items() if result["status"] == "finished"}
    scores = [(path.stat().st_mtime - began, result["metrics"]["val/accuracy"]) for path, result in finished.items()]
    return time.time() - began, sorted(scores)


def reached(scores, goal):
    return next((f"{seconds:.0f} s" for seconds, score in scores if score >= goal), "never")


def pruning(folder):
    for seed in range(3):
        (whole_time, whole), (pruned_time, pruned) = (search(folder, seed, prune) for prune in ("false", "true"))
        goal, best = (max(score for _, score in scores) for scores in (whole, pruned))
        print(f"seed {seed}: unpruned {whole_time:.0f} s, best {goal:.2%}; pruned {pruned_time:.0f} s, best {best:.2%}")
        for label, target in (("that best", goal), ("0.1 points under it", goal - 0.001)):
            print(
                f"  {label}: unpruned after {reached(whole, target)}, pruned after {reached(pruned, target)}",
                flush=True,
            )


def overhead(folder):
    command = f"{SWEEP} train.steps=1 optim.lr=range(1,201) sweep.parallel=1"
    process, marks = psutil.Popen([*command.split(), "run.dir=many"], cwd=folder, stdout=subprocess.DEVNULL), []
    for trial in (1, 199):
        while not (folder / f"many/trials/{trial:04d}").exists() and process.poll() is None:
            time.sleep(0.02)
        marks.append((time.time(), process.memory_info().rss / 2**20))
    process.wait()
    (began, first), (ended, last) = marks
    print(
        f"{(ended - began) / 198:.3f} s for a whole one-step trial; the sweep held {first:.0f} MB, then {last:.0f} MB"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_digits(Path(scratch))
        overhead(Path(scratch))
        pruning(Path(scratch))
