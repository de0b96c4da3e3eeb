"""Two hosts, made of network namespaces joined by a veth pair, under torchrun."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from harness import SCRIPTS, Run, assert_close_runs, wait_for
from holding import HELD, hold_at, is_held_at, let_go

ADDRESSES = ("192.0.2.1", "192.0.2.2")
WORK = f"config=blobs.yaml {HELD} train.epochs=4"


def ip(*arguments):
    subprocess.run(["ip", *" ".join(arguments).split()], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"trainer-{os.getpid()}-{index}" for index in range(2)]
    try:
        try:
            for name in names:
                ip("netns add", name)
            ip(f"link add link0 netns {names[0]} type veth peer name link0 netns {names[1]}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces cannot be made here")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev link0")
            ip(f"-n {name} link set link0 up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names if shutil.which("ip") else ():
            for pid in subprocess.run(["ip", "netns", "pids", name], capture_output=True).stdout.split():
                os.kill(int(pid), signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def start_hosts(hosts, arguments, disks):
    """One torchrun on each host. Each sees a different folder at `disk/`, so that they share no file system there."""
    processes = []
    for index, (name, disk) in enumerate(zip(hosts, disks, strict=True)):
        for folder in ("disk", disk):
            os.makedirs(folder, exist_ok=True)
        torchrun = (
            f"{SCRIPTS}/torchrun --nnodes=2 --nproc-per-node=1 --max-restarts=3 --rdzv-backend=c10d --rdzv-id=job "
            f"--rdzv-endpoint={ADDRESSES[0]}:29400 --rdzv-conf=is_host={int(index == 0)} "
            f"--local-addr={ADDRESSES[index]}"
        )
        script = f"mount --bind {disk} disk && exec {torchrun} -m trainer {arguments}"
        with open(f"host{index}.log", "w") as log:
            environment = {**os.environ, "GLOO_SOCKET_IFNAME": "link0"}
            command = ["ip", "netns", "exec", name, "sh", "-c", script]
            processes.append(subprocess.Popen(command, stdout=log, stderr=log, env=environment))
    return processes


def finish(processes):
    statuses = [process.wait(timeout=200) for process in processes]
    logs = "".join(Path(f"host{index}.log").read_text() for index in range(2))
    assert statuses == [0, 0], logs
    return logs


def test_two_hosts_survive_a_killed_worker_and_match_one_replica(cli, hosts):
    hold_at(17)
    processes = start_hosts(hosts, f"fit {WORK} run.dir=disk/run run.resume=true", ["a", "b"])
    run = Run("a/run")
    wait_for(lambda: is_held_at(17))
    (worker,) = psutil.Process(processes[1].pid).children()
    worker.kill()
    let_go()
    logs = finish(processes)
    assert "from step" in logs and logs.count("Finished at") == 1 and os.listdir("b") == []
    assert_close_runs(cli.fit("one", WORK), run)


def test_a_run_resumes_from_whichever_host_holds_it(cli, hosts):
    os.mkdir("disk")
    cli.fit("disk/run", WORK, "train.stop_at=20")
    os.rename("disk", "b")
    finish(start_hosts(hosts, "resume disk/run", ["a", "b"]))
    assert os.listdir("a") == []
    assert_close_runs(cli.fit("one", WORK), Run("b/run"))
