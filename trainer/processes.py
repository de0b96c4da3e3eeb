"""The cores and memory that this process may use, and what every child process of ours has in common."""

import math
import multiprocessing
import os
import signal
import sys
import threading
import weakref
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

from trainer.signals import signals_held

# On macOS, a forked child crashes in Metal and other system frameworks if its parent has used them.
START_METHOD = "spawn" if sys.platform == "darwin" else "fork"
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_children: weakref.WeakSet[BaseProcess] = weakref.WeakSet()


def cores() -> int:
    """The cores that this process may run on, or fewer if a container's quota or a Slurm job's share is less."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(count, int(os.environ.get("SLURM_CPUS_ON_NODE") or count))  # not every cluster enforces it
    # Rounded down: threads that wait for each other would all stall whenever the quota ran out.
    return max(1, int(min([count, *map(_cpu_quota, _cgroups("cpu"))])))


def available_memory() -> int:
    """The bytes that this process can still take, within the machine's memory and a container's limit."""
    import psutil

    return max(0, int(min([psutil.virtual_memory().available, *map(_memory_left, _cgroups("memory"))])))


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's control group and of those above it, any of which may set a limit.

    A container often sees its own group as the root, so some of these do not exist.
    """
    folders = []
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2 lists none
                mount = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
                group = Path(name.lstrip("/"))
                folders += [mount / ancestor for ancestor in (group, *group.parents)]
    return folders


def _cpu_quota(cgroup: Path) -> float:
    words = _read_words(cgroup / "cpu.max")
    words = words or _read_words(cgroup / "cpu.cfs_quota_us") + _read_words(cgroup / "cpu.cfs_period_us")
    if len(words) != 2 or not words[0].isdigit():  # no limit is "max" or -1
        return math.inf
    return int(words[0]) / int(words[1])


def _memory_left(cgroup: Path) -> float:
    limit = _read_words(cgroup / "memory.max") or _read_words(cgroup / "memory.limit_in_bytes")
    usage = _read_words(cgroup / "memory.current") or _read_words(cgroup / "memory.usage_in_bytes")
    if not (limit and usage and limit[0].isdigit()):
        return math.inf
    words = _read_words(cgroup / "memory.stat")
    counts = dict(zip(words[::2], words[1::2], strict=False))
    # Cached files count as used, but the kernel gives them up on demand.
    cached = sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file"))
    return int(limit[0]) - int(usage[0]) + cached


def _read_words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def start_child(process: BaseProcess) -> None:
    """Start a process of ours. It must begin with `ignore_signals` or `interrupt_on_signals`."""
    _children.add(process)
    with signals_held():
        process.start()


def kill_children() -> None:
    """End any child of ours that a signal parted from its owner, and which `multiprocessing` would wait for."""
    for child in multiprocessing.active_children():
        if child in _children:
            child.kill()


def die_with_parent() -> None:
    """End this process as soon as its parent is gone, even if that was killed outright."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def describe_exit(exitcode: int | None) -> str:
    if exitcode is not None and exitcode < 0:
        cause = ", perhaps for lack of memory" if exitcode == -signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-exitcode).name}{cause}"
    return f"exited with status {exitcode}"


def exit_now(status: int) -> NoReturn:
    """Leave without tearing the interpreter down, which takes a third of a second once torch is loaded."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
