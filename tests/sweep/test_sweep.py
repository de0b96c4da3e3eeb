"""Guarantees S1 to S4."""

import csv
import os
import shlex
import signal
import statistics
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from filelock import FileLock
from harness import Run, Sweep, assert_equal_runs, wait_for
from holding import HELD, hold_at, is_held_at, let_go, wait_until_signalled
from hypothesis import given
from hypothesis import strategies as st

from trainer.data.splitting import Holdout

SWEEP = "sweep config=blobs.yaml run.dir=s"


def test_a_grid_runs_every_combination_as_it_would_run_alone(cli):
    job = cli(
        "fit -m config=blobs.yaml run.dir=s model._target_=nets.Picky model.dropout=0.2",
        "optim=sgd,adam optim.lr=0.01,0.1",
    )
    sweep = Sweep("s")
    assert [(row["optim"], row["optim.lr"]) for row in sweep.rows] == [
        (o, r) for o in ("sgd", "adam") for r in ("0.01", "0.1")
    ]
    alone = cli.fit("alone", "config=blobs.yaml model._target_=nets.Picky model.dropout=0.2 optim=adam optim.lr=0.1")
    assert_equal_runs(sweep.trials[3], alone)

    best = min(sweep.rows, key=lambda row: float(row["val/loss"]))
    assert best["rank"] == "1" and yaml.safe_load(Path("s/best.yaml").read_text())["runner"]["threads"] == 1
    repeat = shlex.split(job.out.partition("Repeat the best with: trainer")[2].splitlines()[0])
    cli(repeat, "run.dir=again")
    assert_equal_runs(Run("again"), sweep.trials[int(best["trial"])])


def test_the_grammar_and_a_space_in_the_file(cli):
    Path("c.yaml").write_text(
        "defaults: [blobs]\ntrain: {steps: 1}\nsweep:\n  space:\n    schedule: glob(c*)\n"
        "    model: {hidden: [3, 4]}\n    optim.lr: [5, 6]\n    data.batch_size: range(8, 17, 8)\n"
    )
    cli("sweep config=c.yaml run.dir=s optim.lr=0.1 optim.betas=choice([0.5,0.6])")
    rows = Sweep("s").rows
    settings = {(row["schedule"], row["model.hidden"], row["data.batch_size"]) for row in rows}
    assert settings == {(s, h, b) for s in ("constant", "cosine") for h in "34" for b in ("8", "16")} and len(rows) == 8
    assert "optim.lr" not in rows[0] and rows[0]["optim.betas"] == "[0.5, 0.6]"


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_a_search_draws_from_its_intervals_prunes_and_can_be_extended(cli, sampler):
    space = "optim.lr=tag(log,interval(1e-5,1e-1)) model.hidden=int(interval(4,32))"
    cli(SWEEP, space, f"sweep.trials=10 sweep.sampler={sampler} sweep.parallel=1")
    before = Sweep("s").rows
    cli("resume s sweep.trials=14")
    rows = Sweep("s").rows
    assert [row["optim.lr"] for row in rows[:10]] == [row["optim.lr"] for row in before]
    assert len({row["optim.lr"] for row in rows}) == 14
    assert all(1e-5 <= float(row["optim.lr"]) <= 0.1 and 4 <= int(row["model.hidden"]) <= 32 for row in rows)
    pruned = [trial for trial in Sweep("s").trials if trial.result["status"] == "pruned"]
    assert pruned and all(trial.result["steps"] < 39 and "test/loss" not in trial.metrics for trial in pruned)
    assert "cannot become 3" in cli.refused("resume s sweep.trials=3")
    assert "optim.lr cannot change" in cli.refused("resume s optim.lr=1")


def test_a_time_budget_stands_in_for_a_count(cli):
    cli(SWEEP, "optim.lr=interval(0.001,0.1) sweep.trials=1 train.steps=2")  # so that one finishes on any machine
    cli("resume s sweep.trials=null sweep.time_limit=1s")
    assert Run("s").result["status"] == "finished" and len(Sweep("s").rows) > 1


