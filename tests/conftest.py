import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import Cli
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keep the cache and the signing key out of the real home, and each run on one thread."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true")
    os.environ.update(TRAINER_CACHE=str(home / "cache"), XDG_STATE_HOME=str(home / "state"), OMP_NUM_THREADS="1")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """The command, in a folder with the user's modules, `blobs.npz` (3 classes), `line.npz` and their configs."""
    shutil.copytree(Path(__file__).parent / "project", tmp_path, dirs_exist_ok=True)
    generator = np.random.default_rng(0)
    labels = np.arange(250) % 3
    points = (generator.normal(size=(250, 8)) + np.eye(8)[labels] * 2).astype(np.float32)
    np.savez(tmp_path / "blobs.npz", x=points, y=labels)
    np.savez(tmp_path / "line.npz", x=points, y=points @ np.arange(8) + generator.normal(size=250))
    monkeypatch.chdir(tmp_path)
    command = Cli(tmp_path)
    yield command
    command.kill_leftovers()
