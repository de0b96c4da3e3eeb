"""Store a tiny paused run of each kind of data, and a paused sweep: `python tests/stored/make.py format-N.tar.gz`.

Run it once for each format, with the release that introduces it, and never replace an archive. Beside the runs goes
what that release predicted from them, and how they ended when it resumed them.
"""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import samples

# For each run: its data, which it also predicts, and its other keys.
RUNS = {
    "arrays": ("blobs.npz", "model.hidden=[4] train.ema=0.9 schedule=plateau train.clip_norm=1"),
    "table": ("people.csv", "config=table data.target=outcome model.width=4 model.members=2"),
    "images": ("pictures", "config=images model.stem=2 model.channels=[4] data.jitter=0.2"),
    "documents": ("letters", "config=text model.width=8 model.heads=1 data.vocab_size=270"),
    "text": ("book.txt", "config=text model.width=8 model.depth=1 model.heads=1 data.context=8"),
    "series": ("load.csv", "config=series data.context=12 data.horizon=3"),
}
COMMON = "data.batch_size=8 train.steps=12 train.eval_every=3 train.log_every=1 train.stop_at=5 runner.threads=1"


def write_data():
    points = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    np.savez("blobs.npz", x=points, y=points[:, 0] > 0)
    samples.write_csv("people.csv", samples.people(60))
    samples.write_images("pictures", 10)
    samples.write_documents("letters", 10)
    Path("book.txt").write_text("so fine and so grim. " * 30)
    samples.write_series("load.csv", 120, gaps=True)


def trainer(words):
    subprocess.run([sys.executable, "-m", "trainer", *words.split()], check=True, stdout=subprocess.DEVNULL)


def make_runs():
    for name, (path, keys) in RUNS.items():
        trainer(f"fit {keys} data.path={path} {COMMON} run.dir=runs/{name}")
        trainer(
            f"predict runs/{name} "
            + ("prompt=so temperature=0 out=text.txt" if name == "text" else f"{path} out={name}.csv")
        )
    trainer(f"sweep data.path=blobs.npz model.hidden=[4] optim.lr=0.1,0.01 {COMMON} run.dir=runs/sweep")
    shutil.copytree("runs", "paused")
    for name in (*RUNS, "sweep"):
        trainer(f"resume runs/{name}")
    endings = {str(path.parent): json.loads(path.read_text())["metrics"] for path in Path("runs").rglob("result.json")}
    Path("endings.json").write_text(json.dumps(endings))
    shutil.rmtree("runs")
    Path("paused").rename("runs")


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(sys.argv[1], "x:gz") as archive, chdir(scratch):
        write_data()
        make_runs()
        for file in Path().rglob("*"):
            if file.suffix in (".json", ".yaml", ".csv"):
                file.write_bytes(file.read_bytes().replace(scratch.encode(), b"/gone"))
        archive.add(".", filter=anonymous)
