"""Guarantee F6: each documented limit, just within it and just past it, under caps on memory and processor time."""

import functools
import resource
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image
from samples import write_csv, write_images


def cap(megabytes, seconds):
    """On top of what the process holds once it has done its imports."""
    held = psutil.Process().memory_info().data
    resource.setrlimit(resource.RLIMIT_DATA, (held + (megabytes << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))


def columns(count):
    rows = np.random.default_rng(0).integers(100, size=(30, count))
    write_csv("t.csv", rows.tolist(), [*(f"x{index}" for index in range(count - 1)), "y"])
    return "check config=table data.path=t.csv data.target=y"


def classes(count):
    np.savez("many.npz", x=np.ones((count, 2), np.float32), y=np.arange(count))
    return "check data.path=many.npz task=classification model.hidden=[4]"


def pixels(count):
    write_images("pictures", 3)
    Image.new("1", (12_500, -(-count // 12_500))).save("pictures/red/large.png")
    return "check config=images data.path=pictures data.size=8"


def config_with(text):
    Path("large.yaml").write_text("model:\n  _target_: nets.any_arguments\n  extra: " + text)
    return "check config=large.yaml data.path=blobs.npz"


def config_bytes(count):
    return config_with("0 #".ljust(count - 47, "-"))


def config_values(count):
    return config_with(str([0] * (count - 3)))


def config_levels(count):
    return config_with("[" * (count - 2) + "0" + "]" * (count - 2))


def trials(count):
    return f"sweep config=blobs.yaml optim.lr=range(1,{count + 1}) sweep.time_limit=1"


def layers(count):
    repeated = f"repeat: {{times: {count - 2}, layers: [Identity]}}"
    Path("deep.yaml").write_text(f"defaults: [model: sequential]\nmodel: {{layers: [{repeated}, Linear]}}")
    return "check config=deep.yaml data.path=blobs.npz"


LIMITS = {
    columns: 20_000,
    classes: 100_000,
    pixels: 175_000_000,
    config_bytes: 1_000_000,
    config_values: 20_000,
    config_levels: 32,
    trials: 10_000,
    layers: 10_000,
}


@pytest.mark.parametrize("write", LIMITS)
def test_input_at_the_limit_works(cli, write):
    cli(write(LIMITS[write]), prepare=functools.partial(cap, megabytes=2_000, seconds=90))


@pytest.mark.parametrize("write", LIMITS)
def test_input_past_the_limit_is_refused_cheaply(cli, write):
    message = cli.refused(write(LIMITS[write] + 1), prepare=functools.partial(cap, megabytes=700, seconds=20))
    assert "limit" in message and f"{LIMITS[write]:,}" in message


def test_a_config_that_expands_without_end_is_refused_cheaply(cli):
    aliases = "".join(f"  a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
    capped = functools.partial(cap, megabytes=700, seconds=20)
    assert "limit" in cli.refused(config_with(f"&a0 0\n{aliases}"), prepare=capped)
