"""Runs, sweeps and data at URLs: against a real S3 server where that matters, and through file:// elsewhere."""

import functools
import http.server
import importlib.util
import json
import os
import shutil
import signal
import socket
import threading
from pathlib import Path

import object_store
import pytest
import samples
import torch
from harness import Run, Sweep, assert_equal_runs, wait_for
from holding import HELD, hold_at, is_held_at, let_go

import trainer
from trainer import urls
from trainer.remote.snapshot import Snapshot

BLOBS = "config=blobs.yaml model.dropout=0.2"
WORK = f"{BLOBS} {HELD}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not (object_store.find_server() and importlib.util.find_spec("s3fs")):
        pytest.skip("needs SeaweedFS (`weed`) and s3fs")
    server = object_store.Server(tmp_path_factory.mktemp("s3"))
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in server.environment.items():
                patch.setenv(name, value)
            server.make_bucket("bucket")
            yield server
    finally:
        server.close()


@pytest.fixture
def gate(server):
    gate = object_store.Gate(server)
    yield gate
    gate.close()


def machine(name):
    """The environment of a machine with a disk, and so a signing key, of its own."""
    return {"TRAINER_CACHE": os.path.abspath(f"{name}/cache"), "XDG_STATE_HOME": os.path.abspath(f"{name}/state")}


def downloaded(server, name):
    server.client().get(f"bucket/{name}/", f"{name}-copy/", recursive=True)
    return Run(f"{name}-copy")


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("[!.]*"))


def test_a_run_survives_an_upload_cut_short_a_kill_and_the_loss_of_its_disk(cli, server, gate):
    hold_at(15)
    job = cli.start("fit run.dir=s3://bucket/lost", WORK, env=machine("first") | gate.environment)
    job.until(lambda: server.client().exists("bucket/lost/checkpoints/step-00000013/manifest.json"))
    assert "in use by another job" in cli.refused("resume s3://bucket/lost trust=true", env=machine("second"))
    gate.closes_on = b"PUT /bucket/lost/checkpoints/step-00000026/state.safetensors"
    hold_at(30)
    job.until(lambda: "Training goes on" in job.err)
    job.signal(signal.SIGKILL).wait()
    wait_for(lambda: not job.family())
    shutil.rmtree("first")
    assert server.client().exists("bucket/lost/checkpoints/step-00000026/model.safetensors")

    let_go()
    resumed = cli("resume s3://bucket/lost trust=true", env=machine("second"))
    assert "Waiting 12 seconds" in resumed.err and "from step 13" in resumed.out
    run, whole = downloaded(server, "lost"), cli.fit("whole", WORK)
    assert_equal_runs(run, whole)
    assert files_in(run.path) == files_in(whole.path) and not server.client().find("bucket/lost/.leases")


def test_an_outage_stops_no_training_and_a_failed_last_upload_names_the_local_copy(cli, server, gate):
    hold_at(5)
    env = gate.environment | {"TRAINER_UPLOAD_TIMEOUT": "1s"}
    job = cli.start("fit run.dir=s3://bucket/outage", WORK, env=env).until(lambda: is_held_at(5))
    gate.is_open = False
    job.until(lambda: "Training goes on" in job.err)
    gate.is_open = True
    job.until(lambda: "in reach again" in job.err)
    gate.is_open = False
    let_go()
    job.wait(1)
    local = Run(job.err.partition("The local copy is in ")[2].partition(". On this")[0])
    assert local.result["status"] == "finished" and "Traceback" not in job.err
    assert not server.client().exists("bucket/outage/checkpoints")

    cli("resume s3://bucket/outage")
    assert_equal_runs(downloaded(server, "outage"), cli.fit("whole", WORK))


