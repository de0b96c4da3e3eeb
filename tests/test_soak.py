"""A short soak. `scripts/soak` is the long one."""

import subprocess

import pytest
from harness import ROOT


def test_kills_and_full_disks_lose_nothing():
    if subprocess.run("unshare --map-root-user --mount true", shell=True, capture_output=True).returncode:
        pytest.skip("needs a mount namespace, for a disk to fill")
    done = subprocess.run([ROOT / "scripts/soak", "--kills=8", "--disks=4"], capture_output=True, text=True)
    assert done.returncode == 0 and "8 kills\n" in done.stdout and "4 full disks\n" in done.stdout, done.stderr