def test_seeds_and_folds_are_grouped_and_ranked_by_their_mean(cli):
    job = cli(SWEEP, "optim.lr=1e-4,0.05 seed=0,1 sweep.folds=3 sweep.metric=accuracy train.epochs=1")
    rows = Sweep("s").rows
    assert len(rows) == 12 and "±" in job.out
    for group in (rows[:6], rows[6:]):
        scores = [float(row["val/accuracy"]) for row in group]
        assert [float(group[0][key]) for key in ("mean", "std")] == pytest.approx(
            [statistics.mean(scores), statistics.stdev(scores)]
        )
        assert sum(int(row["val/count"]) for row in group[:3]) == 225
    assert rows[6]["rank"] == "1" and yaml.safe_load(Path("s/best.yaml").read_text())["data"]["fold"] is None


@given(st.integers(12, 80), st.integers(2, 5), st.integers(0, 9), st.booleans())
def test_each_sample_is_validated_in_exactly_one_fold(size, folds, seed, stratified):
    labels = (lambda rows: rows % 3) if stratified else None
    splits = [Holdout(0, 0.2, (fold + 1, folds), seed).random(size, labels) for fold in range(folds)]
    assert sorted([*splits[0]["test"], *np.concatenate([split["val"] for split in splits])]) == list(range(size))
    assert all(not set(split["train"]) & {*split["val"], *splits[0]["test"]} for split in splits)


def test_trials_are_ranked_on_validation_data_even_when_the_test_disagrees(cli):
    x, y = np.load("blobs.npz").values()
    np.savez("wrong.npz", x=x, y=(y + 1) % 3)
    cli(SWEEP, "optim.lr=1e-5,0.05 data.test_path=wrong.npz")
    idle, trained = Sweep("s").rows
    assert float(idle["test/loss"]) < float(trained["test/loss"]) and trained["rank"] == "1"


def test_a_trial_that_fails_in_any_way_is_shown_and_the_rest_go_on(cli):
    job = cli(SWEEP, "model._target_=nets.Picky model.fate=raise,kill,diverge,fine optim.lr=-1,0.01")
    rows = Sweep("s").rows
    assert [row["status"] for row in rows] == ["failed"] * 7 + ["finished"]
    assert all(part in job.out for part in ("picky", "SIGKILL", "became nan", "learning rate"))
    assert Run("s/trials/0003").result["status"] == "failed"
    cli("sweep config=blobs.yaml model._target_=nets.Picky model.fate=raise,diverge", status=1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("optim.lrr=1,2", "optim.lr?"),
        ("optim=adam,sdg", "sgd?"),
        ("optim.lr=1,2 model.in_features=3", "does not fit"),
        ("optim.lr=1,2 sweep.metric=test/accuracy", "validation"),
        ("optim.lr=1,2 data.val_fraction=0", "validation"),
        ("data.batch_size=interval(8,64)", "int(interval"),
        ("optim.lr=tag(log,interval(0,1))", "above zero"),
        ("optim.lr=interval(0,1) sweep.sampler=grid", "interval"),
        ("optim.lr=range(1000) model.hidden=range(1,1000)", "limit"),
        ("seed=range(1000000000000)", "limit"),
        ("optim.lr=1", "nothing to sweep"),
    ],
)
def test_an_error_common_to_all_is_refused_before_any_starts(cli, options, expected):
    assert expected in cli.refused(SWEEP, options)
    assert not Path("s").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_resumes(cli, number):
    hold_at(16)
    job = cli.start("sweep config=blobs.yaml train.steps=3,4,30,31,32 model.dropout=0.1 sweep.parallel=2", HELD)
    job.until(lambda: [len(Run(path).rows) for path in Path().glob("runs/blobs/*/trials/000[23]")] == [15, 15])
    job.signal(number, whole_group=number == signal.SIGINT)
    if number == signal.SIGINT:
        wait_until_signalled(16)
    let_go()
    job.wait(130 if number == signal.SIGINT else -9)
    wait_for(lambda: not job.family())
    (sweep,) = map(Sweep, Path("runs/blobs").iterdir())
    untouched = {path: path.stat().st_mtime_ns for path in sweep.trials[0].path.rglob("*")}
    os.mkdir("elsewhere")
    cli(
        "resume" if number == signal.SIGINT else f"resume ../{sweep.path}",
        cwd="." if number == signal.SIGINT else "elsewhere",
    )
    assert [row["status"] for row in sweep.rows] == ["finished"] * 5
    assert untouched == {path: path.stat().st_mtime_ns for path in sweep.trials[0].path.rglob("*")}
    assert_equal_runs(sweep.trials[3], cli.fit("alone", "config=blobs.yaml train.steps=31 model.dropout=0.1", HELD))


