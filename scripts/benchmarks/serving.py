"""`trainer serve` beside LitServe on loopback, a soak of the server, and a DataFrame beside its Parquet file.

Run it with the Python of scripts/benchmark. The clients share the machine with the server.
"""

import argparse
import asyncio
import base64
import itertools
import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import uvloop

HERE = Path(__file__).parent
DATA = HERE.parents[2] / "shared/data"
CLIENTS = 32
ADULT = "age work weight education years marriage job family race sex gain loss hours country income".split()
# LitServe is timed with each of these values of batch_timeout and fast_queue, and its best is reported.
LITSERVE_SETTINGS = [(0.002, 0), (0.002, 1), (0.01, 1)]


def adult():
    return pd.read_csv(DATA / "tables/adult.data", names=ADULT, skipinitialspace=True)


def fit(name, options):
    if not Path(name).exists():
        command = f"-m trainer fit {options} train.steps=50 run.dir={name}"
        subprocess.run([sys.executable, *command.split()], check=True, stdout=subprocess.DEVNULL)


def prepare_rows():
    """The bodies for trainer and for LitServe."""
    adult().to_csv("adult.csv", index=False)
    fit("rows", "config=table data.path=adult.csv data.target=income")
    rows = adult().drop(columns="income")[:1000].to_dict("records")
    return [json.dumps([row]).encode() for row in rows], [json.dumps(row).encode() for row in rows]


def prepare_images():
    if not Path("photos").exists():
        with tarfile.open(DATA / "images/cifar10.tar.gz") as archive:
            photos = (member for member in archive if member.name.endswith(".jpg"))
            for number, member in enumerate(itertools.islice(photos, 1000)):
                Path(f"photos/{number % 10}").mkdir(parents=True, exist_ok=True)
                Path(f"photos/{number % 10}/{number}.jpg").write_bytes(archive.extractfile(member).read())
    fit("images", "config=images data.path=photos")
    contents = [path.read_bytes() for path in Path("photos").glob("*/*")]
    rows = [{"image": base64.b64encode(content).decode()} for content in contents]
    return [json.dumps([row]).encode() for row in rows], [json.dumps(row).encode() for row in rows]


@contextmanager
def serving(command):
    """The port and the process of a server, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [sys.executable, *command.format(port=port).split()]
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, process_group=0)
    try:
        while process.poll() is None:
            with suppress(OSError):
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/health")
                break
            time.sleep(0.1)
        yield port, psutil.Process(process.pid)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


async def load(port, bodies, clients, goes_on, check):
    """Each client sends its next request when the last is answered. Returns every request's seconds."""
    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    requests, latencies = itertools.cycle(enumerate(head % len(body) + body for body in bodies)), []

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while goes_on(len(latencies)):
            (index, request), began = next(requests), time.perf_counter()
            writer.write(request)
            headers = await reader.readuntil(b"\r\n\r\n")
            content = await reader.readexactly(int(re.search(rb"content-length: (\d+)", headers)[1]))
            latencies.append(time.perf_counter() - began)
            check(index, int(headers[9:12]), content)
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return latencies


def timed(port, bodies, clients, seconds):
    """Requests a second, and the median and 99th percentile in milliseconds."""

    def check(index, status, content):
        assert status == 200, content

    began = time.perf_counter()
    latencies = uvloop.run(load(port, bodies, clients, lambda _: time.perf_counter() - began < seconds, check))
    return len(latencies) / (time.perf_counter() - began), *(1000 * np.percentile(latencies, [50, 99]))


def compare(name, prepare, seconds):
    ours, theirs = prepare()
    sides = [("trainer", f"-m trainer serve {name} port={{port}}", ours)]
    for timeout, fast_queue in LITSERVE_SETTINGS:
        command = f"{HERE}/peer_litserve.py {name} {{port}} {timeout} {fast_queue}"
        sides.append((f"LitServe, batch_timeout={timeout} fast_queue={bool(fast_queue)}", command, theirs))
    for side, command, bodies in sides:
        with serving(command) as (port, _):
            timed(port, bodies, CLIENTS, 0.5)
            rate, _, slowest = timed(port, bodies, CLIENTS, seconds)
            alone = timed(port, bodies, 1, 0.5)[1]
        print(f"{name:7} {side:48} {rate:6,.0f} requests/s  p99 {slowest:5.1f} ms  alone {alone:4.1f} ms", flush=True)


def soak(requests=100_000):
    """A tenth of the requests are bad. Every other answer is compared with that of `predict_table`."""
    import trainer

    bodies, _ = prepare_rows()
    expected = trainer.load("rows").predict_table(adult()[:1000]).to_pylist()
    row = json.loads(bodies[0])[0]
    bad = [b"[{", b"[1]", *(json.dumps([wrong]).encode() for wrong in ({"age": 1}, row | {"age": "old"}))]
    bodies[::10] = bad * 25
    megabytes, answered = [], itertools.count(1)

    def check(index, status, content):
        if index % 10:
            (answer,), right = json.loads(content), expected[index]
            assert abs(answer["probability_>50K"] - right["probability_>50K"]) < 1e-5, (answer, right)
        assert status == 200 if index % 10 else status in (400, 422)
        if next(answered) % (requests // 10) == 0:
            megabytes.append(round(process.memory_info().rss / 1e6))

    with serving("-m trainer serve rows port={port}") as (port, process):
        uvloop.run(load(port, bodies, CLIENTS, lambda done: done < requests, check))
    print(f"soak    {requests:,} requests answered rightly. Megabytes after each tenth: {megabytes}")


def frame():
    import trainer

    prepare_rows()
    rows, trained = adult().sample(1_000_000, replace=True, random_state=0, ignore_index=True), trainer.load("rows")
    rows.to_parquet("million.parquet")
    seconds = {"DataFrame": [], "Parquet": []}
    for _ in range(3):
        for side, inputs in (("DataFrame", rows), ("Parquet", "million.parquet")):
            began = time.perf_counter()
            trained.predict_table(inputs)
            seconds[side].append(time.perf_counter() - began)
    print("frame  ", *(f"{side} {statistics.median(times):.2f} s " for side, times in seconds.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="any of rows, images, soak, frame; by default all")
    parser.add_argument("--seconds", type=float, default=10, help="of load on each server")
    parser.add_argument("--folder", help="where to keep the runs for next time")
    options = parser.parse_args()
    benchmarks = {
        "rows": lambda: compare("rows", prepare_rows, options.seconds),
        "images": lambda: compare("images", prepare_images, options.seconds),
        "soak": soak,
        "frame": frame,
    }
    with tempfile.TemporaryDirectory() as scratch, chdir(options.folder or scratch):
        for row in options.rows or benchmarks:
            benchmarks[row]()
