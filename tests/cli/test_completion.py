"""Shell completion, with the keys pressed in real shells."""

import os
import pty
import select
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from harness import SCRIPTS

SHELLS = {
    "bash": ("bash --norc -i", 'eval "$(trainer completion bash)"'),
    "zsh": ("zsh -f -i", 'autoload compinit; compinit -u -D; eval "$(trainer completion zsh)"'),
    "fish": ("fish --no-config -i", "trainer completion fish | source"),
}


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("trainer re", "report resume"),
        ("trainer fit config=mnist_l", "config=mnist_lstm"),
        ("trainer fit config=bl", "config=blobs.yaml"),
        ("trainer fit config=mnist tra", "train."),
        ("trainer fit config=mnist train.ep", "train.epochs="),
        ("trainer fit optim=adam", "optim=adam optim=adamax optim=adamw"),
        ("trainer fit runner.precision=fp", "runner.precision=fp16 runner.precision=fp32 runner.precision=fp64"),
        ("trainer fit config=mnist optim=sgd optim.mo", "optim.momentum="),
        ("trainer sweep config=table data.ta", "data.target="),
        ("trainer fit config=table data.decimal=c", "data.decimal=comma"),
        ("trainer fit data.path=l", "data.path=line.npz"),
        ("trainer export run fo", "format="),
        ("trainer export run format=p", "format=peft format=pt2"),
        ("trainer fit config=table data.header=t", "data.header=true"),
        ("trainer ensemble run o", "out= own.yaml"),
        ("trainer eval run data.b", "data.batch_size="),
        ("trainer eval run optim", ""),
        ("trainer predict run blobs.n", "blobs.npz"),
        ("trainer fit config=nothing model.h", ""),
        ("trainer fit 'open", ""),
    ],
)
def test_what_is_offered(cli, line, offered):
    assert cli("completion", env={"COMP_LINE": line}).out.split() == offered.split()


def test_a_press_of_tab_runs_none_of_the_users_code(cli):
    Path("trap.py").write_text("open('sprung', 'w')\nclass Net: ...")
    Path("trap.yaml").write_text("model: {_target_: trap.Net, hidden: 3}")
    assert cli("completion", env={"COMP_LINE": "trainer fit config=trap.yaml model.h"}).out == "model.hidden="
    assert not Path("sprung").exists()


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_in_the_shell(cli, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    Path("my data.csv").touch()
    ours, theirs = pty.openpty()
    command, setup = SHELLS[shell]
    environment = {"PATH": f"{SCRIPTS}:{os.environ['PATH']}", "TERM": "vt100", "HOME": str(cli.folder)}
    process = subprocess.Popen(
        ["setsid", "--ctty", *command.split()], stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    )
    # The last keys go back to the start of the line, and make it one that writes its words down.
    keys = "trainer fi\tconf\tmnist_l\ttra\tep\t3 data.path=my\t\x01printf '%s\\n' >typed \r"
    os.write(ours, f"{setup}\r{keys}".encode())
    screen, deadline = b"", time.monotonic() + 60
    while not (Path("typed").exists() and Path("typed").read_text()) and time.monotonic() < deadline:
        screen += os.read(ours, 4096) if select.select([ours], [], [], 0.1)[0] else b""
    process.kill()
    process.wait()
    typed = Path("typed").read_text().splitlines()
    assert typed == ["trainer", "fit", "config=mnist_lstm", "train.epochs=3", "data.path=my data.csv"], screen
