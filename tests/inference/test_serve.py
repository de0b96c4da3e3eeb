"""`trainer serve`, through real sockets on loopback."""

import base64
import http.client
import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import samples
import tiny_language_models
from harness import wait_for
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import trainer
from trainer.inference.ensemble import Ensemble
from trainer.inference.serving.answers import Answerer
from trainer.inference.serving.batching import Body
from trainer.inference.serving.limits import Limits

TABLE = "config=table data.path=t.csv data.target=outcome train.steps=12"
GATED = """
import os, time, torch

class Gated(torch.nn.Linear):
    '''Notes each batch's size, waits while the file `closed` exists, and fails on the number 13.'''
    def __init__(self):
        super().__init__(8, 3)
    def forward(self, rows):
        if os.path.exists("serving"):
            with open("serving", "a") as sizes:
                print(len(rows), file=sizes)
        while os.path.exists("closed"):
            time.sleep(0.005)
        assert not (rows == 13).any(), "a secret of the model"
        return super().forward(rows)
"""


class Server:
    def __init__(self, cli, *arguments):
        self.job = cli.start("serve", "port=0", *arguments)
        self.job.until(lambda: "GET /health" in self.job.out)
        self.port = int(re.search(r"http://127.0.0.1:(\d+)", self.job.out)[1])

    def send(self, body, media_type=None, path="/predict"):
        """A connection with the request sent on it. Anything but bytes goes as JSON."""
        if not isinstance(body, bytes | None):
            body, media_type = json.dumps(body, default=str).encode(), "application/json"
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("GET" if body is None else "POST", path, body, {"Content-Type": media_type or ""})
        return connection

    def ask(self, *arguments, **options):
        return answer(self.send(*arguments, **options))

    def predict(self, body, media_type=None):
        status, rows = self.ask(body, media_type)
        assert status == 200, (rows, self.job.out)
        return rows

    def refusal(self, body, media_type=None, status=422):
        got, content = self.ask(body, media_type)
        assert got == status, content
        return content["error"]


def answer(connection):
    with connection.getresponse() as response:
        status, content = response.status, json.loads(response.read())
    connection.close()
    return status, content


def written_by_predict(cli, path):
    cli(f"predict run {path} out=p.jsonl")
    return [json.loads(line) for line in Path("p.jsonl").read_text().splitlines()]


def assert_same(served, written, without=()):
    assert len(served) == len(written)
    for ours, theirs in zip(served, written, strict=True):
        theirs = {name: value for name, value in theirs.items() if name not in without}
        assert list(ours) == list(theirs)
        assert ours | {"id": 0} == pytest.approx(theirs | {"id": 0}, abs=1e-5)
        assert str(ours.get("id")) == str(theirs.get("id"))


