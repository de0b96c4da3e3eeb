"""Time whole processes side by side: the median of interleaved runs, each with an empty cache and output folder."""

import argparse
import json
import math
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from rows import ROWS


class Timing(NamedTuple):
    seconds: float
    megabytes: float  # the peak of the largest process
    accuracy: float | None
    loss: float | None = None  # on the validation split


def time_once(command, folder, repeat=0, most_seconds=None):
    shutil.rmtree(folder / "out", ignore_errors=True)
    return time_command(command.replace("{repeat}", str(repeat)), folder, most_seconds)


def time_command(command, folder, most_seconds=None):
    """With the cache, and whatever else earlier commands left, in the folder's `out`."""
    out, words = folder / "out", [sys.executable, *command.split()]
    out.mkdir(exist_ok=True)
    with (out / "log").open("w") as log:
        started = time.perf_counter()
        environment = os.environ | {"TRAINER_CACHE": str(out / "cache")}
        process = subprocess.Popen(words, cwd=folder, stdout=log, stderr=log, env=environment, process_group=0)
        patience = threading.Timer(most_seconds or 86_400, os.killpg, [process.pid, signal.SIGKILL])
        patience.start()
        _, status, usage = os.wait4(process.pid, 0)
        patience.cancel()
        seconds = time.perf_counter() - started
    if most_seconds and seconds >= most_seconds:
        return Timing(math.inf, 0, None)
    printed = (out / "log").read_text()
    if status:
        sys.exit(f"{command} failed:\n{printed}")
    results = [json.loads(path.read_text())["metrics"] for path in out.glob("**/result.json")]

    def reported(metric):
        """By our runs, or in a peer's line such as `accuracy 0.98`."""
        by_peer = re.findall(rf"^{metric.partition('/')[2]} (\S+)$", printed, re.MULTILINE)
        return [result[metric] for result in results if metric in result] or list(map(float, by_peer))

    accuracy, loss = max(reported("test/accuracy"), default=None), min(reported("val/loss"), default=None)
    return Timing(seconds, usage.ru_maxrss / 1024, accuracy, loss)


def fastest_of(commands, folder):
    """Each is given up once it has taken longer than the best before it."""
    seconds = {}
    for command in commands if len(commands) > 1 else ():
        seconds[command] = time_once(command, folder, most_seconds=min(seconds.values(), default=None)).seconds
    return min(seconds, key=seconds.get, default=commands[0])


def compare(name, repeats):
    prepare, sides = ROWS[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        prepare(folder)
        fastest = {side: fastest_of(commands, folder) for side, commands in sides.items()}
        timings = {side: [] for side in fastest}
        for repeat in range(repeats):
            for side, command in fastest.items():
                timings[side].append(time_once(command, folder, repeat))
    ours = statistics.median(timing.seconds for timing in timings["trainer"])
    for side, command in fastest.items():
        seconds, megabytes, scores, losses = zip(*timings[side], strict=True)
        median = statistics.median(seconds)
        chosen = command.partition(" ")[2] if len(sides[side]) > 1 else ""
        accuracies = " ".join(f"{score:.2%}" for score in scores if score)
        accuracies = accuracies or " ".join(f"loss {loss:.3f}" for loss in losses if loss)
        times = f"{median:6.1f} s ({min(seconds):.1f}-{max(seconds):.1f})"
        print(
            f"{name:13} {side:22} {times:24} {median / ours:5.2f}x {max(megabytes):5.0f} MB  {accuracies}  {chosen}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for row in options.rows or ROWS:
        compare(row, options.repeats)
