"""A short soak. `scripts/soak` is the long one."""

import subprocess
import sys

import pytest
from harness import ROOT

NAMESPACE = "unshare --map-root-user --mount"


def test_kills_and_full_disks_lose_nothing():
    if subprocess.run(f"{NAMESPACE} true", shell=True, capture_output=True).returncode:
        pytest.skip("needs a mount namespace, for a disk to fill")
    options = "--kinds dataset callbacks --kills 6 --disks 2".split()
    command = [*NAMESPACE.split(), sys.executable, ROOT / "tests/support/soak.py", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "6 kills\n" in done.stdout and "2 full disks\n" in done.stdout, done.stderr
