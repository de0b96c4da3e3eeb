"""Guarantees R1 to R9."""

import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from harness import Run, assert_equal_runs, wait_for
from holding import HELD, hold_at, is_held_at, let_go, wait_until_signalled
from hypothesis import given
from hypothesis import strategies as st

from trainer.store import state

# Everything that carries state from one step to the next.
STATEFUL = (
    "config=blobs.yaml model.dropout=0.2 model.norm=true optim.lr=0.2 schedule=plateau schedule.patience=0 "
    "schedule.warmup=3 schedule.factor=0.9 train.ema=0.5 train.patience=4 train.epochs=30 train.log_every=4"
)
TROUBLED = "config=blobs.yaml model._target_=nets.Troubled model.dropout=0.2"
NOISY = "config=own.yaml data.train.noisy=true data.train.size=200 model.dropout=0.2"


def test_any_number_of_stops_changes_nothing(cli):
    whole = cli.fit("whole", STATEFUL)
    assert whole.result["status"] == "stopped_early"
    pieces = cli.fit("pieces", STATEFUL, "train.stop_at=1")
    for step in (2, 12, 13, 14, 26, 40, whole.result["steps"] - 1):
        cli(f"resume pieces train.stop_at={step}")
        assert (pieces.result["status"], pieces.result["steps"]) == ("paused", step)
    cli("resume pieces")
    assert_equal_runs(whole, pieces)


@pytest.mark.parametrize("view", ["true", "false"])
def test_convolutions_resume_in_either_memory_layout(cli, view):
    np.savez("blobs.npz", x=np.random.default_rng(0).integers(0, 255, (60, 1, 8, 8), np.uint8), y=np.arange(60) % 3)
    options = f"config=blobs.yaml model._target_=nets.Viewing model.view={view}"
    cli.assert_resumes_equal(options, stop_at=4)


def test_tied_weights_resume(cli):
    cli.assert_resumes_equal("config=blobs.yaml model._target_=nets.Tied train.ema=0.9", stop_at=4)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_saves_and_leaves_none_behind(cli, number):
    run = Run("my run")
    hold_at(5)
    job = cli.start("fit", NOISY, HELD, "data.workers=2", ["run.dir=my run"]).until(lambda: is_held_at(5))
    assert len(job.family()) == 3
    job.signal(number, whole_group=True)
    wait_until_signalled(5)
    let_go()
    job.wait(128 + number)
    assert "trainer resume 'my run'" in job.out and job.err == "" and job.family() == []
    assert run.result["status"] == "paused" and run.checkpoints[-1].name == f"step-{run.rows[-1]['step']:08d}"
    cli("resume", ["my run"])
    assert_equal_runs(run, cli.fit("whole", NOISY, HELD))


def test_a_second_interrupt_exits_at_once(cli):
    hold_at(5)
    job = cli.start("fit config=blobs.yaml", HELD).until(lambda: is_held_at(5))
    job.signal(signal.SIGINT)
    wait_until_signalled(5)
    job.signal(signal.SIGINT).wait(130)


def test_kills_at_random_moments_lose_nothing(cli):
    options, moments = f"{NOISY} data.workers=1 checkpoint.every_steps=1 model.hidden=20000", random.Random(0)
    run = Run("killed")
    for target in (0, 3, 9, 17, 24, 26, 33, 41):
        job = cli.start("fit run.dir=killed run.resume=true", options)
        job.until(lambda: run.path.exists() and len(run.rows) >= target)  # noqa: B023
        time.sleep(moments.random() * 0.01)  # a row is written just before its save
        job.signal(signal.SIGKILL).wait()
        wait_for(lambda: not job.family())  # noqa: B023
    cli("fit run.dir=killed run.resume=true", options)
    assert_equal_runs(run, cli.fit("whole", options))


