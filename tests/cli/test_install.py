"""The built wheel, and the installed script in a real terminal."""

import os
import pty
import shutil
import subprocess
import sys
import zipfile
from contextlib import suppress

from harness import ROOT, SCRIPTS, Run


def test_the_wheel_holds_everything_and_trains_from_any_folder(tmp_path):
    source = tmp_path / "source"
    for name in ("trainer", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    files = {str(path.relative_to(source)) for path in source.glob("*/**/*") if path.is_file()}
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name.replace("configs/", "trainer/configs/", 1) for name in files} <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    program = "import trainer.configs as c, trainer.cli.main as m; assert '/site/' in c.__file__; m.run()"
    command = [sys.executable, "-c", program, "fit", "config=mnist", "train.steps=2", "run.dir=run"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert Run(tmp_path / "run").metrics["test/count"] == 10_000


def test_a_terminal_gets_the_live_display(cli):
    ours, theirs = pty.openpty()
    command = [SCRIPTS / "trainer", "fit", "config=blobs.yaml", "model.pause=0.02", "run.dir=[red]x"]
    process = subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    )
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert process.wait() == 0
    for part in ("samples/s", " left", "│", "val/accuracy", "waiting for data", "Saved in [red]x", "\x1b[?25h"):
        assert part in screen.decode()


def test_training_does_not_import_the_compiler(cli):
    command = [sys.executable, "-X", "importtime", "-m", "trainer", "fit", "config=blobs.yaml", "train.clip_norm=1"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " torch.optim" in imports and "torch._dynamo" not in imports and "sympy" not in imports
