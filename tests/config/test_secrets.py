"""R10: what comes from the environment, and a URL's password and query, reach no file, report or logger."""

import hashlib
from pathlib import Path

import pytest
import yaml
from harness import Run, Sweep, assert_equal_runs
from hypothesis import given
from hypothesis import strategies as st

from trainer.concealment import conceal_urls
from trainer.config import overrides
from trainer.config.compose import compose
from trainer.config.saved import to_yaml
from trainer.config.validate import validate

SECRET = "made-up-7f3a9c41d2e8"
ENV = {"MY_TOKEN": SECRET}
URL = f"https://me:{SECRET}@example.invalid/rows?key={SECRET}"
ACCEPTED = [hashlib.sha256(text.encode()).hexdigest() for text in (SECRET, "renewed", URL)]
PARTS = f"""
import hashlib, os, sys
import numpy as np, torch

ACCEPTED = {ACCEPTED}

class Guarded(torch.utils.data.TensorDataset):
    def __init__(self, token):
        assert hashlib.sha256(token.encode()).hexdigest() in ACCEPTED, token
        self.token = token
        super().__init__(*map(torch.from_numpy, np.load("blobs.npz").values()))

class Talkative(torch.nn.Linear):
    def __init__(self, token):
        super().__init__(8, 3)
        self.token, self.calls = token, 0

    def forward(self, x):
        self.calls += 1
        if self.calls > 30:
            raise PermissionError(f"{{self.token}} was turned down")
        return super().forward(x)

class Copying:
    def __init__(self, key):
        assert key == os.environ.get("MY_TOKEN", "x")

    def open(self, folder, config, step):
        (folder / "logged.txt").write_text(repr([config, sys.argv]))

    def log(self, step, row): pass
    def close(self, result): pass
"""
GUARDED = "data=custom data.train._target_=parts.Guarded data.val_fraction=0.2 train.steps=6"
FROM_ENV = "data.train.token=${oc.env:MY_TOKEN}"


@pytest.fixture(autouse=True)
def parts(cli):
    Path("parts.py").write_text(PARTS)


def assert_nowhere(folder, *jobs):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    for text in (SECRET, hashlib.sha256(SECRET.encode()).hexdigest()):
        assert files and [path for path in files if text.encode() in path.read_bytes()] == []
        assert all(text not in job.out + job.err for job in jobs)


def stored(*words):
    draft = compose([overrides.parse(word) for word in words])
    return yaml.safe_load(to_yaml(validate(draft.resolved(), draft.origins)))


def test_a_variable_is_read_again_and_named_when_it_changes_or_is_missing(cli):
    logger = "loggers={_target_:parts.Copying,key:${oc.env:MY_TOKEN}}"
    jobs = [cli("fit", GUARDED, FROM_ENV, logger, "train.stop_at=2 run.dir=run", env=ENV)]
    assert "${oc.env:MY_TOKEN}" in Path("run/logged.txt").read_text()
    assert_nowhere("run")
    assert "MY_TOKEN, which is not set" in cli.refused("resume run")
    cli("export run")  # which needs no data
    jobs.append(cli("resume run train.stop_at=4", env=ENV))
    assert "has changed" not in jobs[-1].out
    jobs += [cli("report run", env=ENV), cli("check config=run/config.yaml", env=ENV)]
    assert_nowhere("run", *jobs)
    assert "variable MY_TOKEN has changed" in cli("resume run", env={"MY_TOKEN": "renewed"}).out
    assert_equal_runs(Run("run"), cli.fit("whole", GUARDED, FROM_ENV, env=ENV))


def test_an_error_that_quotes_a_secret_is_stored_without_it(cli):
    words = "config=blobs.yaml model._target_=parts.Talkative model.token=${oc.env:MY_TOKEN} run.dir=run"
    job = cli("fit", words, env=ENV, status=1)
    assert "<hidden> was turned down" in Run("run").result["error"]
    assert_nowhere("run", job)


def test_a_url_with_credentials_must_be_given_again(cli):
    given = [f"data.train.token='{URL}'"]
    job = cli("fit", GUARDED, given, "train.stop_at=2 run.dir=run loggers={_target_:parts.Copying,key:x}")
    assert "me:<hidden>@" in Path("run/logged.txt").read_text()
    assert "Give it again: data.train.token=" in cli.refused("resume run")
    assert_nowhere("run", job)
    assert_nowhere("run", cli("resume run", given))
    assert Run("run").result["status"] == "finished"


