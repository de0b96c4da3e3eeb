"""pandas, Polars and Arrow tables in `trainer.fit` and `predict`, and `fit` in a notebook."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import samples
import torch
from harness import Run, assert_equal_runs
from PIL import Image

import trainer

SMALL = {"train.steps": 12, "model": "mlp", "model.hidden": [8], "quiet": True}


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def people():
    return pd.DataFrame(samples.people(), columns=samples.HEADER)


def test_a_run_on_a_frame_equals_one_on_the_file_and_resumes_from_the_command(cli):
    frame = people().sample(frac=1, random_state=0)
    frame.to_csv("t.csv", index=False)
    on_file = trainer.fit("table", data={"path": "t.csv", "target": "outcome"}, **SMALL)
    paused = trainer.fit("table", "train.stop_at=5", data={"path": frame, "target": "outcome"}, **SMALL)
    os.remove("t.csv")
    cli("resume", paused.dir)
    assert_equal_runs(Run(paused.dir), Run(on_file.dir))

    stored = sorted(paused.dir.glob("data/*"))
    for again in ({"dir": paused.dir}, {"dir": paused.dir, "resume": True}):
        with pytest.raises(trainer.Refused, match=r"already holds|has changed"):
            trainer.fit("table", data={"path": frame[:100], "target": "outcome"}, run=again, **SMALL)
    assert sorted(paused.dir.glob("data/*")) == stored
    with pytest.raises(trainer.Refused, match="no column 'y'"):
        trainer.fit("table", data={"path": frame, "target": "y"}, run={"dir": "refused"}, **SMALL)
    assert not list(Path("refused").glob("data/*"))


def test_every_library_predicts_what_the_command_writes(cli):
    frame = people()
    held_out = pl.from_pandas(frame[100:])
    run = trainer.fit("table", data={"path": frame[:100], "val_path": held_out, "target": "outcome"}, **SMALL)
    assert run.metrics["val/count"] == 20
    frame.loc[0, ["città", "spent", "note"]] = "Oslo", None, None
    frame.to_csv("new.csv", index=False)
    cli("predict", run.dir, "new.csv out=p.csv keep=[height]")
    written, trained = pd.read_csv("p.csv"), trainer.load(run.dir)
    versions = [
        frame,
        frame.astype({"città": "category", "joined": "datetime64[ns]", "spent": "Float64"}).iloc[:, ::-1],
        frame.assign(spent=frame["spent"].astype(object).fillna("?")),
        pl.from_pandas(frame).with_columns(pl.col("città").cast(pl.Categorical)),
        pa.concat_tables([pa.table(frame)[:7], pa.table(frame)[7:]]),
        "new.csv",
    ]
    for version in versions:
        table = trained.predict_table(version, keep=["height"]).to_pandas().astype({"id": int, "height": float})
        pd.testing.assert_frame_equal(table, written, check_dtype=False, atol=1e-6)
        assert trained.predict(version) == written["prediction"].tolist()
    for bad, naming in ((frame.drop(columns="spent"), "spent"), (frame[:0], "no rows"), (frame["spent"], "as a table")):
        with pytest.raises(trainer.Refused, match=naming):
            trained.predict(bad)
    with pytest.raises(trainer.Refused, match="Row 2, column height"):
        trained.predict(frame.assign(height=["1.7", "tall", *frame["height"][2:]]))


@pytest.mark.parametrize("trained_on", ["file", "frame"])
def test_a_category_that_pandas_takes_for_a_blank_predicts_as_in_its_file(cli, trained_on):
    people().replace({"città": {"None": "NA"}}).to_csv("t.csv", index=False)
    given = {"file": "t.csv", "frame": pd.read_csv("t.csv")}
    trained = trainer.load(trainer.fit("table", data={"path": given[trained_on], "target": "outcome"}, **SMALL).dir)
    torch.testing.assert_close(trained(given["frame"]), trained(given["file"]))


def test_frames_serve_for_series_and_documents_and_leave_nothing_in_the_cache(cli):
    load = pd.DataFrame(samples.write_series("s.csv"), columns=["when", "load", "shift"]).set_index("when")
    run = trainer.fit("series", data={"path": load, "target": "load"}, train={"steps": 3}, quiet=True)
    entries = set(Path(os.environ["TRAINER_CACHE"]).iterdir())
    forecast = trainer.load(run.dir).predict_table(load)
    assert set(Path(os.environ["TRAINER_CACHE"]).iterdir()) == entries
    assert forecast["prediction"] == trainer.load(run.dir).predict_table("s.csv")["prediction"]

    notes = people()[["note", "outcome"]]
    trained = trainer.load(trainer.fit("text", "train.steps=3", data={"path": notes, "target": "outcome"}).dir)
    by_frame, by_list = trained.predict_table(notes), trained.predict_table(list(notes["note"]))
    pd.testing.assert_frame_equal(by_frame.to_pandas(), by_list.to_pandas())


def test_an_array_of_deep_pixels_gets_the_scale_that_its_file_would(cli):
    pixels = np.random.default_rng(0).integers(0, 300, (20, 8, 8)).astype(np.uint16)
    for index, image in enumerate(pixels):
        Path(f"scans/{index // 10}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"scans/{index // 10}/{index}.png")
    trained = trainer.load(trainer.fit("data=images", "data.path=scans", **SMALL).dir)
    torch.testing.assert_close(trained(pixels), trained("scans"))


NOTEBOOK = """
import os, random, signal, sys, threading, numpy as np, pandas as pd, torch, trainer
def state():
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    return *generators, handlers, torch.get_num_threads(), torch.is_grad_enabled(), os.getcwd(), sys.stdout
class Slow(torch.nn.Linear):
    def forward(self, rows):
        threading.Event().wait(0.01)
        return super().forward(rows)
frame, before = pd.DataFrame({"x": np.arange(99) % 7 / 3, "y": np.arange(99) % 7 * 1.1}), state()
result = trainer.fit("table", "train.steps=60", data={"path": frame, "target": "y"}, model=Slow)
rows = len(trainer.load(result.dir).predict(frame))
print(result.status, rows, "changed:", [index for index, now in enumerate(state()) if now != before[index]])
"""


def test_in_a_notebook_fit_shows_progress_and_leaves_the_kernel_as_it_was(cli):
    from jupyter_client import KernelManager

    manager, messages = KernelManager(transport="ipc", ip="kernel"), []
    manager.start_kernel(env=os.environ | {"IPYTHONDIR": os.path.abspath("ipython")})
    client = manager.client()
    try:
        client.wait_for_ready(60)
        reply = client.execute_interactive(NOTEBOOK, timeout=100, output_hook=messages.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    shown = "".join(message["content"]["text"] for message in messages if message["msg_type"] == "stream")
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "\repoch" in shown and "samples/s" in shown and "\x1b" not in shown
    assert shown.endswith("finished 99 changed: []\n"), shown[-300:]
