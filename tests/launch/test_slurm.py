"""`launcher=slurm`, against a real Slurm."""

import functools
import json
import os
import re
import shutil
import signal
from pathlib import Path

import cluster
import pytest
from harness import Run, Sweep, assert_equal_runs, wait_for
from holding import HELD, hold_at, is_held_at, let_go, wait_until_signalled

WORK = f"config=blobs.yaml {HELD} model.dropout=0.2 runner.threads=1"


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    if not cluster.is_possible():
        pytest.skip("needs Slurm, munge, and the right to make a network namespace")
    daemons = cluster.Cluster(tmp_path_factory.mktemp("slurm"))
    try:
        daemons.start()
        yield daemons
    finally:
        daemons.close()


@pytest.fixture
def slurm(daemons, cli):
    """Slurm's commands. `cli` now runs on the cluster's login node."""
    cli.start = functools.partial(cli.start, env=daemons.environment, prepare=daemons.enter)
    yield daemons
    daemons.cancel_all()


def job_in(output):
    return re.search(r"Slurm job (\d+) logs to", output)[1]


def test_a_job_outlives_its_terminal_its_time_limit_and_a_preemption(cli, slurm):
    whole = cli.fit("whole", WORK)
    hold_at(5)
    resources = "launcher.cpus=2 launcher.memory=1GiB launcher.time=1h launcher.options={comment:mine,nodelist:one}"
    terminal = cli.start("fit launcher=slurm", WORK, resources)
    terminal.until(lambda: "logs to" in terminal.out)
    Path("blobs.yaml").write_text("edited: while the job waits")
    (folder,) = Path("runs/blobs").iterdir()
    job = job_in(terminal.out)
    assert slurm(f"squeue --noheader --jobs={job} --format=%C/%m/%l/%k") == "2/1G/1:00:00/mine"
    terminal.signal(signal.SIGINT, whole_group=True).wait(130)

    terminal = cli.start("resume").until(lambda: is_held_at(5))
    assert f"scancel {job}" in cli.refused(f"resume {folder} train.epochs=9")
    slurm(f"scancel --batch --signal=USR1 {job}")  # as Slurm does when the time is nearly up
    wait_until_signalled(5)
    hold_at(20)
    slurm.start_again_now(job)

    terminal.until(lambda: is_held_at(20))
    slurm("sbatch --partition=urgent --nodelist=one --output=/dev/null --wrap=true")
    wait_until_signalled(20)
    let_go()
    slurm.start_again_now(job)
    terminal.wait(0)
    assert all(text in terminal.out for text in ("Paused at step 6", "Paused at step 21", "Finished at step 39"))
    assert_equal_runs(Run(folder), whole)


def test_a_cancelled_job_on_two_nodes_saves_and_resume_submits_it_again(cli, slurm):
    hold_at(5)
    output = cli("fit launcher=slurm launcher.nodes=2 launcher.wait=false run.dir=run", WORK).out
    assert "trainer resume run" in output
    wait_for(lambda: is_held_at(5))
    first = job_in(output)
    slurm(f"scancel {first}")
    wait_until_signalled(5)
    let_go()
    wait_for(lambda: not slurm("squeue --noheader"))
    assert Run("run").result["status"] == "paused"
    assert "Traceback" not in Path(f"run/slurm-{first}.log").read_text()
    assert job_in(cli("resume run").out) != first and Run("run").result["hardware"]["replicas"] == 2
    assert_equal_runs(Run("run"), cli.fit("whole", WORK, "runner.replicas=2"))


def test_a_sweeps_jobs_share_its_trials_and_a_requeued_one_goes_on(cli, slurm):
    sweep = f"sweep {WORK} optim.lr=0.003,0.01,0.1 sweep.parallel=2 sweep.heartbeat=1"
    cli(sweep, "run.dir=whole")
    hold_at(5)
    terminal = cli.start(sweep, "launcher=slurm run.dir=sweep")
    terminal.until(lambda: [len(trial.rows) for trial in Sweep("sweep").trials] == [4, 4])
    job = job_in(terminal.out)
    assert slurm("squeue --noheader --format=%T").split() == ["RUNNING"] * 2
    slurm(f"scancel --signal=TERM {job}_1")
    wait_until_signalled(5)
    let_go()
    slurm.start_again_now(f"{job}_1")
    terminal.wait(0)
    assert Sweep("sweep").rows == Sweep("whole").rows and Run("sweep").result["status"] == "finished"
    assert terminal.out.count("Repeat the best with") == 1


def test_a_job_is_found_though_the_command_was_killed_as_it_submitted_it(cli, slurm):
    wrapper = Path("bin/sbatch").absolute()
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\n{shutil.which("sbatch")} --hold "$@"\nkill -KILL $PPID\n')
    wrapper.chmod(0o755)
    env = slurm.environment | {"PATH": f"{wrapper.parent}:{os.environ['PATH']}"}
    cli("fit launcher=slurm config=blobs.yaml run.dir=run", env=env, status=-signal.SIGKILL)
    assert job_in(cli("resume run launcher.wait=false").out) == slurm("squeue --noheader --format=%i")


def test_refusals_reach_the_terminal(cli, slurm):
    job = cli("fit launcher=slurm config=blobs.yaml data.path=missing.npz", status=2)
    assert "there is no" in job.out
    cli.fit("run", "config=blobs.yaml train.stop_at=1")
    assert "nvalid partition" in cli.refused("resume run launcher=slurm launcher.partition=none")
    assert not Path("run/slurm.json").exists()
    assert "already holds" in cli.refused("fit launcher=slurm config=blobs.yaml run.dir=run")

    # Someone else's record of a job could name any option for sbatch.
    record = {"launcher": {"name": "slurm", "options": ["--comment=theirs"]}}
    Path("run/slurm.json").write_text(json.dumps(record))
    assert "Slurm" not in cli("resume run").out


def test_slurms_keys_are_refused_where_they_would_do_nothing(cli):
    assert "launcher=slurm" in cli.refused("fit config=blobs.yaml launcher.gpus=2")
    assert "sbatch" in cli.refused("fit config=blobs.yaml launcher=slurm", env={"PATH": ""})
    assert not Path("runs").exists()