def test_a_store_that_is_out_of_reach_or_says_no_is_refused_at_the_start(cli, server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # held, but not listening
        env = object_store.client_environment(closed.getsockname()[1])
        assert "Cannot read s3://bucket/run" in cli.refused("fit run.dir=s3://bucket/run", BLOBS, env=env)
    wrong = {"AWS_SECRET_ACCESS_KEY": "another"}
    assert "s3://bucket/run" in cli.refused("fit run.dir=s3://bucket/run", BLOBS, env=wrong)
    assert not Path("s3:").exists() and not Path("runs").exists()


def test_every_verb_takes_a_runs_url(cli):
    url, elsewhere = Path("store/run").absolute().as_uri(), machine("other")
    out = cli("fit", BLOBS, f"run.dir={url} train.stop_at=20").out
    assert f"trainer resume {url}" in out and Run("store/run").result["status"] == "paused"
    assert "already holds a run" in cli.refused("fit", BLOBS, f"run.dir={url}", env=elsewhere)
    assert "trust=true" in cli.refused(f"resume {url}", env=elsewhere)  # the signing key stayed at home
    cli(f"resume {url} trust=true", env=elsewhere)
    whole = cli.fit("whole", BLOBS)
    assert_equal_runs(Run("store/run"), whole)
    assert files_in("store/run") == files_in("whole") and not Path("file:").exists()

    # The first machine's copy is now out of date.
    assert "run  finished" in cli(f"runs {url.removesuffix('/run')}").out
    assert cli(f"eval {url} blobs.npz trust=true").out == cli("eval whole blobs.npz").out
    cli(f"predict {url} blobs.npz trust=true out={url}-predictions.csv")
    assert Path("store/run-predictions.csv").read_text() == cli("predict whole blobs.npz").out
    assert "belongs to the run" in cli.refused(f"eval {url} blobs.npz out={url}/result.json")
    cli(f"export {url} trust=true out={url}-model.safetensors")
    assert f"Wrote {url}/export/model.safetensors" in cli(f"export {url} trust=true").out
    assert Path("store/run-model.json").read_text() and files_in("store/run/export") == [
        "model.json",
        "model.safetensors",
    ]
    cli(f"check config={url}/config.yaml")
    cli(f"fit config=blobs.yaml model.weights={url} train.steps=1")
    assert f"There is nothing at {url}s" in cli.refused(f"eval {url}s")


def test_data_in_a_bucket_trains_as_the_same_files_do_and_a_change_is_noticed(cli, server):
    rows = [[index % 7, index % 3, "ab"[index % 2]] for index in range(120)]
    for part in range(2):
        samples.write_csv(f"part-{part}.csv", rows[part::2] + rows[:9], ["x", "z", "y"])
        server.client().put_file(f"part-{part}.csv", f"bucket/data/part-{part}.csv")
    server.client().pipe_file("bucket/data/notes.csv", b"not matched")
    table = "config=table data.target=y model=mlp train.steps=6"
    run = cli.fit("run", table, "data.path=s3://bucket/data/part-*.csv train.stop_at=3")
    assert "- s3://bucket/data/part-*.csv" in (run.path / "config.yaml").read_text()
    cli("resume run", env={"TRAINER_CACHE": os.path.abspath("another-cache")})
    assert_equal_runs(run, cli.fit("local", table, "data.path=part-*.csv"))
    server.client().pipe_file("bucket/data/part-1.csv", Path("part-1.csv").read_bytes().replace(b"1", b"2"))
    assert "has changed" in cli.refused("resume run train.steps=9")


def test_data_over_http_leaves_its_query_out_of_the_run(cli):
    pytest.importorskip("aiohttp")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=cli.folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{web.server_port}"
        job = cli(f"fit {BLOBS} data.path={url}/blobs.npz?token=made-up-7f3a&part=1 run.dir=run")
        refusal = cli.refused(f"fit {BLOBS} data.path={url}/none.npz?token=made-up-7f3a")
        web.shutdown()
    assert_equal_runs(Run("run"), cli.fit("local", BLOBS))
    assert f"{url}/none.npz" in refusal and "made-up-7f3a" not in job.out + refusal
    assert not any(b"made-up-7f3a" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def test_fit_and_load_take_a_url_in_python(cli):
    url = Path("store/run").absolute().as_uri()
    result = trainer.fit("blobs.yaml", "train.steps=2", run={"dir": url}, quiet=True)
    assert Run("store/run").metrics == result.metrics
    shutil.rmtree(result.dir)
    torch.testing.assert_close(trainer.load(url).model.state_dict(), Run("store/run").weights())


def test_a_sweep_at_a_url_resumes_on_another_machine(cli):
    url = Path("store/sweep").absolute().as_uri()
    options = f"sweep {WORK} optim.lr=0.01,0.1 sweep.parallel=1"
    hold_at(15)
    job = cli.start(options, f"run.dir={url}").until(lambda: is_held_at(15))
    job.signal(signal.SIGTERM)
    let_go()
    job.wait(143)
    cli(f"resume {url} trust=true", env=machine("other"))
    cli(options, "run.dir=whole")
    assert Sweep("store/sweep").rows == Sweep("whole").rows and files_in("store/sweep") == files_in("whole")


def test_a_job_whose_url_was_taken_over_writes_nothing_more_there(cli):
    url = Path("store/run").absolute().as_uri()
    hold_at(5)
    job = cli.start(f"fit run.dir={url}", WORK).until(Path("store/run/result.json").exists)
    assert "in use" in cli.refused(f"resume {url}")
    (lease,) = Path("store/run/.leases").iterdir()
    lease.with_name("2-another").write_text("elsewhere 0")
    job.until(lambda: "taken over" in job.err)
    let_go()
    job.wait(1)
    assert "The local copy is in" in job.err and not Path("store/run/checkpoints").exists()


def test_a_job_that_was_killed_as_it_started_is_not_waited_for_on_the_same_machine(cli):
    url = Path("store/run").absolute().as_uri()
    Path("doomed.py").write_text("import os, signal\nos.killpg(0, signal.SIGKILL)\n")
    cli(f"fit run.dir={url}", BLOBS, "model._target_=doomed.Net", status=-signal.SIGKILL)
    assert os.listdir("store/run/.leases")
    assert "Waiting" not in cli(f"fit run.dir={url} train.steps=1", BLOBS).err


def test_a_checkpoint_that_went_up_just_before_a_kill_is_not_sent_again(cli):
    url, env = Path("store/run").absolute().as_uri(), machine("only")
    manifest = Path("store/run/checkpoints/step-00000013/manifest.json")
    hold_at(15)
    job = cli.start(f"fit run.dir={url} train.steps=20", WORK, env=env).until(manifest.exists)
    job.signal(signal.SIGKILL, whole_group=True).wait()
    wait_for(lambda: not job.family())
    (notes,) = Path("only/cache/remote").glob("[!.]*.json")
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"uploaded": {}}))
    sent_at = manifest.stat().st_mtime_ns
    let_go()
    cli(f"resume {url}", env=env)
    assert manifest.stat().st_mtime_ns == sent_at and Run("store/run").result["status"] == "finished"


