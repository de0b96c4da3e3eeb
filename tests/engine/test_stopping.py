"""Guarantee R2, where the way out is not clear: a closed terminal or pipe, and a read that hangs."""

import os
import pty
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
from harness import Run, assert_equal_runs, wait_for
from holding import HELD, hold_at, is_held_at, let_go, wait_until_signalled

WORK = f"config=own.yaml {HELD} data.workers=0 train.epochs=6"


def print_to(descriptor):
    for name, standard in (("stdout", 1), ("stderr", 2)):
        stream = os.fdopen(os.dup2(descriptor, standard), "w", closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def close_the_pipe():
    reader, writer = os.pipe()
    print_to(writer)
    os.close(reader)


def close_the_terminal():
    window, terminal = pty.openpty()
    print_to(terminal)
    os.close(window)


def heed_hangups():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def signal_at_fork(hook):
    sys.path.insert(0, os.getcwd())
    import host

    os.register_at_fork(**{hook: host.signal_this_job})


def nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


@pytest.mark.parametrize(("close", "replicas"), [(close_the_pipe, 2), (close_the_terminal, 1)])
def test_a_run_goes_on_when_nothing_reads_its_output(cli, close, replicas):
    run = cli.fit("run", f"config=blobs.yaml model._target_=host.Chatty runner.replicas={replicas}", prepare=close)
    assert run.result["status"] == "finished"


@pytest.mark.parametrize("options", ["data.workers=1", "runner.replicas=2"])
def test_sighup_to_every_process_saves(cli, options):
    run = Run("run")
    hold_at(7)
    job = cli.start("fit run.dir=run", WORK, options, prepare=heed_hangups).until(lambda: is_held_at(7))
    job.signal(signal.SIGHUP, whole_group=True)
    wait_until_signalled(7)
    let_go()
    job.wait(129)
    assert "trainer resume run" in job.out and job.family() == []
    assert run.checkpoints[-1].name == f"step-{run.rows[-1]['step']:08d}"


def test_sighup_is_ignored_under_nohup(cli):
    hold_at(7)
    job = cli.start("fit run.dir=run", WORK, prepare=nohup).until(lambda: is_held_at(7))
    job.signal(signal.SIGHUP)
    let_go()
    job.wait(0)
    assert Run("run").result["status"] == "finished"


@pytest.mark.parametrize(
    ("options", "env", "saves"),
    [
        ("data.workers=0", {}, True),
        ("data.workers=2", {}, True),
        ("data.workers=0", {"IN_C": "1"}, False),
        ("data.workers=0 runner.replicas=2", {}, False),
    ],
    ids=["in this process", "in a worker", "in C code", "on the second replica"],
)
def test_sigterm_ends_a_read_that_hangs_and_the_run_resumes_equal(cli, options, env, saves):
    run, options = Run("run"), f"{WORK} data.train._target_=host.Hanging model.dropout=0.2 {options}"
    hold_at(7)
    job = cli.start("fit run.dir=run", options, env=env).until(lambda: is_held_at(7))
    Path("hang").write_text("1" if "replicas" in options else "0")
    let_go()
    job.until(Path("hung").exists).signal(signal.SIGTERM).wait(143)
    wait_for(lambda: not job.family())
    assert "trainer resume" in job.out + job.err and "Traceback" not in job.err
    assert not saves or run.checkpoints[-1].name == f"step-{run.rows[-1]['step']:08d}"
    Path("hang").unlink()
    cli("resume run")
    assert_equal_runs(run, cli.fit("whole", options))


@pytest.mark.parametrize("hook", ["before", "after_in_parent", "after_in_child"])
@pytest.mark.parametrize("command", ["fit data.workers=1", "fit runner.replicas=2", "sweep optim.lr=0.1,0.2"])
def test_sigterm_during_a_fork_ends_the_command_cleanly(cli, command, hook):
    job = cli(command, WORK.replace("data.workers=0", ""), prepare=partial(signal_at_fork, hook), status=143)
    wait_for(lambda: not job.family())
    assert "Traceback" not in job.err


@pytest.mark.parametrize("moment", ["destructor", "caught", "replaced"])
def test_sigterm_is_not_lost_when_its_error_is(cli, moment):
    Path("hit.py").write_text(f"import host, sets\nhost.signal_in({moment!r})\nPoints = sets.Points\n")
    job = cli("fit", WORK, "data.train._target_=hit.Points", status=143)
    assert "Traceback" not in job.err


@pytest.mark.parametrize("replicas", [1, 2])
def test_sigterm_cuts_an_evaluation_short_and_the_run_resumes_equal(cli, replicas):
    run = Run("run")
    options = "config=own.yaml data.classes=3 data.val._target_=host.Endless data.val.size=3000"
    options += f" runner.replicas={replicas}"
    job = cli.start("fit run.dir=run data.workers=0", options, env={"ENDLESS": "1"}).until(Path("crawling").exists)
    job.signal(signal.SIGTERM).wait(143)
    assert len(run.checkpoints) == 1 and not any("val/loss" in row for row in run.rows)
    # As if a kill came while that checkpoint was being saved again, after its evaluation.
    run.checkpoints[0].rename(run.path / "checkpoints" / f".replaced-{run.checkpoints[0].name}")
    assert "from step 5" in cli("resume run").out
    assert_equal_runs(run, cli.fit("whole", options))
