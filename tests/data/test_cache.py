"""The cache's bound (guarantee L5)."""

import os

import numpy as np
import pytest

from trainer import Refused
from trainer.data import cache


@pytest.fixture(autouse=True)
def small_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TRAINER_CACHE_LIMIT", "350kB")


def use(name, size=100_000):
    """Also ages every entry, since the clock of a file system is coarse."""
    for path in cache.folder().glob("entry-*"):
        os.utime(path, (0, path.stat().st_mtime - 10))
    return cache.cached(name, None, "", lambda writer: writer.append("values", np.ones(size, np.uint8)))


def names():
    return sorted(name for name, _ in cache.entries())


def test_what_was_used_longest_ago_goes_first():
    for name in "abcad":
        use(name)
    assert names() == ["a", "c", "d"]


def test_an_entry_in_use_stays_until_its_arrays_are_dropped():
    held = use("a").arrays["values"][:5]
    for name in "bcd":
        use(name)
    assert names() == ["a", "c", "d"]
    del held
    use("e")
    assert names() == ["c", "d", "e"]


def test_an_entry_larger_than_the_limit_is_kept_alone():
    use("a")
    assert use("large", 500_000).arrays["values"].all() and names() == ["large"]


def test_what_a_killed_job_left_half_written_is_evicted():
    (left := cache.folder() / "entry-0.part").mkdir(parents=True)
    (left / "0.bin").write_bytes(bytes(300_000))
    use("a")
    assert not left.exists()


def test_a_limit_that_is_no_size_is_refused(monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE_LIMIT", "plenty")
    with pytest.raises(Refused, match=r"TRAINER_CACHE_LIMIT.*512MB"):
        use("a")
