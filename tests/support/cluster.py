"""A real Slurm with two nodes, in a network namespace of its own, so that it can reach nothing else."""

import ctypes
import functools
import os
import shutil
import socket
import subprocess
from pathlib import Path

from harness import wait_for

_NEW_NETWORK = 0x40000000
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port=7001 CPUs=2 RealMemory=8000
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port=7002 CPUs=2 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def is_possible():
    programs = "slurmctld slurmd sbatch munged unshare nsenter ip".split()
    # Slurm sets each job's groups, which the pretend root of a user namespace may not.
    is_real_root = os.geteuid() == 0 and Path("/proc/self/setgroups").read_text().strip() == "allow"
    return is_real_root and all(map(shutil.which, programs)) and not os.system("unshare --net true")


def _enter(pid):
    with open(f"/proc/{pid}/ns/net") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _NEW_NETWORK) == 0


class Cluster:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.environment = {"SLURM_CONF": str(self.folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}
        # Slurm resolves no name on a machine whose only address is 127.0.0.1.
        network = "ip link set lo up && ip address add 192.0.2.1/32 dev lo && echo up && cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.processes = [subprocess.Popen(["unshare", "--net", "sh", "-c", network], **pipes)]
        assert self.processes[0].stdout.readline()
        self.enter = functools.partial(_enter, self.processes[0].pid)

    def start(self):
        host = socket.gethostname().partition(".")[0]
        (self.folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=self.folder))
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        (self.folder / "munge.key").chmod(0o600)
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        self._serve("munged", "-Ff", *(f"--{name}={self.folder}/munge.{end}" for name, end in files.items()))
        wait_for((self.folder / "munge.socket").exists)
        self._serve("slurmctld", "-D")
        for node in ("one", "two"):
            self._serve("slurmd", "-D", "-N", node)
        wait_for(lambda: self("sinfo --noheader --Node --partition=main --format=%T").split() == ["idle", "idle"])

    def __call__(self, command):
        """What one of Slurm's commands prints."""
        done = subprocess.run(self._inside(command.split()), capture_output=True, text=True, env=self._variables())
        return done.stdout.strip()

    def start_again_now(self, job):
        """Slurm holds a requeued job back for two minutes."""
        wait_for(lambda: self(f"squeue --noheader --jobs={job} --format=%T") == "PENDING")
        self(f"scontrol update JobId={job} StartTime=now+2")

    def cancel_all(self):
        self("scancel --me --signal=KILL")
        self("scancel --me")
        wait_for(lambda: not self("squeue --noheader"))

    def close(self):
        for process in reversed(self.processes):
            process.terminate()
            process.communicate()

    def _serve(self, *command):
        with (self.folder / "log").open("a") as log:
            self.processes.append(
                subprocess.Popen(self._inside(command), stdout=log, stderr=log, env=self._variables())
            )

    def _inside(self, command):
        return ["nsenter", f"--net=/proc/{self.processes[0].pid}/ns/net", *command]

    def _variables(self):
        return os.environ | self.environment