def test_rows_and_files_get_what_predict_writes_and_bad_ones_are_named(cli):
    people = samples.people()
    samples.write_csv("t.csv", people)
    cli.fit("run", TABLE)
    people[0][2], people[1][6], people[2][1], people[3][5] = "Oslo", None, None, None
    samples.write_csv("new.csv", people)
    rows = [dict(zip(samples.HEADER, row, strict=True)) for row in people]
    written, server = written_by_predict(cli, "new.csv"), Server(cli, "run max_rows=120")
    assert [peer.laddr.ip for peer in psutil.Process(server.job.pid).net_connections()] == ["127.0.0.1"]
    assert server.ask(None, path="/health") == (200, {"status": "ok"})
    schema = server.ask(None, path="/schema")[1]
    assert {"name": "joined", "kind": "date"} in schema["inputs"] and schema["target"]["classes"] == ["short", "tall"]

    assert_same(server.predict(rows), written)
    assert_same(server.predict(samples.read_csv("new.csv")), written)
    assert_same(server.predict(Path("new.csv").read_bytes()), written)
    assert_same(server.predict(pd.read_csv("new.csv", keep_default_na=False, dtype=str).to_parquet()), written)
    assert_same(server.predict("\n".join(json.dumps(row, default=str) for row in rows).encode()), written)
    assert_same(server.predict({name.upper(): value for name, value in rows[5].items()}), written[5:6])
    assert server.predict([]) == []

    bad = {
        "height": rows[0] | {"height": "tall"},
        "joined": rows[0] | {"joined": "2020-13-45"},
        "member": rows[0] | {"member": "perhaps"},
        "spent": {name: value for name, value in rows[0].items() if name != "spent"},
        "città": rows[0] | {"città": {"path": "t.csv"}},
        "note": rows[0] | {"note": "\ud800"},
        # Beside it comes 13/02/2020, which would settle the doubt if the two were read together.
        "two ways": rows[0] | {"joined": "01/02/2020"},
    }
    requests = [[row] for row in rows]
    requests[5::15] = [[row] for row in (*bad.values(), rows[0] | {"joined": "13/02/2020"})]
    with ThreadPoolExecutor(24) as pool:
        answers = list(pool.map(server.ask, requests))
    for naming, (status, content) in zip(bad, answers[5::15], strict=False):
        assert status == 422 and naming in content["error"]
    del answers[5::15], written[5::15]
    assert_same([content[0] for _, content in answers], written)

    assert "not valid JSON" in server.refusal(b"[{", "application/json", 400)
    assert "empty" in server.refusal(b"", None, 400)
    assert "the body lacks the columns" in server.refusal(b"a,b\n1,2\n")
    assert "max_rows" in server.refusal(rows * 2, None, 413)
    assert "max_rows" in server.refusal(pd.DataFrame({"height": np.zeros(10**6)}).to_parquet(), None, 413)
    assert server.ask(None, path="/other")[0] == 404 and server.ask(None)[0] == 405

    json_values = st.recursive(
        st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=12), st.lists, max_leaves=3
    )

    @given(st.dictionaries(st.sampled_from(samples.HEADER), json_values, max_size=2))
    @settings(suppress_health_check=list(HealthCheck))
    def no_row_fails_the_server(changes):
        assert server.ask([rows[0] | changes])[0] in (200, 422), server.job.out

    no_row_fails_the_server()
    assert "Cannot listen" in cli.refused(f"serve run port={server.port}")


