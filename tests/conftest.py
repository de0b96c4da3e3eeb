import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import Cli
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.register_profile("thorough", deadline=None, max_examples=400, database=None)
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


@pytest.fixture
def tiny_pretrained(cli):
    """Folders in the hub's layout, `tiny_images` and `tiny_text`, with random weights."""
    import transformers

    from trainer.data.encoders.tokenizer import fit

    transformers.set_seed(0)
    images = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(images).save_pretrained("tiny_images")
    settings = {"size": {"height": 16, "width": 16}, "image_mean": [0.4] * 3, "image_std": [0.2] * 3}
    Path("tiny_images/preprocessor_config.json").write_text(json.dumps(settings))
    text = transformers.BertConfig(
        vocab_size=300, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    transformers.BertModel(text).save_pretrained("tiny_text")
    Path("tiny_text/tokenizer.json").write_text(json.dumps(fit("bpe", 300, ["so fine so grim " * 9])["subwords"]))