def test_the_cache_lets_go_of_copies_but_never_of_a_run_that_is_not_uploaded(cli):
    store, env = Path("store").absolute().as_uri(), {"TRAINER_CACHE": os.path.abspath("cache")}
    hold_at(5)
    job = cli.start(f"fit run.dir={store}/killed", WORK, env=env).until(lambda: is_held_at(5))
    job.signal(signal.SIGKILL).wait()
    wait_for(lambda: not job.family())
    for name in ("older", "newer"):
        cli(f"fit run.dir={store}/{name} train.steps=1", BLOBS, env=env | {"TRAINER_CACHE_LIMIT": "1"})
    assert sorted(path.name for path in Path("cache/remote").glob("*/[a-z]*")) == ["killed", "newer"]
    assert f"{store}/newer" in cli("cache", env=env).out
    cli("cache clear", env=env)
    assert [path.name for path in Path("cache/remote").glob("*/[a-z]*")] == ["killed"]


def test_a_file_goes_up_only_after_those_that_it_vouches_for(tmp_path):
    checkpoint = ["model.safetensors", "state.json", "manifest.json"]
    checkpoints = [f"checkpoints/step-0000000{step}/{name}" for step in (1, 2) for name in checkpoint]
    trial = ["run.json", "config.yaml", "metrics.jsonl", *checkpoints, "result.json"]
    order = ["sweep.json", *(f"trials/0000/{name}" for name in trial), "study.log", "result.json"]
    for name in [*order, ".lock", "study.log.lock", "trials/0000/checkpoints/.partial/state.json"]:
        (tmp_path / "sweep" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "sweep" / name).touch()
    names = [file.name for file in Snapshot(tmp_path / "sweep", tmp_path / "outbox", {}).files]
    assert names == order


@pytest.mark.parametrize(
    ("url", "public", "name"),
    [
        ("s3://bucket/runs/a/", "s3://bucket/runs/a", "a"),
        ("sftp://me:p%40ss@host:22/data.csv", "sftp://me@host:22/data.csv", "data.csv"),
        ("https://host/data.csv?signature=abc&b=/c", "https://host/data.csv", "data.csv"),
        ("s3://bucket/part-?.csv", "s3://bucket/part-?.csv", "part-?.csv"),
        ("zip://train.csv::s3://bucket/all.zip", "zip://train.csv::s3://bucket/all.zip", "train.csv"),
        ("s3://bucket/a/..", "s3://bucket/a/..", "a"),
    ],
)
def test_a_url_has_a_place_in_the_cache_and_is_shown_without_secrets(url, public, name):
    path = urls.to_path(url)
    assert (urls.shown(path), path.name, path.parent.parent) == (public, name, urls.copies_folder())
    assert urls.with_urls(f"Cannot read {path}/x.json: no.") == f"Cannot read {public}/x.json: no."