def test_requests_are_batched_limited_kept_apart_and_finished_on_sigterm(cli):
    Path("gated.py").write_text(GATED)
    cli.fit("run", "data.path=blobs.npz model._target_=gated.Gated train.steps=3")
    points, written = np.load("blobs.npz")["x"].tolist(), written_by_predict(cli, "blobs.npz")
    assert "trust=true" in cli.refused("serve run", env={"XDG_STATE_HOME": str(Path("stranger").absolute())})
    server = Server(cli, "run max_queue=9 max_body=20000")
    assert_same(server.predict(Path("blobs.npz").read_bytes()), written)
    assert "[3] for each" in server.refusal([[1, 2, 3]]) and "must hold numbers" in server.refusal([["a"] * 8])
    assert "finite numbers" in server.refusal([[1e300] * 8])
    with socket.create_connection(("127.0.0.1", server.port)) as raw:  # refused before any of it is sent
        raw.sendall(b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n\r\n")
        assert raw.recv(100).startswith(b"HTTP/1.1 413")

    Path("serving").touch()
    Path("closed").touch()
    waiting = [server.send([points[0]])]
    wait_for(lambda: Path("serving").read_text())
    waiting += [server.send([point]) for point in [*points[1:8], [13] * 8]]
    assert server.ask(None, path="/health")[0] == 200
    assert "max_queue" in server.refusal([points[0]], None, 503)
    server.job.signal(signal.SIGTERM)
    wait_for(lambda: all(peer.status != "LISTEN" for peer in psutil.Process(server.job.pid).net_connections()))
    Path("closed").unlink()
    *good, (status, failure) = map(answer, waiting)
    assert_same([content[0] for _, content in good], written[:8])
    assert status == 500 and "secret" not in failure["error"]
    assert "a secret of the model" in server.job.wait(143).out
    assert Path("serving").read_text().split()[:2] == ["1", "8"]


def test_small_bodies_in_chunks_do_not_fill_the_queue(cli):
    cli.fit("run", "config=blobs.yaml train.steps=1")
    server, body = Server(cli, "run"), json.dumps([[0] * 8]).encode()
    connections = [http.client.HTTPConnection("127.0.0.1", server.port, timeout=60) for _ in range(40)]
    for connection in connections:
        connection.putrequest("POST", "/predict")
        connection.putheader("Transfer-Encoding", "chunked")
        connection.endheaders(b"%x\r\n%s\r\n" % (len(body), body))
    expected = server.predict(body)
    for connection in connections:
        connection.send(b"0\r\n\r\n")
        assert answer(connection) == (200, expected)


def test_images_come_as_content_and_never_as_paths(cli):
    samples.write_images("photos", 10)
    cli.fit("run", "config=images data.path=photos model.stem=4 model.channels=[8] train.steps=3")
    written, server = written_by_predict(cli, "photos"), Server(cli, "run")
    contents = [Path(row["path"]).read_bytes() for row in written]
    assert_same([server.predict(content)[0] for content in contents], written, without=["path"])
    assert_same(server.predict([{"image": base64.b64encode(c).decode()} for c in contents]), written, without=["path"])
    path = written[0]["path"]
    assert "image" in server.refusal([{"path": path}]) and "image" in server.refusal([{"image": path}])
    assert "not an image" in server.refusal(f"path\n{path}\n".encode(), "text/csv")
    assert "truncated" in server.refusal(contents[0][:200])

    for size in (4, 6):  # so that each member needs the image in a frame of its own
        cli.fit(f"sizes/{size}", f"data=images data.path=photos data.size={size} train.steps=1")
    members = [trainer.load(f"sizes/{size}") for size in (4, 6)]
    both = Ensemble.of(members, [0.5, 0.5])
    (stage_one, stage_two), body = Answerer(both, Limits()).stages(), Body(contents[0], "")
    mean = np.mean([member.predict_table(path)["probability_red"][0].as_py() for member in members])
    assert json.loads(stage_two(stage_one([body]))[0])[0]["probability_red"] == pytest.approx(mean, abs=1e-5)


def test_documents_come_as_strings_rows_or_files(cli):
    samples.write_csv("t.csv", [row[-2:] for row in samples.people()], ["review", "stars"])
    cli.fit("run", "config=text data.path=t.csv data.target=stars train.steps=3")
    written, server, rows = written_by_predict(cli, "t.csv"), Server(cli, "run"), samples.read_csv("t.csv")
    for body in (rows, [row["review"] for row in rows]):
        assert_same(server.predict(body), written)
    assert_same(server.predict(Path("t.csv").read_bytes(), "text/csv"), written)
    assert_same(server.predict(rows[0]["review"].encode(), "text/plain"), written[:1])
    assert "review" in server.refusal([{"review": 5}])
    assert server.predict(["t.csv"])[0]["text"] == "t.csv"


def test_a_series_comes_as_its_history(cli):
    history = samples.write_series("s.csv")
    cli.fit("run", "config=series data.path=s.csv data.target=load data.horizon=4 train.steps=3")
    written, server = written_by_predict(cli, "s.csv"), Server(cli, "run")
    rows = [dict(zip(["when", "load", "shift"], row, strict=True)) for row in history]
    for body in (rows, Path("s.csv").read_bytes()):
        assert_same(server.predict(body), written)
    assert "load" in server.refusal([*rows, rows[0] | {"load": "much"}])


def test_prompts_are_answered_by_the_server_by_python_and_in_the_report_as_by_the_command(cli):
    Path("book.txt").write_text("so fine, and then so grim.\n" * 50)
    cli.fit(
        "run", "config=text data.path=book.txt data.context=8 model.width=8 model.depth=1 model.heads=1 train.steps=2"
    )
    written, server = cli("predict run prompt=so length=9 seed=4").out, Server(cli, "run max_length=20")
    assert server.predict([{"prompt": "so", "length": 9, "seed": 4}]) == [{"prompt": "so", "prediction": written[:-1]}]
    assert len(server.predict(b"so", "text/plain")[0]["prediction"]) == 22
    assert "max_length" in server.refusal([{"prompt": "so", "length": 11}] * 2)
    assert "temperature" in server.refusal([{"prompt": "so", "temperature": -1}]) and "prompt" in server.refusal([{}])

    tiny_language_models.make_model("tiny")
    tiny_language_models.write_lines("chats.jsonl", [{"messages": chat} for chat in tiny_language_models.chats(20)])
    cli.fit("chat", "config=finetune_chat data.path=chats.jsonl model.name=tiny lora.rank=0 train.steps=2")
    question = "what is snow?"
    served = Server(cli, "chat").predict([{"messages": tiny_language_models.turns(question)}, question])
    assert [row["prediction"] for row in served] == trainer.load("chat").predict([question]) * 2
    for run in ("run", "chat"):
        cli(f"report {run}")
        page = Path(run, "report.html").read_text()
        assert "<dt>actual</dt>" in page and "Left out" not in page, page.partition("Left out")[2][:2000]
