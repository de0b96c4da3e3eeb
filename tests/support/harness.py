"""Run the real command in a real process, and read what it leaves behind."""

import csv
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

import psutil
import safetensors.torch
import torch

# Each command forks from a server that has done the imports, which saves seconds a call. test_install.py covers the
# installed script itself.
_CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = [
    "trainer.cli.main",
    "trainer.cli.train",
    "trainer.sweep.run",
    "hydra.core.override_parser.overrides_parser",
    "psutil",
    "pytest",
    "optuna",
    "numpy.random",
    "pandas",  # which Arrow loads where it is installed
    "trainer.runner.strategies.fsdp",
    *(f"trainer.data.sources.{name}" for name in ("arrays", "custom", "images", "series", "table", "text")),
]
_CONTEXT.set_forkserver_preload(PRELOADED)
SCRIPTS = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
_PATIENCE = 150  # seconds, which only a test that fails waits out


def _become_trainer(arguments, folder, environment, out, err, prepare):
    os.setsid()
    weakref.finalize._registered_with_atexit = False  # newer fork servers clear the exit handlers
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    if prepare:
        prepare()
    from trainer.cli.main import run

    sys.argv = ["trainer", *arguments]
    run()


class Job:
    def __init__(self, arguments, folder, env=None, prepare=None):
        self.files = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        names = [file.name for file in self.files]
        arguments = [str(argument) for argument in arguments]
        self.process = _CONTEXT.Process(
            target=_become_trainer, args=(arguments, folder, {**os.environ, **(env or {})}, *names, prepare)
        )
        self.process.start()
        self.pid = self.process.pid

    out = property(lambda self: Path(self.files[0].name).read_text())
    err = property(lambda self: Path(self.files[1].name).read_text())
    status = property(lambda self: self.process.exitcode)

    def wait(self, status=None, timeout=_PATIENCE):
        self.process.join(timeout)
        assert self.status is not None, f"still running:\n{self.out}{self.err}"
        assert status in (None, self.status), f"exit status {self.status}:\n{self.out}{self.err}"
        return self

    def until(self, condition):
        wait_for(lambda: condition() or self.status is not None)
        assert condition(), f"ended too soon:\n{self.out}{self.err}"
        return self

    def signal(self, number, whole_group=False):
        with suppress(ProcessLookupError):
            (os.killpg if whole_group else os.kill)(self.pid, number)
        return self

    def family(self):
        """The processes of this job that still run."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


class Cli:
    def __init__(self, folder):
        self.folder = folder
        self.jobs = []

    def start(self, *arguments, cwd=None, **options):
        """Arguments that hold spaces are split, unless given inside a list."""
        groups = [argument if isinstance(argument, list) else str(argument).split() for argument in arguments]
        words = [word for group in groups for word in group]
        self.jobs.append(Job(words, cwd or self.folder, **options))
        return self.jobs[-1]

    def __call__(self, *arguments, status=0, **options):
        return self.start(*arguments, **options).wait(status)

    def fit(self, name, *arguments, **options):
        self("fit", f"run.dir={name}", *arguments, **options)
        return Run(self.folder / name)

    def assert_resumes_equal(self, *arguments, stop_at, **options):
        """Check that a run which pauses and resumes equals one that does not, and return the latter."""
        whole = self.fit("whole", *arguments, **options)
        paused = self.fit("paused", *arguments, f"train.stop_at={stop_at}", **options)
        assert (paused.result["status"], paused.result["steps"]) == ("paused", stop_at)
        self("resume paused", **options)
        assert_equal_runs(whole, paused)
        return whole

    def refused(self, *arguments, **options):
        job = self(*arguments, status=2, **options)
        assert "Traceback" not in job.err
        return job.err

    def kill_leftovers(self):
        for job in self.jobs:
            if job.status is None:
                with suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)


class Run:
    def __init__(self, path):
        self.path = Path(path)

    result = property(lambda self: json.loads((self.path / "result.json").read_text()))
    record = property(lambda self: json.loads((self.path / "run.json").read_text()))
    metrics = property(lambda self: self.result["metrics"])
    checkpoints = property(lambda self: sorted(self.path.glob("checkpoints/step-*")))
    losses = property(lambda self: [row["train/loss"] for row in self.rows])

    @property
    def rows(self):
        log = self.path / "metrics.jsonl"
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def weights(self, index=-1, part="model"):
        return safetensors.torch.load_file(self.checkpoints[index] / f"{part}.safetensors")


class Sweep:
    def __init__(self, path):
        self.path = Path(path)

    trials = property(lambda self: [Run(path) for path in sorted(self.path.glob("trials/*"))])
    rows = property(lambda self: list(csv.DictReader((self.path / "results.csv").read_text().splitlines())))


def assert_equal_runs(first, second):
    assert first.rows == second.rows
    torch.testing.assert_close(first.weights(), second.weights(), rtol=0, atol=0)
    for key in ("status", "steps", "best_step", "metrics"):
        assert first.result[key] == second.result[key], key


def assert_close_runs(first, second, tolerance=2e-5):
    torch.testing.assert_close(first.weights(), second.weights(), rtol=1e-3, atol=tolerance)
    torch.testing.assert_close(first.rows, second.rows, rtol=1e-3, atol=tolerance)
    torch.testing.assert_close(first.metrics, second.metrics, rtol=1e-3, atol=tolerance)


def wait_for(condition, timeout=_PATIENCE):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def free_ports(count):
    """Ports for a server that starts later. They lie below those that the system may hand out in the meantime."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(10_000, 20_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return list(ports)


def seen(folder, name="seen"):
    """What `nets.Recorder` noted: for each step, the ids of its samples over all replicas, in rank order."""
    steps = {}
    for path in sorted(Path(folder).glob(f"{name}-*.jsonl")):
        for line in path.read_text().splitlines():
            step, ids = json.loads(line)
            steps.setdefault(step, []).extend(ids)
    return [steps[step] for step in sorted(steps)]
