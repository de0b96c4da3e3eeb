"""Kill runs and sweeps at seeded random moments, and fill their disk. Each must end equal to one left alone."""

import argparse
import itertools
import multiprocessing
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import samples
from harness import PRELOADED, ROOT, Cli, Run, Sweep, assert_equal_runs
from soak_places import Bucket, Disk, Slurm


@dataclass
class Kind:
    keys: str
    replicas: tuple = (1, 2)
    place: type = Disk


BLOBS = "config=blobs.yaml model.dropout=0.2 model.norm=true train.ema=0.9 schedule=plateau"
BLOCKS = f"{BLOBS} model._target_=blocks.Stack train.clip_norm=1"
PHASES = "optim.phases={body:{match:[stem,blocks]},rest:{match:[head,never,rarely,temperature],repeat:2}}"
TRANSFORMER = "model.width=16 model.depth=1 model.heads=2 model.dropout=0.1"
KINDS = {
    "arrays": Kind(BLOBS),
    "table": Kind("config=table data.path=people.csv data.target=outcome model.width=16"),
    "images": Kind("config=images data.path=pictures model.stem=4 model.channels=[8] data.mixup=0.3"),
    "text": Kind(f"config=text data.path=book.txt data.context=16 {TRANSFORMER}"),
    "documents": Kind(f"config=text data.path=letters data.vocab_size=280 {TRANSFORMER}"),
    "series": Kind("config=series data.path=load.csv data.context=24 data.horizon=6"),
    "dataset": Kind("config=own.yaml data.train.noisy=true data.val_fraction=0.2 data.workers=1"),
    "stream": Kind(
        "config=own.yaml data.train._target_=sets.Stream data.train.noisy=true data.val._target_=sets.Points"
    ),
    "phases": Kind(f"{BLOCKS} {PHASES}"),
    "callbacks": Kind(f"{BLOBS} callbacks.diary._target_=methods.Diary callbacks.sum._target_=host.Summing"),
    "adapters": Kind(
        "config=finetune_chat model.name=tiny data.path=chats.jsonl data.val_fraction=0.2 lora.dropout=0.1"
    ),
    "ddp": Kind(f"{BLOCKS} runner.strategy=ddp", replicas=(2, 3)),
    "fsdp": Kind(f"{BLOCKS} runner.strategy=fsdp train.steps=14 checkpoint.every_steps=4", replicas=(2, 3)),
    # These two are slowed down, so that a run outlasts the pause between two uploads, and Slurm's own delays.
    "bucket": Kind(f"{BLOBS} model.pause=0.05", place=Bucket),
    "slurm": Kind(f"{BLOBS} model.pause=0.05 sweep.heartbeat=1", place=Slurm),
}
EVERY_RUN = "data.batch_size=8 train.steps=30 train.log_every=1 checkpoint.every_steps=2 runner.threads=1"
VERBS = {"run": "fit", "sweep": "sweep optim.lr=1e-3,3e-3,1e-2 sweep.parallel=2"}
MOST_KILLS_OF_A_JOB = 7


def write_data(kinds):
    shutil.copytree(ROOT / "tests/project", ".", dirs_exist_ok=True)
    points = np.random.default_rng(0).normal(size=(100, 8)).astype(np.float32)
    np.savez("blobs.npz", x=points, y=points[:, :3].argmax(1))
    samples.write_csv("people.csv", samples.people())
    samples.write_images("pictures")
    samples.write_documents("letters")
    samples.write_series("load.csv", gaps=True)
    Path("book.txt").write_text("so fine, and then so grim. " * 80)
    if "adapters" in kinds:
        from tiny_language_models import chats, make_model, write_lines

        make_model("tiny", num_hidden_layers=1)
        write_lines("chats.jsonl", [{"messages": messages} for messages in chats(40)])
        # Otherwise nearly every kill would come during these imports.
        multiprocessing.set_forkserver_preload([*PRELOADED, "peft", "transformers.models.llama.modeling_llama"])


class Case:
    """One command, with the result that it gives on a plain disk when nothing goes wrong."""

    def __init__(self, cli, kind, replicas, verb):
        self.verb, self.replicas, self.name = verb, replicas, f"{kind}-{replicas}-{verb}"
        self.command = f"{VERBS[verb]} {EVERY_RUN} {KINDS[kind].keys} runner.replicas={replicas}"
        self.untouched, began = cli.folder / self.name, time.monotonic()
        cli(self.command, f"run.dir={self.untouched}", env={"TRAINER_CACHE": f"{self.untouched}-cache"})
        self.seconds = time.monotonic() - began

    def assert_equal(self, folder):
        if self.verb == "run":
            pairs = [(Run(folder), Run(self.untouched))]
        else:
            assert Sweep(folder).rows == Sweep(self.untouched).rows
            pairs = zip(Sweep(folder).trials, Sweep(self.untouched).trials, strict=True)
        for ours, theirs in pairs:
            assert_equal_runs(ours, theirs)
            assert last_files(ours) == last_files(theirs)


