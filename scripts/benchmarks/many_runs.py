"""The verbs that look through a folder of runs, on a hundred and on a thousand."""

import shutil
import tempfile
from pathlib import Path

from compare import time_command

with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    time_command("-m trainer fit config=mnist_mlp model.hidden=[4] train.log_every=20 run.dir=first", folder)
    config = (folder / "first/config.yaml").read_text()
    for count in (100, 1_000):
        for index in range(count):
            copy = shutil.copytree(folder / "first", folder / f"runs/{index}", dirs_exist_ok=True)
            (copy / "config.yaml").write_text(config.replace("lr: 0.005", f"lr: {index / 1e4}"))
        time_command(f"-m trainer fit config=mnist_mlp train.steps=2 train.stop_at=1 run.dir=runs/of-{count}", folder)
        for command in ("runs", "report runs", "resume"):
            timing = time_command(f"-m trainer {command}", folder)
            print(f"{count:5} runs  {command:12} {timing.seconds:5.1f} s {timing.megabytes:5.0f} MB", flush=True)
