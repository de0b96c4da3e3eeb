"""Kill runs and sweeps at seeded random moments, and fill their disk. Each must end equal to one left alone."""

import argparse
import itertools
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import numpy as np
import samples
from harness import ROOT, Cli, Run, Sweep, assert_equal_runs, wait_for

SMALL_TRANSFORMER = "model.width=16 model.depth=1 model.heads=2 model.dropout=0.1"
KINDS = {
    "arrays": "config=blobs.yaml model.dropout=0.2 model.norm=true train.ema=0.9 schedule=plateau",
    "table": "config=table data.path=people.csv data.target=outcome model.width=16",
    "images": "config=images data.path=pictures model.stem=4 model.channels=[8] data.mixup=0.3",
    "text": f"config=text data.path=book.txt data.context=16 {SMALL_TRANSFORMER}",
    "documents": f"config=text data.path=letters data.vocab_size=280 {SMALL_TRANSFORMER}",
    "series": "config=series data.path=load.csv data.context=24 data.horizon=6",
    "dataset": "config=own.yaml data.train.noisy=true data.val_fraction=0.2 data.workers=1",
    "stream": "config=own.yaml data.train._target_=sets.Stream data.train.noisy=true data.val._target_=sets.Points",
}
EVERY_RUN = "data.batch_size=8 train.steps=40 train.log_every=1 checkpoint.every_steps=2 run.resume=true"
VERBS = {"run": "fit", "sweep": "sweep optim.lr=1e-3,3e-3,1e-2"}
# A signal, and whether it reaches the children too, as one from a terminal or a job scheduler does.
KILLS = [(signal.SIGKILL, True), (signal.SIGKILL, True), (signal.SIGKILL, False), (signal.SIGTERM, True)]
KILLS += [(signal.SIGTERM, False), (signal.SIGINT, True)]


def write_data():
    shutil.copytree(ROOT / "tests/project", ".", dirs_exist_ok=True)
    points = np.random.default_rng(0).normal(size=(100, 8)).astype(np.float32)
    np.savez("blobs.npz", x=points, y=points[:, :3].argmax(1))
    samples.write_csv("people.csv", samples.people())
    samples.write_images("pictures")
    samples.write_documents("letters")
    samples.write_series("load.csv", gaps=True)
    Path("book.txt").write_text("so fine, and then so grim. " * 80)


class Case:
    """One command, with the result that it gives when nothing goes wrong."""

    def __init__(self, cli, kind, replicas, verb):
        self.cli, self.verb, self.name = cli, verb, f"{kind}-{replicas}-{verb}"
        self.command = f"{VERBS[verb]} {KINDS[kind]} {EVERY_RUN} runner.replicas={replicas}"
        self.untouched, began = cli.folder / self.name, time.monotonic()
        self.start(self.untouched).wait(0)
        self.seconds = time.monotonic() - began

    def start(self, folder):
        """The cache lies in the same folder, so it starts cold and shares the faults."""
        return self.cli.start(self.command, f"run.dir={folder}/out", env={"TRAINER_CACHE": f"{folder}/cache"})

    def finish(self, folder):
        self.start(folder).wait(0)
        ours, theirs = folder / "out", self.untouched / "out"
        if self.verb == "run":
            assert_equal_runs(Run(ours), Run(theirs))
        else:
            assert Sweep(ours).rows == Sweep(theirs).rows
            for pair in zip(Sweep(ours).trials, Sweep(theirs).trials, strict=True):
                assert_equal_runs(*pair)
        shutil.rmtree(folder)


def saved_steps(folder):
    """The newest checkpoint of each run."""
    return {path.parents[1]: path.name for path in sorted(folder.rglob("step-*"))}


@contextmanager
def losing_nothing(case, folder):
    before, job = saved_steps(folder), case.start(folder)
    wait_for(job.family)
    yield job
    job.wait()
    wait_for(lambda: not job.family(), timeout=10)
    assert "Traceback" not in job.err, job.err
    assert all(saved_steps(folder)[run] >= step for run, step in before.items())


def kill_until_finished(case, generator, counts, most):
    folder = case.cli.folder / "killed"
    for _ in range(most):
        number, whole_group = generator.choice(KILLS)
        with losing_nothing(case, folder) as job:
            time.sleep(generator.uniform(0.02, 0.7 * case.seconds))
            job.signal(number, whole_group)
        if job.status == 0:
            break
        assert job.status in (-number, 128 + number), f"{number.name} gave {job.status}:\n{job.out}{job.err}"
        counts.update(["kills", f"by {number.name}", f"of a {case.verb}"])
        counts["within a save"] += any(folder.rglob(".partial"))
    case.finish(folder)


def fill_disk(case, generator, counts, disk):
    folder, ballast = disk / "filled", disk / "ballast"
    with losing_nothing(case, folder) as job, ballast.open("wb", buffering=0) as file:
        time.sleep(generator.uniform(0.02, 0.7 * case.seconds))
        room = generator.choice([0, 0, 1, 2, 4]) * 4096  # so that each file of a save has its turn to fail
        while job.status is None:
            with suppress(OSError):
                file.write(bytes(max(0, shutil.disk_usage(disk).free - room)))
            time.sleep(0.002)
    ballast.unlink()
    if job.status != 0:
        assert job.status == 1 and "No space left" in job.err and str(disk) in job.err, job.err
        counts.update(["full disks"])
        counts["full within a save"] += "checkpoints/step-" in job.err
    case.finish(folder)


def soak(cli, kills, disks, seed):
    generator, counts, cases = random.Random(seed), Counter(), {}
    order = list(itertools.product(KINDS, (1, 2), VERBS))
    generator.shuffle(order)
    if disks:
        (disk := cli.folder / "disk").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "soak", disk], check=True)
    try:
        for which in itertools.cycle(order):
            if counts["kills"] >= kills and counts["full disks"] >= disks:
                return counts | Counter(commands=len(cases))
            case = cases[which] = cases.get(which) or Case(cli, *which)
            print(f"{counts['kills']:4} kills, {counts['full disks']:3} full disks; now {case.name}", flush=True)
            if counts["kills"] < kills:
                kill_until_finished(case, generator, counts, most=min(6, kills - counts["kills"]))
                counts["equal endings"] += 1
            if counts["full disks"] < disks:
                fill_disk(case, generator, counts, disk)
                counts["equal endings"] += 1
    finally:
        cli.kill_leftovers()
        if disks:
            subprocess.run(["umount", "--lazy", disk], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--disks", type=int, default=32, help="how often a job is to fail on a full disk")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ.update(XDG_STATE_HOME=f"{scratch}/state", OMP_NUM_THREADS="1")
        write_data()
        for what, count in sorted(soak(Cli(Path(scratch)), options.kills, options.disks, options.seed).items()):
            print(f"{count:5} {what}")