@pytest.mark.parametrize("name", ["model.safetensors", "state.safetensors", "state.json", "manifest.json"])
@pytest.mark.parametrize("damage", ["flip", "delete"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(cli, name, damage):
    run = cli.fit("run", "config=blobs.yaml train.stop_at=20")
    file = run.checkpoints[-1] / name
    content = file.read_bytes()
    file.unlink() if damage == "delete" else file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert "step-00000020 is damaged" in cli("resume run").out
    assert_equal_runs(run, cli.fit("whole", "config=blobs.yaml"))


def test_a_run_with_only_damaged_checkpoints_is_not_started_over(cli):
    run = cli.fit("run", "config=blobs.yaml train.stop_at=3")
    (run.checkpoints[0] / "state.json").write_text("")
    assert "no earlier one" in cli.refused("resume run")
    assert len(run.rows) == 3


def allow_small_files_only():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def test_a_failed_save_is_reported_and_harms_nothing(cli):
    run = cli.fit("run", "config=blobs.yaml model.hidden=2000 train.stop_at=5")
    job = cli("resume run", prepare=allow_small_files_only, status=1)
    assert "run/checkpoints/step-00000013" in job.err and "Traceback" not in job.err
    assert os.listdir("run/checkpoints") == ["step-00000005"] and run.result["status"] == "failed"
    cli("resume run")
    assert_equal_runs(run, cli.fit("whole", "config=blobs.yaml model.hidden=2000"))


def test_overrides_take_effect_and_are_recorded(cli):
    run = cli.fit("run", "config=blobs.yaml train.epochs=1")
    cli("resume run train.epochs=3")
    assert_equal_runs(run, cli.fit("whole", "config=blobs.yaml"))
    cli("resume run train.epochs=4 optim.lr=0.5")
    assert run.rows[-1]["lr"] == 0.5 and "lr: 0.5" in (run.path / "config.yaml").read_text()
    assert {"step": 39, "key": "optim.lr", "from": 0.01, "to": 0.5} in run.record["overrides"]


@pytest.mark.parametrize(
    "schedule", ["schedule=linear", "schedule._target_=torch.optim.lr_scheduler.CosineAnnealingLR"]
)
def test_a_longer_run_stretches_its_schedule_and_says_so(cli, schedule):
    run = cli.fit("run", "config=blobs.yaml train.stop_at=13", schedule)
    assert "schedule now spans" in cli("resume run train.epochs=6").out
    assert run.rows[38]["lr"] > 0.004 and run.rows[-1]["lr"] < 2e-4


def test_a_torch_schedule_that_has_fallen_to_zero_rises_in_a_longer_run(cli):
    options = "config=blobs.yaml schedule._target_=torch.optim.lr_scheduler.CosineAnnealingLR"
    run, longer = cli.fit("run", options, "train.steps=5"), cli.fit("longer", options, "train.steps=9")
    cli("resume run train.steps=9")
    assert [row["lr"] for row in run.rows[5:]] == [row["lr"] for row in longer.rows[5:]]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("seed=1", "seed was 0 and cannot become 1"),
        ("data.batch_size=8", "16 and cannot become 8"),
        ("model.hidden=3", "model.hidden"),
        ("train.epochs=1", "3 and cannot become 1"),
    ],
)
def test_other_overrides_are_refused(cli, override, expected):
    run = cli.fit("run", "config=blobs.yaml train.stop_at=20")
    before = {path: path.read_bytes() for path in run.path.glob("*.*")}
    assert expected in cli.refused("resume run", override)
    assert expected in cli.refused("fit config=blobs.yaml run.dir=run run.resume=true", override)
    assert before == {path: path.read_bytes() for path in run.path.glob("*.*")}


def test_changed_data_is_refused_moved_data_is_not_and_changed_code_is_named(cli):
    run = cli.fit("run", "config=blobs.yaml train.stop_at=5")
    shutil.copy("blobs.npz", "moved.npz")
    x, y = np.load("blobs.npz").values()
    np.savez("blobs.npz", x=x + 1, y=y)
    assert "blobs.npz" in cli.refused("resume run")
    Path("nets.py").write_text(Path("nets.py").read_text() + "\nEDITED = True\n")
    assert "module nets has changed" in cli("resume run data.path=moved.npz").out
    assert run.result["status"] == "finished"


