"""`trainer runs`, `trainer report` and the outside loggers, with guarantee F7."""

import base64
import html
import json
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

HOSTILE = "<script>document.title='ran'</script>$x^$"


def figures(path):
    """Each figure's caption, with its SVG."""
    found = re.findall(r'alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]+)"', Path(path).read_text())
    return {html.unescape(caption): base64.b64decode(svg).decode() for caption, svg in found}


def test_runs_shows_the_keys_that_differ(cli):
    cli.fit("runs/a", "config=blobs.yaml optim.lr=0.5")
    cli.fit("runs/[red]b", "config=blobs.yaml train.stop_at=2")
    cli("sweep config=blobs.yaml run.dir=runs/c seed=1,2 train.steps=1")
    header, *rows = cli("runs").out.splitlines()
    assert "optim.lr" in header and "seed" not in header and "val/accuracy" in header
    expected = [["[red]b", "paused"], ["a", "finished"], [], ["run", "status"], ["c", "sweep,"]]
    assert [row.split()[:2] for row in rows] == expected
    assert "seed" in cli("runs runs/c").out
    assert "no runs" in cli.refused("runs nowhere")


def test_the_report_of_a_classifier_counts_right_and_keeps_text_as_text(cli):
    x, y = np.load("blobs.npz").values()
    np.savez("blobs.npz", x=x, y=np.array([HOSTILE[:8], "$x^$", HOSTILE])[y])
    run = cli.fit("run", "config=blobs.yaml", [f"run.name={HOSTILE}"])
    cli("report run")
    page = Path("run/report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "The worst mistakes" in page
    matrix = figures("run/report.html")["Confusion matrix"]
    assert "$x^$" in matrix and sum(map(int, re.findall(r">(\d+)</text>", matrix))) == run.metrics["val/count"]


def test_a_report_has_residuals_and_stands_without_the_data(cli):
    cli.fit("run", "data.path=line.npz")
    cli("report run out=with.html")
    os.remove("line.npz")
    cli("report run out=without.html")
    assert figures("with.html").keys() - figures("without.html").keys() == {"Residuals", "Predicted against actual"}
    assert "line.npz" in Path("without.html").read_text() and "loss" in figures("without.html")
    assert ".html" in cli.refused("report run out=run/config.yaml")


def test_the_report_of_a_sweep_renders_in_a_browser(cli):
    cli(
        "sweep config=blobs.yaml run.dir=s optim.lr=1e-5,1e-4,0.03 optim.weight_decay=0,1e-9,2e-9,3e-9",
        [f"run.name={HOSTILE}"],
    )
    cli("report s")
    drawn = figures("s/report.html")
    assert {"val/loss", "val/loss against optim.lr"} <= drawn.keys()
    assert drawn["Importance (PED-ANOVA)"].index(">optim.lr<") < drawn["Importance (PED-ANOVA)"].index(
        ">optim.weight_decay<"
    )

    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    # The page forbids scripts, so one around it reports what the browser made of it.
    Path("frame.html").write_text(
        '<iframe src="s/report.html" onload="const d = this.contentDocument; document.body.textContent = '
        "JSON.stringify([d.title, d.querySelectorAll('tr').length, [...d.images].map(i => i.naturalWidth)])\"></iframe>"
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    flags += (
        "--disable-component-update --disable-sync --user-data-dir=profile --allow-file-access-from-files --dump-dom"
    )
    command = [
        chromium,
        *flags.split(),
        *["--no-sandbox"] * (os.geteuid() == 0),
        Path("frame.html").absolute().as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=90, check=True).stdout
    title, rows, widths = json.loads(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1])
    assert (title, rows, len(widths)) == ("s", 13, len(drawn)) and min(widths) > 300


def logged_across_a_resume(cli, logger, env=None):
    """A run that took steps 14 to 20 twice, as after a kill."""
    run = cli.fit("run", f"config=blobs.yaml loggers=[{logger}] train.stop_at=20", env=env)
    shutil.rmtree(run.checkpoints[-1])
    assert "logger" not in cli("resume run", env=env).out
    return run, {row["step"]: pytest.approx(row["train/loss"]) for row in run.rows}


def test_tensorboard(cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run, expected = logged_across_a_resume(cli, "tensorboard")
    events = EventAccumulator("run/tensorboard").Reload()
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == list(expected.items())
    assert events.Scalars("test/accuracy")[0].value == pytest.approx(run.metrics["test/accuracy"])


def test_mlflow(cli):
    import mlflow

    _, expected = logged_across_a_resume(cli, "mlflow")
    client = mlflow.MlflowClient(f"sqlite:///{os.path.abspath('mlflow.db')}")
    (logged,) = client.search_runs([client.get_experiment_by_name("blobs").experiment_id])
    history = client.get_metric_history(logged.info.run_id, "train/loss")
    assert sorted((metric.step, metric.value) for metric in history) == list(expected.items())
    assert (logged.info.status, logged.data.params["optim.lr"]) == ("FINISHED", "0.01")


def records_in(log):
    """wandb frames its records as LevelDB does: blocks of 32 KiB, and seven bytes before each piece of a record."""
    place, record = 7, b""
    while place + 7 <= len(log):
        length, kind = struct.unpack_from("<HB", log, place + 4)
        record, place = record + log[place + 7 : place + 7 + length], place + 7 + length
        place += -place % 32768 if -place % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or its last piece
            yield record
            record = b""


def test_weights_and_biases_offline(cli):
    from wandb.proto.wandb_internal_pb2 import Record

    _, expected = logged_across_a_resume(cli, "wandb", {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"})
    files, losses = sorted(Path("run/wandb").glob("offline-*/*.wandb")), {}
    for file in files:
        for record in map(Record.FromString, records_in(file.read_bytes())):
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
            losses |= {row["_step"]: row["train/loss"]} if "train/loss" in row else {}
    assert len({file.name for file in files}) == 1 and losses == expected


@pytest.mark.parametrize(("crash", "expected"), [("false", "ZeroDivisionError"), ("true", "SIGKILL")])
def test_a_failing_logger_does_not_end_training(cli, crash, expected):
    run = cli.fit("run", f"config=blobs.yaml loggers=[{{_target_:nets.BrokenLogger,crash:{crash}}}]")
    assert run.result["status"] == "finished" and cli.jobs[-1].out.count(expected) == 1
