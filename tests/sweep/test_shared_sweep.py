"""Several workers in one sweep, through a real PostgreSQL on loopback."""

import glob
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import Run, Sweep, assert_equal_runs, free_ports, wait_for
from holding import HELD, hold_at, is_held_at, let_go

PASSWORD = "s3cret-w0rd"
SWEEP = "sweep config=blobs.yaml sweep.parallel=1 runner.threads=1"


@pytest.fixture(scope="module")
def url():
    initdb = shutil.which("initdb", path=os.pathsep.join([*glob.glob("/usr/lib/postgresql/*/bin"), os.environ["PATH"]]))
    if not initdb:
        pytest.skip("PostgreSQL is not installed")
    (port,) = free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
        shutil.chown(folder, user or os.geteuid())
        Path(folder, "password").write_text(PASSWORD)

        def run(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--username=sweeper", "--pwfile=password", "--auth=scram-sha-256", "--no-sync")
        run("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F", "start")
        yield f"postgresql://sweeper:{PASSWORD}@127.0.0.1:{port}/postgres"
        run("pg_ctl", "-m", "immediate", "stop")


def assert_no_password(cli):
    assert not [job for job in cli.jobs if PASSWORD in job.out + job.err]
    assert not [path for path in Path().rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]


def test_two_workers_share_the_trials(cli, url):
    options = f"{SWEEP} {HELD} sweep.storage={url} optim.lr=interval(0.001,0.1) sweep.trials=8 sweep.prune=false"
    hold_at(5)
    jobs = [cli.start(options, f"run.dir={name}") for name in "ab"]
    wait_for(lambda: Sweep("a").trials and Sweep("b").trials)
    let_go()
    for job in jobs:
        job.wait(0)
    names = [[trial.path.name for trial in Sweep(name).trials] for name in "ab"]
    assert all(names) and sorted(names[0] + names[1]) == [f"{number:04d}" for number in range(8)]
    assert Sweep("a").rows == Sweep("b").rows and len({row["optim.lr"] for row in Sweep("a").rows}) == 8

    assert "TRAINER_STORAGE_PASSWORD" in cli.refused("resume a sweep.trials=9")
    cli("resume a sweep.trials=9", env={"TRAINER_STORAGE_PASSWORD": PASSWORD})
    assert [row["status"] for row in Sweep("a").rows] == ["finished"] * 9
    assert_no_password(cli)


@pytest.mark.parametrize("folder", ["a", "b"])
def test_a_dead_workers_trial_is_taken_up_from_its_checkpoint_if_in_reach(cli, url, folder):
    options = f"{SWEEP} sweep.storage={url} sweep.name={folder} optim.lr=0.01,0.02 "
    options += "model._target_=host.HeldRecorder sweep.heartbeat=0.5"
    hold_at(15)
    first = cli.start(options, "run.dir=a").until(lambda: is_held_at(15))
    first.signal(signal.SIGKILL).wait()
    wait_for(lambda: not first.family())
    let_go()
    saved = 13 if folder == "a" else 0
    cli(options, f"run.dir={folder}", env={"SEEN": "second"})
    assert [row["status"] for row in Sweep(folder).rows] == ["finished"] * 2
    assert len(Path("second-0.jsonl").read_text().splitlines()) == 1 + 2 * 39 - saved
    assert_equal_runs(Run(f"{folder}/trials/0000"), cli.fit("alone", "config=blobs.yaml model._target_=nets.Recorder"))


@pytest.mark.parametrize(
    "address",
    [
        f"postgresql://u:{PASSWORD}@127.0.0.1:1/db",
        f"postgresql://127.0.0.1:1/db?password={PASSWORD}",
        f"no url://u:{PASSWORD}@h",
    ],
)
def test_a_storage_that_cannot_be_opened_is_refused_without_its_password(cli, address):
    assert "sweep.storage" in cli.refused(SWEEP, "optim.lr=1,2", [f"sweep.storage={address}"])
    cli("fit config=blobs.yaml train.steps=1", [f"sweep.storage={address}"])
    cli("check config=blobs.yaml", [f"sweep.storage={address}"])
    assert_no_password(cli)
