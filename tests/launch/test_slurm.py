"""`launcher=slurm`, against a real Slurm."""

import functools
import json
import signal
from pathlib import Path

import cluster
import pytest
from harness import Run, Sweep, assert_equal_runs, wait_for

HELD = "config=blobs.yaml model._target_=host.Held model.dropout=0.2 runner.threads=1"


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


def job_of(folder):
    return json.loads(Path(folder, "slurm.json").read_text())["jobs"][0]


def hold_at(step):
    Path("hold").write_text(str(step))
    Path("held").unlink(missing_ok=True)


def let_go_once_signalled(next_step=0):
    wait_for(Path("signalled").exists)
    hold_at(next_step)


def start_again_now(slurm, job):
    """Slurm holds a requeued job back for two minutes."""
    wait_for(lambda: slurm(f"squeue --noheader --jobs={job} --format=%T") == "PENDING")
    Path("signalled").unlink()
    Path("held").unlink(missing_ok=True)
    slurm(f"scontrol update JobId={job} StartTime=now+2")


def test_a_job_outlives_its_terminal_its_time_limit_and_a_preemption(cli, slurm):
    whole = cli.fit("whole", HELD)
    hold_at(5)
    resources = "launcher.cpus=2 launcher.memory=1GiB launcher.time=1h launcher.options={comment:mine,nodelist:one}"
    terminal = cli.start("fit launcher=slurm", HELD, resources).until(lambda: list(Path().glob("runs/*/*/slurm.json")))
    Path("blobs.yaml").write_text("edited: while the job waits")
    (folder,) = Path("runs/blobs").iterdir()
    job = job_of(folder)
    assert slurm(f"squeue --noheader --jobs={job} --format=%C/%m/%l/%k") == "2/1G/1:00:00/mine"
    terminal.until(lambda: "blobs" in terminal.out).signal(signal.SIGINT, whole_group=True).wait(130)

    terminal = cli.start("resume").until(Path("held").exists)
    assert f"scancel {job}" in cli.refused(f"resume {folder} train.epochs=9")
    slurm(f"scancel --batch --signal=USR1 {job}")  # as Slurm does when the time is nearly up
    let_go_once_signalled(next_step=20)
    start_again_now(slurm, job)

    terminal.until(Path("held").exists)
    slurm("sbatch --partition=urgent --nodelist=one --output=/dev/null --wrap=true")
    let_go_once_signalled()
    start_again_now(slurm, job)
    terminal.wait(0)
    assert all(text in terminal.out for text in ("Paused at step 6", "Paused at step 21", "Finished at step 39"))
    assert_equal_runs(Run(folder), whole)


def test_a_cancelled_job_on_two_nodes_saves_and_resume_submits_it_again(cli, slurm):
    hold_at(5)
    assert "trainer resume run" in cli("fit launcher=slurm launcher.nodes=2 launcher.wait=false run.dir=run", HELD).out
    wait_for(Path("held").exists)
    first = job_of("run")
    slurm(f"scancel {first}")
    let_go_once_signalled()
    wait_for(lambda: not slurm("squeue --noheader"))
    assert Run("run").result["status"] == "paused"
    assert "Traceback" not in Path(f"run/slurm-{first}.log").read_text()
    cli("resume run")
    assert job_of("run") != first and Run("run").result["hardware"]["replicas"] == 2
    assert_equal_runs(Run("run"), cli.fit("whole", HELD, "runner.replicas=2"))


def test_a_sweeps_jobs_share_its_trials_and_a_requeued_one_goes_on(cli, slurm):
    sweep = f"sweep {HELD} optim.lr=0.003,0.01,0.1 sweep.parallel=2 sweep.heartbeat=1"
    cli(sweep, "run.dir=whole")
    hold_at(5)
    terminal = cli.start(sweep, "launcher=slurm run.dir=sweep")
    terminal.until(lambda: len(list(Path("sweep").glob("trials/*/result.json"))) == 2)
    job = job_of("sweep")
    assert slurm("squeue --noheader --format=%T").split() == ["RUNNING"] * 2
    slurm(f"scancel --signal=TERM {job}_1")
    let_go_once_signalled()
    start_again_now(slurm, f"{job}_1")
    terminal.wait(0)
    assert Sweep("sweep").rows == Sweep("whole").rows and Run("sweep").result["status"] == "finished"
    assert terminal.out.count("Repeat the best with") == 1


def test_refusals_reach_the_terminal(cli, slurm):
    job = cli("fit launcher=slurm config=blobs.yaml data.path=missing.npz", status=2)
    assert "there is no" in job.out
    assert "nvalid partition" in cli.refused("fit launcher=slurm launcher.partition=none config=blobs.yaml")
    cli.fit("run", "config=blobs.yaml train.stop_at=1")
    assert "already holds" in cli.refused("fit launcher=slurm config=blobs.yaml run.dir=run")

    # Someone else's record of a job could name any option for sbatch.
    record = {"jobs": ["1"], "launcher": {"name": "slurm", "options": ["--comment=theirs"]}}
    Path("run/slurm.json").write_text(json.dumps(record))
    assert "Slurm" not in cli("resume run").out


def test_slurms_keys_are_refused_where_they_would_do_nothing(cli):
    assert "launcher=slurm" in cli.refused("fit config=blobs.yaml launcher.gpus=2")
    assert "sbatch" in cli.refused("fit config=blobs.yaml launcher=slurm", env={"PATH": ""})
    assert not Path("runs").exists()
