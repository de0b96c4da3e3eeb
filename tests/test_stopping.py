"""Guarantee R2, where the way out is not clear: a closed terminal or pipe, and a read that hangs."""

import os
import pty
import signal
import sys

import pytest
from harness import Run

SLOW = "config=own.yaml data.train.pause=0.003 data.workers=0 train.epochs=4"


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


def nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


@pytest.mark.parametrize(("close", "replicas"), [(close_the_pipe, 2), (close_the_terminal, 1)])
def test_a_run_goes_on_when_nothing_reads_its_output(cli, close, replicas):
    run = cli.fit("run", f"config=blobs.yaml model._target_=host.Chatty runner.replicas={replicas}", prepare=close)
    assert run.result["status"] == "finished"


@pytest.mark.parametrize("options", ["data.workers=1", "runner.replicas=2"])
def test_sighup_to_every_process_saves(cli, options):
    run = Run("run")
    job = cli.start("fit run.dir=run", SLOW, options, prepare=heed_hangups).until(lambda: len(run.rows) > 1)
    job.signal(signal.SIGHUP, whole_group=True).wait(129)
    assert "trainer resume run" in job.out and job.family() == []
    assert run.checkpoints[-1].name == f"step-{run.rows[-1]['step']:08d}"


def test_sighup_is_ignored_under_nohup(cli):
    run = Run("run")
    job = cli.start("fit run.dir=run", SLOW, prepare=nohup).until(lambda: run.rows)
    job.signal(signal.SIGHUP).wait(0)
    assert run.result["status"] == "finished"