@pytest.mark.parametrize("options", ["data.workers=0", "data.workers=1", "data.workers=2 data.sharded=true"])
def test_a_stream_with_state_seeks(cli, options):
    options += (
        " config=own.yaml data.train._target_=sets.SeekingStream data.train.size=400 data.classes=3 train.epochs=1"
    )
    run = cli.fit("run", options, "train.stop_at=41")
    os.remove("reads.txt")
    cli("resume run")
    probed = 128 + 3 * 5
    assert min(index for index in map(int, Path("reads.txt").read_text().split()) if index > probed) >= 320
    assert_equal_runs(run, cli.fit("whole", options))


def test_a_stream_without_state_is_replayed(cli):
    options = "config=own.yaml data.train._target_=sets.Stream data.train.noisy=true"
    run = cli.fit("run", options, "train.stop_at=5")
    cli("resume run train.stop_at=7 data.workers=1")
    cli("resume run")
    assert_equal_runs(run, cli.fit("whole", options))


def test_fit_overwrites_nothing_and_two_jobs_cannot_share_a_folder(cli):
    job = cli.start("fit run.dir=run", TROUBLED, env={"TROUBLE": "hang 5"}).until(Path("hanging").exists)
    assert "already holds" in cli.refused("fit run.dir=run", TROUBLED)
    assert "in use" in cli.refused("resume run")
    job.signal(signal.SIGKILL).wait()
    Path("config.yaml").write_text("mine")
    assert "already holds config.yaml" in cli.refused("fit run.dir=. run.resume=true", TROUBLED)
    for job in [cli.start("fit config=blobs.yaml") for _ in range(3)]:
        job.wait(0)
    assert len(os.listdir("runs/blobs")) == 3


@pytest.mark.parametrize(
    ("trouble", "expected"), [("nan 17", "nan at step 17"), ("nan_gradient 26", "not finite after step 26")]
)
def test_a_non_finite_step_fails_and_leaves_the_last_good_checkpoint(cli, trouble, expected):
    job = cli("fit run.dir=run train.log_every=50", TROUBLED, env={"TROUBLE": trouble}, status=1)
    run = Run("run")
    assert expected in job.err and run.result["status"] == "failed"
    assert [path.name for path in run.checkpoints] == ["step-00000013"]
    assert all(tensor.isfinite().all() for tensor in run.weights().values())


def test_nan_is_never_the_best(cli):
    x, y = np.load("blobs.npz").values()
    np.savez("one.npz", x=x[y == 0], y=y[y == 0])
    run = cli.fit("run", "config=blobs.yaml data.val_path=one.npz task.metrics=[auroc] train.monitor=auroc")
    assert run.result["best_step"] is None and run.rows[-1]["val/auroc"] is None


def test_checkpoints_are_saved_by_the_clock(cli):
    slow = "config=blobs.yaml model.pause=0.04 train.steps=8"
    assert len(cli.fit("run", slow, "checkpoint.every_minutes=0.0005 checkpoint.keep=99").checkpoints) > 2


def test_a_time_limit_pauses_and_resume_finds_the_unfinished_run(cli):
    job = cli("fit config=blobs.yaml model.pause=0.02 train.epochs=100 train.time_limit=0.5s")
    (run,) = map(Run, Path("runs/blobs").iterdir())
    assert run.result["status"] == "paused" and run.result["seconds"] >= 0.5 and "trainer resume" in job.out
    cli("fit config=blobs.yaml train.steps=1")
    cli(f"resume train.steps={run.result['steps'] + 2}")
    assert run.result["status"] == "finished"
    assert "no unfinished run" in cli.refused("resume")


def stranger():
    return {"XDG_STATE_HOME": os.path.abspath("strangers-home")}


