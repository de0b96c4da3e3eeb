"""Guarantees P1 to P5, and R1 to R3 and L1 with several replicas, in real processes over gloo."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch
from harness import SCRIPTS, Run, assert_close_runs, assert_equal_runs, free_ports, seen, wait_for
from holding import HELD, hold_at, is_held_at, let_go, wait_until_signalled
from project import nets

TROUBLED = "config=blobs.yaml model._target_=nets.Troubled"
RECORDED = "config=own.yaml model._target_=nets.Recorder"
WORK = {
    # 200 samples in batches of 33 leave a last batch of 2, so some replicas get none.
    "arrays": "config=blobs.yaml data.batch_size=33 train.clip_norm=0.5 train.ema=0.8",
    "tokens": "config=own.yaml model._target_=nets.Tagger data.train._target_=sets.Sentences data.val_fraction=0.06",
    "stream": "config=own.yaml data.train._target_=sets.Stream data.batch_size=9 "
    "data.val={_target_:sets.Stream,size:3}",
    "noisy": "config=own.yaml data.train.noisy=true",
    "unused": "config=blobs.yaml model._target_=nets.Branching optim.weight_decay=0.5",
    "lbfgs": "data.path=line.npz model.hidden=[] optim=lbfgs optim.max_iter=2 runner.precision=fp64 train.epochs=1",
}


@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_any_number_of_replicas_gives_close_weights_and_metrics(cli, work):
    one = cli.fit("one", work)
    for options in ("runner.replicas=2", "runner.replicas=3 train.micro_batch_size=2", "runner.replicas=4"):
        assert_close_runs(one, cli.fit(options[16], work, options))


def test_replicas_and_workers_together_change_nothing(cli):
    options = f"{WORK['noisy']} runner.replicas=2 model.dropout=0.3"
    assert_equal_runs(cli.fit("inline", options), cli.fit("workers", options, "data.workers=2"))


@pytest.mark.parametrize(
    "source",
    [
        "Points data.workers=2",
        "Stream data.workers=1",
        "Stream data.sharded=true data.workers=2",
        "Stream data.sharded=true data.train.lopsided=true",
    ],
)
def test_each_sample_is_seen_once_across_a_resume(cli, source):
    validation = "data.val={_target_:sets.Stream,size:5,lopsided:true}"
    run = cli.fit(
        "run", RECORDED, f"runner.replicas=3 data.train._target_=sets.{source}", validation, "train.stop_at=3"
    )
    cli("resume run")
    for epoch in (1, 2):
        ids = [ids for row, ids in zip(run.rows, seen("."), strict=True) if row["epoch"] == epoch]
        assert sorted(sample for step in ids for sample in step) == list(range(37))
    assert run.metrics["val/count"] == 5


def test_a_sharded_stream_refuses_other_counts_within_an_epoch(cli):
    cli.fit(
        "run", "config=own.yaml data.train._target_=sets.Stream data.sharded=true runner.replicas=2 train.stop_at=2"
    )
    assert "2 and 1, not 3 and 1" in cli.refused("resume run runner.replicas=3")
    cli("resume run runner.replicas=2")


def test_each_replica_loads_only_its_share(cli):
    cli.fit("run", RECORDED, "runner.replicas=2 data.train.size=16 train.epochs=1")
    assert [len(line.split(",")) - 1 for line in Path("seen-1.jsonl").read_text().splitlines()] == [4, 4]


def test_a_stop_in_the_second_epoch_is_equal(cli):
    options = "config=blobs.yaml runner.replicas=2 model.dropout=0.3 model.norm=true train.ema=0.9 data.batch_size=22"
    paused = cli.fit("paused", options, "train.stop_at=13")
    job = cli("resume paused")
    assert_equal_runs(cli.fit("whole", options), paused)
    assert job.out.count("Finished") == 1 and "2 replicas" in job.out


@pytest.mark.parametrize("replicas", [1, 4])
@pytest.mark.parametrize("source", ["Points", "Stream"])
def test_a_checkpoint_resumes_at_another_count_with_the_same_samples(cli, source, replicas):
    options = f"{RECORDED} data.train._target_=sets.{source}"
    moved = cli.fit("moved", options, "runner.replicas=2 train.stop_at=7", env={"SEEN": "moved"})
    cli(f"resume moved runner.replicas={replicas}", env={"SEEN": "moved"})
    assert_close_runs(cli.fit("one", options), moved)
    assert seen(".", "moved") == seen(".")


def test_a_compiled_run_saves_the_bare_module(cli):
    options = "config=blobs.yaml model._target_=nets.Compiled train.steps=4 data.val_fraction=0 data.test_fraction=0"
    compiled = cli.fit("compiled", options, "runner.compile=true train.stop_at=2", env={"COMPILED": "1"})
    nets.Mlp(8, 3).load_state_dict(safetensors.torch.load_file(compiled.checkpoints[-1] / "model.safetensors"))
    cli("resume compiled runner.compile=false runner.replicas=2")
    assert_close_runs(compiled, cli.fit("eager", options))


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp64"])
def test_each_precision_is_near_fp32_and_resumes_equal(cli, precision):
    options = f"config=blobs.yaml runner.precision={precision} runner.replicas=2 train.clip_norm=1 data.batch_size=199"
    run = cli.assert_resumes_equal(options, stop_at=3)
    assert run.weights()["head.bias"].dtype == (torch.float64 if precision == "fp64" else torch.float32)
    assert run.losses[0] == pytest.approx(cli.fit("fp32", options, "runner.precision=fp32").losses[0], rel=0.02)
    assert ("_growth_tracker" in (run.checkpoints[-1] / "state.json").read_text()) == (precision == "fp16")


def test_a_signal_to_one_rank_pauses_all(cli):
    job = cli("fit run.dir=run runner.replicas=3", TROUBLED, env={"TROUBLE": "SIGTERM 17 2"}, status=143)
    assert job.out.count("trainer resume") == 1 and job.family() == []
    assert Run("run").result["steps"] == 18
    cli("resume run")
    assert_equal_runs(Run("run"), cli.fit("whole", TROUBLED, "runner.replicas=3"))


@pytest.mark.parametrize(("number", "whole_group"), [(signal.SIGINT, True), (signal.SIGTERM, False)])
def test_a_signal_to_the_launcher_pauses_all(cli, number, whole_group):
    hold_at(5)
    job = cli.start("fit config=blobs.yaml run.dir=run runner.replicas=2", HELD).until(lambda: is_held_at(5))
    job.signal(number, whole_group)
    wait_until_signalled(5)
    let_go()
    job.wait(128 + number)
    assert Run("run").result["status"] == "paused" and job.family() == [] and job.err == ""


@pytest.mark.parametrize(
    ("trouble", "expected"),
    [
        ("raise 17 1", "trouble in forward"),
        ("raise 17", "trouble in forward"),
        ("nan 17 1", "nan at step 17"),
        ("SIGKILL 17 1", "Replica 1 was killed"),
        ("SIGKILL 17 0", "Replica 0 was killed"),
    ],
)
def test_trouble_on_one_rank_ends_all_with_one_message(cli, trouble, expected):
    job = cli("fit run.dir=run runner.replicas=2", TROUBLED, env={"TROUBLE": trouble}, status=1)
    assert expected in job.err and job.err.count("Failed") == 1 and "Traceback" not in job.err
    assert job.family() == [] and Run("run").result["status"] == "failed"
    cli("resume run")
    assert_equal_runs(Run("run"), cli.fit("whole", TROUBLED, "runner.replicas=2"))


def test_a_refusal_is_told_once(cli):
    assert cli.refused("fit config=blobs.yaml runner.replicas=3 model.in_features=2").count("Refused") == 1


def test_jobs_side_by_side_listen_on_loopback_only_and_leave_no_orphan(cli):
    work = f"config=own.yaml {HELD} data.train.size=400 runner.replicas=2 data.workers=1"
    hold_at(5)
    jobs = {name: cli.start(f"fit run.dir={name}", work) for name in "ab"}
    for name, job in jobs.items():
        job.until(lambda: len(Run(name).rows) == 4)  # noqa: B023
        assert len(job.family()) == 5
        sockets = [socket for process in job.family() for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        shared = [area.path for process in job.family() for area in process.memory_maps() if "/sums-" in area.path]
        job.signal(signal.SIGKILL).wait()
        wait_for(lambda: not job.family())  # noqa: B023
        assert shared and not any(Path(file).exists() for file in shared)


def test_the_primitives_under_torchrun_and_replicas_from_python(cli):
    command = [SCRIPTS / "torchrun", "--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    done = subprocess.run(
        [*command, "--nproc-per-node=3", "primitives.py"], capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0 and done.stdout.count("checked") == 3, done.stderr
    program = "import trainer; trainer.fit('blobs.yaml', 'runner.replicas=2', 'run.dir=python')"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)
    assert_equal_runs(Run("python"), cli.fit("command", "config=blobs.yaml runner.replicas=2"))


def test_a_missing_device_is_refused(cli):
    assert "runner.device" in cli.refused("fit config=blobs.yaml runner.device=[63]")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_cuda_is_close_to_the_cpu_and_checkpoints_move_both_ways(cli, work):
    work += "" if "fp64" in work else " runner.precision=fp32"
    moved = cli.fit("moved", work, "runner.device=cuda train.stop_at=1")
    cli("resume moved runner.device=cpu runner.replicas=1 train.stop_at=2")
    cli("resume moved runner.device=cuda")
    assert_close_runs(cli.fit("cpu", work, "runner.device=cpu"), moved, tolerance=1e-3)