def last_files(run):
    """The optimizer's state, the average, the refitted and frozen weights, and what a callback wrote."""
    patterns = ("*.safetensors", "checkpoints/*.safetensors", "diary.json")
    files = [*run.checkpoints[-1].glob("*.safetensors"), *(file for name in patterns for file in run.path.glob(name))]
    return {file.relative_to(run.path): file.read_bytes() for file in files}


class Soak:
    def __init__(self, cli, seed):
        self.cli, self.generator, self.counts = cli, random.Random(seed), Counter()
        self.began = time.monotonic()
        self.folders = (f"job-{number}" for number in itertools.count())

    def try_kind(self, kind, kills, disks):
        """Take turns with the kind's cases until so many kills and full disks have hit them."""
        cases = self._cases(kind)
        place = KINDS[kind].place(self.cli, self.generator, self.counts)
        with place.opened():
            while kills or disks:
                case = next(cases)
                so_far = f"{self.counts['kills']:4} kills, {self.counts['full disks']:3} full disks"
                print(f"{time.monotonic() - self.began:4.0f} s {so_far}; now {case.name}")
                if kills:
                    kills -= self._kill_until_finished(place, case, min(kills, MOST_KILLS_OF_A_JOB))
                if disks:
                    disks -= self._fill_disk(place, case)

    def _cases(self, kind):
        """A run and a sweep by turns, for ever. The seed decides which comes first, and which has more replicas."""
        replicas, verbs = self.generator.sample(KINDS[kind].replicas, 2), self.generator.sample(list(VERBS), 2)
        return itertools.cycle(Case(self.cli, kind, *choice) for choice in zip(replicas, verbs, strict=True))

    def _kill_until_finished(self, place, case, most):
        """Returns how many kills came before the job's end."""
        folder, kills = self.cli.folder / next(self.folders), 0
        while kills < most and place.kill_once(case, folder):
            kills += 1
        self.counts.update({"kills": kills, f"of a {case.verb}": kills})
        self._finish(place, case, folder)
        return kills

    def _fill_disk(self, place, case):
        """Returns whether the job failed on it."""
        disk = self.cli.folder / "disk"
        folder, ballast = disk / next(self.folders), disk / "ballast"
        with place.losing_nothing(case, folder) as job, ballast.open("wb", buffering=0) as file:
            place.wait_for_a_moment(case, job)
            room = self.generator.choice([0, 0, 1, 2, 4]) * 4096  # so that each file of a save has its turn to fail
            while job.status is None:
                with suppress(OSError):
                    file.write(bytes(max(0, shutil.disk_usage(disk).free - room)))
                time.sleep(0.002)
        ballast.unlink()
        if job.status != 0:
            says_where = str(disk) in job.err or "In your code" in job.err
            assert job.status == 1 and "No space left" in job.err and says_where, job.err
            self.counts["full disks"] += 1
            self.counts["full within a save"] += "checkpoints/step-" in job.err
        self._finish(place, case, folder)
        return job.status != 0

    def _finish(self, place, case, folder):
        place.finish(case, folder)
        case.assert_equal(place.outcome(folder))
        shutil.rmtree(folder)
        self.counts["equal endings"] += 1


@contextmanager
def small_disk(path):
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "soak", path], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def shares(total, kinds):
    """As near equal as they can be."""
    return Counter(itertools.islice(itertools.cycle(kinds), total))


def main(kinds, kills, disks, seed):
    kills_of, disks_of = shares(kills, kinds), shares(disks, [kind for kind in kinds if KINDS[kind].place is Disk])
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), small_disk(Path("disk")):
        os.environ.update(XDG_STATE_HOME=f"{scratch}/state", OMP_NUM_THREADS="1")
        write_data(kinds)
        soak = Soak(Cli(Path(scratch)), seed)
        soak.cli("--version")  # which starts the server that jobs are forked from, before any is timed
        try:
            for kind in kinds:
                soak.try_kind(kind, kills_of[kind], disks_of[kind])
        finally:
            soak.cli.kill_leftovers()
    for what, count in sorted(soak.counts.items()):
        print(f"{count:5} {what}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), metavar="KIND", help=" ".join(KINDS))
    parser.add_argument("--kills", type=int, default=200, help="shared evenly among the kinds")
    parser.add_argument("--disks", type=int, default=26, help="how often a job is to fail on a full disk")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for kind in options.kinds:
        if KINDS[kind].place.needs:
            parser.error(f"the kind {kind} needs {KINDS[kind].place.needs}. Choose others with --kinds.")
    main(**vars(options))