def test_a_strangers_run_cannot_read_the_environment(cli):
    config = cli.fit("run", "config=blobs.yaml model=mlp train.stop_at=2").path / "config.yaml"
    config.write_text(config.read_text().replace("name: blobs", "name: ${oc.env:MY_TOKEN}"))
    jobs = [cli("resume run train.stop_at=4", env=ENV), cli("resume run", env=ENV)]  # the second finds it signed
    assert_nowhere("run", *jobs)


@pytest.mark.parametrize("way", ["variable", "url", "url in a file", "swept urls"])
def test_a_sweep_stores_no_secret_and_resumes(cli, way):
    Path("job.yaml").write_text(f"# {SECRET}\ndata: {{train: {{token: '{URL}'}}}}\ndefaults: [data: custom]")
    given = {"variable": FROM_ENV, "swept urls": f"data.train.token='{URL}','{URL}2'"}.get(
        way, f"data.train.token='{URL}'"
    )
    words = ["config=job.yaml", *GUARDED.split()[1:]] if way == "url in a file" else [*GUARDED.split(), given]
    words += ["run.dir=sweep", "run.resume=true", "seed=0" if way == "swept urls" else "seed=0,1"]
    jobs = [cli("sweep", words, "train.stop_at=2", env=ENV)]
    assert_nowhere("sweep")
    if way == "swept urls":
        jobs.append(cli("sweep", words))
    else:
        assert "data.train.token" in cli.refused("resume sweep")
        jobs.append(cli("resume sweep", [] if way == "variable" else [given], env=ENV))
    assert Sweep("sweep").rows[0]["status"] == "finished"
    assert_nowhere("sweep", *jobs)


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        ("abc", "Bearer ${oc.env:X}!", "Bearer ${oc.env:X}!"),
        ("1", "layer1-${oc.env:X}", "layer1-${oc.env:X}"),
        ("abc", "${oc.env:UNSET,${oc.env:X}}", "${oc.env:X}"),
        ("abc", "${oc.env:UNSET,usual}", "usual"),
        ("1234", "${oc.decode:${oc.env:X}}", "${oc.decode:'${oc.env:X}'}"),
        ("[1,2]", "${oc.decode:${oc.env:X}}", "${oc.decode:'${oc.env:X}'}"),
        ("abc", "${login}", {"user": "me", "password": "${oc.env:X}"}),
        ("user", "${login.${oc.env:X}}", "me"),
        ("abc", "postgres://me:${oc.env:X}@host/db", "postgres://me:${oc.env:X}@host/db"),
        ("/", "${oc.env:X}new", "/new"),
    ],
)
def test_what_is_stored_for_an_argument(monkeypatch, value, text, expected):
    monkeypatch.setenv("X", value)
    config = {"login": {"user": "me", "password": "${oc.env:X}"}, "model": {"_target_": "own.Net", "given": text}}
    Path("job.yaml").write_text(yaml.safe_dump(config))
    assert stored("config=job.yaml")["model"]["given"] == expected


def test_our_own_keys_keep_their_values_but_not_a_urls_credentials(monkeypatch):
    monkeypatch.setenv("N", "7")
    monkeypatch.setenv("URL", URL)
    number = "'${oc.decode:${oc.env:N}}'"
    words = [f"{key}={number}" for key in ("seed", "data.batch_size", "optim.lr", "model.dropout")]
    config = stored(*words, "data.path=${oc.env:URL}", f"data.test_path={URL}", "data._target_=own.Source")
    assert config["seed"] == config["data"]["batch_size"] == config["optim"]["lr"] == config["model"]["dropout"] == 7
    assert config["data"]["path"] == "${oc.env:URL}" and SECRET not in str(config)


@given(st.text("ab1:/@%!", min_size=1).map("pw{}".format), st.sampled_from(["https", "postgresql+psycopg", "s3"]))
def test_a_password_or_query_is_concealed_and_the_rest_kept(secret, scheme):
    assert conceal_urls(f"at {scheme}://me:{secret}@host:80/a b") == f"at {scheme}://me:<hidden>@host:80/a b"
    assert conceal_urls(f"{scheme}://host:80/a@b?sig={secret}") == f"{scheme}://host:80/a@b?<hidden>"
    assert conceal_urls("s3://bucket/part-?.csv") == "s3://bucket/part-?.csv"