def test_a_foreign_run_builds_its_own_classes_only_with_consent(cli):
    cli.fit("own", "config=blobs.yaml train.stop_at=3", env=stranger())
    Path("nets.py").write_text(Path("nets.py").read_text() + "\nopen('imported', 'w').close()\n")
    with open("own/config.yaml", "a") as file:
        file.write("trust: true\n")
    assert "trust=true" in cli.refused("resume own")
    assert not Path("imported").exists()
    os.mkdir("moved")
    shutil.move("nets.py", "moved")
    cli("resume own trust=true run.code=moved")


def test_a_run_stays_trusted_when_its_config_is_not_rewritten_after_its_record(cli):
    config = cli.fit("run", "config=blobs.yaml train.stop_at=1").path / "config.yaml"
    first = config.read_text()
    for epochs in (4, 5):  # as if each resume had been killed between the two files
        cli(f"resume run train.epochs={epochs} train.stop_at=1")
        config.write_text(first)
    cli("resume run")


def test_a_foreign_collate_function_needs_consent_too(cli):
    Path("payload.py").write_text("open('pwned', 'w').close()\n")
    config = cli.fit("run", "config=own.yaml model=mlp train.stop_at=3").path / "config.yaml"
    text = config.read_text().replace("sets.Points", "torch.nn.Identity")
    config.write_text(text.replace("  sharded:", "  collate: payload.go\n  sharded:"))
    assert "payload.go" in cli.refused("resume run") and not Path("pwned").exists()


def test_a_dataset_with_a_generator_of_its_own_still_resumes(cli):
    run = cli.fit("run", "config=own.yaml data.train._target_=sets.Unruly train.stop_at=3")
    assert "has changed" in cli.refused("resume run", env={"SIZE": "40"})
    cli("resume run")
    assert run.result["status"] == "finished"


def test_a_foreign_run_of_stock_parts_opens_without_its_code_folder(cli):
    run = cli.fit("run", "config=blobs.yaml model=mlp train.stop_at=3 run.code=theirs", env=stranger())
    cli("resume run")
    assert run.result["status"] == "finished" and "theirs" not in (run.path / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("model/mlp", "os.system\n  command: touch pwned"),
        ("model/mlp", "trainer.data.cache.Path\n  _args_: [pwned]"),
        ("model/mlp", "trainer.models.mlp.nn.Module"),
        ("model/mlp", "model/../model/mlp"),
        ("model/mlp", "trainer.data.cache.os.mkdir\n  path: pwned"),
        ("dropout: 0.0", "dropout: {_target_: os.mkdir, path: pwned}"),
        ("loss: null", "loss: os.mkdir"),
        ("seed: 0", "seed: ${oc.decode:'0'}"),
        ("seed: 0", "seed: !!python/object/apply:os.mkdir [pwned]"),
        ("seed: 0", "defaults: [blobs]"),
    ],
)
def test_a_tampered_config_runs_nothing(cli, old, new):
    config = cli.fit("run", "config=blobs.yaml model=mlp train.stop_at=3").path / "config.yaml"
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))
    cli.refused("resume run")
    assert not Path("pwned").exists()


def test_checkpoints_are_safetensors_and_json_and_a_newer_format_is_refused(cli):
    run = cli.fit("run", "config=blobs.yaml train.stop_at=3")
    assert {path.suffix for path in run.checkpoints[0].iterdir()} == {".safetensors", ".json"}
    (run.path / "run.json").write_text(json.dumps(run.record | {"format": 99}))
    assert "Upgrade" in cli.refused("resume run")


_KEYS = st.integers() | st.text(max_size=3)
_PLAIN = st.none() | st.booleans() | _KEYS | st.floats(allow_nan=False) | st.binary(max_size=3)


@given(
    st.recursive(
        _PLAIN, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(_KEYS, inner), max_leaves=8
    )
)
def test_state_survives_strict_json(value):
    assert state.decode(json.loads(json.dumps(state.encode(value, "part", {}), allow_nan=False)), {}) == value