def test_a_trial_that_dies_while_the_sweep_is_being_stopped_has_not_failed(cli):
    hold_at(5)
    job = cli.start(SWEEP, HELD, "optim.lr=0.01,0.02 sweep.parallel=1").until(lambda: is_held_at(5))
    job.signal(signal.SIGTERM)
    wait_until_signalled(5)
    for trial in psutil.Process(job.pid).children():
        trial.kill()  # as a job scheduler does when the time to save is up
    job.wait(143)
    let_go()
    cli("resume s")
    assert [row["status"] for row in Sweep("s").rows] == ["finished"] * 2


def test_a_full_disk_in_the_users_own_code_stops_the_sweep_and_fails_no_trial(cli):
    write = "Path(os.environ['TO']).write_text('.')"
    Path("writer.py").write_text(f"import os\nfrom pathlib import Path\nclass Writer:\n  def on_end(*_): {write}\n")
    options = "optim.lr=0.01,0.02 train.steps=2 callbacks.one._target_=writer.Writer"
    assert "No space left" in cli(SWEEP, options, env={"TO": "/dev/full"}, status=1).err
    cli("resume s", env={"TO": os.devnull})
    assert [row["status"] for row in Sweep("s").rows] == ["finished"] * 2


def test_a_trial_waits_for_another_job_to_let_go_of_its_folder(cli):
    cli(SWEEP, "optim.lr=0.01,0.02 train.stop_at=2")
    with FileLock("s/trials/0000/.lock"):
        job = cli.start("resume s")
        job.until(lambda: "Trial 0000 waits" in job.out)
    job.wait(0)
    assert [row["status"] for row in Sweep("s").rows] == ["finished"] * 2


def test_a_running_trial_goes_on_from_its_checkpoint(cli):
    cli(SWEEP, "model._target_=nets.Recorder optim.lr=0.01,0.02 train.stop_at=20")
    assert [row["status"] for row in Sweep("s").rows] == ["paused"] * 2
    assert "trust=true" in cli.refused("resume s", env={"XDG_STATE_HOME": os.path.abspath("stranger")})
    cli("resume s", env={"SEEN": "later"})
    assert len(Path("later-0.jsonl").read_text().splitlines()) == 2 * 19 + 1  # and the one step that checks the config


def test_trials_may_have_replicas(cli):
    cli(SWEEP, "optim.lr=0.01,0.02 runner.replicas=2")
    assert_equal_runs(Sweep("s").trials[0], cli.fit("alone", "config=blobs.yaml runner.replicas=2"))


def test_the_sweep_holds_no_more_memory_or_files_after_many_trials(cli):
    job = cli.start(SWEEP, "optim.lr=range(0.001,1,0.001) train.steps=1 sweep.parallel=2")
    process, readings = psutil.Process(job.pid), []
    for trial in ("0010", "0070"):
        job.until(Path(f"s/trials/{trial}").exists)
        readings.append((process.memory_info().rss, process.num_fds()))
    job.signal(signal.SIGTERM).wait(143)
    assert readings[1][0] - readings[0][0] < 5e6 and readings[1][1] - readings[0][1] < 10
    assert len(job.out.splitlines()) < 70


def test_swept_text_stays_text(cli):
    job = cli(SWEEP, "model._target_=nets.Picky train.steps=1", ["model.fate='=1+1','[red]x[/red]','\x1b[2J'"])
    with open("s/results.csv", newline="") as file:
        assert [row["model.fate"] for row in csv.DictReader(file)][:2] == ["'=1+1", "[red]x[/red]"]
    assert "[red]x[/red]" in job.out and "\x1b" not in job.out


@pytest.mark.parametrize("options", ["optim=adamw", "optim=sgd runner.replicas=2"])
def test_the_range_test_picks_a_good_rate_and_leaves_no_trace(cli, options):
    options += " config=blobs.yaml model.norm=true model.dropout=0.1"
    auto = cli.fit("auto", options, "optim.lr=auto train.stop_at=5")
    cli.fit("auto", options, "optim.lr=auto run.resume=true")
    rate = yaml.safe_load((auto.path / "config.yaml").read_text())["optim"]["lr"]
    assert_equal_runs(auto, cli.fit("given", options, f"optim.lr={rate}"))
    assert auto.losses[-1] < 0.6 * auto.losses[0]
