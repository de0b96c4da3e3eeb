"""Guarantees U5 and L5: the process as a host for the user's code, and as a guest in a container."""

import gzip
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
from harness import Sweep

from trainer import processes

UNTIDY = "config=blobs.yaml train.epochs=1 model._target_=host.Untidy"


@pytest.mark.parametrize(
    ("command", "hosts"),
    [("fit", 1), ("fit runner.replicas=2", 2), ("sweep optim.lr=0.1,0.2", 3)],  # a sweep checks its config first
)
def test_what_the_users_code_left_open_is_finished_in_every_process(cli, command, hosts):
    cli(command, UNTIDY)
    pids = [path.name.removeprefix("text-") for path in Path().glob("text-*")]
    assert len(pids) >= hosts and not list(Path().glob("scratch-*"))
    for pid in pids:
        assert Path(f"text-{pid}").read_text() == "once and at exit"
        assert gzip.decompress(Path(f"packed-{pid}").read_bytes()) == b"once"
        assert zipfile.Path(f"archive-{pid}", "member").read_text() == "once"
        assert Path(f"thread-{pid}").exists() and Path(f"deleted-{pid}").exists()


def test_exit_handlers_run_in_a_replica_that_another_ones_failure_ends(cli):
    job = cli("fit runner.replicas=2", UNTIDY, "model._target_=host.FailsOnSecondReplica", status=1)
    assert job.err.count("ValueError: only here") == 1
    assert [path.read_text() for path in Path().glob("text-*")] == ["once and at exit"] * 2


GIB = 2**30
VERSION_1 = "4:memory:/pod/job\n3:cpu,cpuacct:/pod/job\n0::/\n"
CGROUPS = {
    "version 2": (
        "0::/pod/job\n",
        {
            "pod/job/cpu.max": "350000 100000",
            "pod/job/memory.max": 4 * GIB,
            "pod/job/memory.current": 3 * GIB,
            "pod/job/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}\n",
        },
        (3, 3 * GIB),
    ),
    "the group above sets the limit": (
        "0::/pod/job\n",
        {
            "pod/job/cpu.max": "max 100000",
            "pod/job/memory.max": "max",
            "pod/job/memory.current": 0,
            "pod/cpu.max": "50000 100000",
            "pod/memory.max": 2 * GIB,
            "pod/memory.current": GIB,
        },
        (1, GIB),
    ),
    "version 1, with the container's group mounted as the root": (
        VERSION_1,
        {
            "cpu/cpu.cfs_quota_us": 400_000,
            "cpu/cpu.cfs_period_us": 100_000,
            "memory/memory.limit_in_bytes": 4 * GIB,
            "memory/memory.usage_in_bytes": 3 * GIB,
            "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}\n",
        },
        (4, 2 * GIB),
    ),
    "version 1 without limits": (
        VERSION_1,
        {
            "cpu/pod/job/cpu.cfs_quota_us": -1,
            "cpu/pod/job/cpu.cfs_period_us": 100_000,
            "memory/pod/job/memory.limit_in_bytes": 2**63 - 4096,
            "memory/pod/job/memory.usage_in_bytes": GIB,
        },
        (64, 100 * GIB),
    ),
    "none": (None, {}, (64, 100 * GIB)),
}


@pytest.mark.parametrize("case", CGROUPS)
def test_cores_and_memory_follow_the_cgroup(case, tmp_path, monkeypatch):
    membership, files, expected = CGROUPS[case]
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    if membership:
        (tmp_path / "own").write_text(membership)
    memory = psutil.virtual_memory()._replace(available=100 * GIB)
    monkeypatch.setattr(processes, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(processes, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert (processes.cores(), processes.available_memory()) == expected


def test_trials_and_loggers_start_without_a_fork_as_on_macos(cli):
    options = "sweep config=blobs.yaml train.epochs=1 optim.lr=0.1,0.2 sweep.trials=1 train.log_every=50"
    options += " loggers=[{_target_:host.Logger}]"
    start = "import trainer.processes as p; p.START_METHOD = 'spawn'; from trainer.cli.main import run; run()"
    subprocess.run([sys.executable, "-P", "-c", start, *options.split(), "run.dir=spawned"], check=True)
    assert Path("logged.txt").read_text() == "13"
    cli(options, "run.dir=forked")
    assert Sweep("spawned").rows == Sweep("forked").rows and Path("logged.txt").read_text() == "1313"
