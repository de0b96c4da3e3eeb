"""Settle each `auto` under `runner`."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import torch

from trainer.config.settings import RunnerConfig
from trainer.errors import Refused
from trainer.processes import cores
from trainer.runner.gpus import find_faults

_MOST_AUTO_THREADS = 16  # past this, the models that people train on a CPU wait on each other more than they gain


@dataclass(frozen=True)
class Choices:
    device: str
    replicas: int
    threads: int
    precision: str
    compile: bool
    indices: tuple[int, ...] = ()  # of the GPUs, one for each replica on this machine
    strategy: str = "auto"  # until the model is built
    gpu_faults: tuple[str, ...] = ()  # why `auto` passed over any GPU

    def device_of(self, local_rank: int) -> torch.device:
        return torch.device("cuda", self.indices[local_rank]) if self.device == "cuda" else torch.device(self.device)


def choose(asked: RunnerConfig, earlier: Choices | None = None, launched: tuple[int, int] | None = None) -> Choices:
    """What the config asks for, else the run's `earlier` choices where this machine allows, else the best at hand.

    `launched` is the number of replicas in all and on this machine, when a launcher such as torchrun has fixed them.
    """
    # Under a launcher, every rank would try every GPU. Each tries its own when it starts.
    faults = find_faults(range(torch.cuda.device_count())) if asked.device == "auto" and not launched else {}
    device, indices = _devices(asked.device, unusable=faults.keys())
    earlier = earlier if earlier and earlier.device == device else None
    most = {"cuda": len(indices), "mps": 1}.get(device)
    if launched and asked.replicas not in ("auto", launched[0]):
        raise Refused(f"runner.replicas is {asked.replicas}, but torchrun started {launched[0]}.")
    if launched:
        replicas, local = launched
    elif asked.replicas != "auto":
        replicas = local = asked.replicas
    else:
        replicas = local = earlier.replicas if earlier and most and earlier.replicas <= most else most or 1
    if most and local > most:
        raise Refused(f"runner.replicas: {local} replicas need a {device} device each, and there are {most}.")

    threads = asked.threads
    if threads == "auto":
        can_repeat = earlier and earlier.replicas == replicas and earlier.threads <= max(1, cores() // local)
        free = min(max(1, cores() // local), _MOST_AUTO_THREADS)
        # torch's own count heeds OMP_NUM_THREADS and physical cores, but torchrun sets that variable to one.
        usual = free if launched else min(free, torch.get_num_threads())
        threads = earlier.threads if earlier and can_repeat else usual
    precision: str = asked.precision
    if precision == "auto":
        precision = earlier.precision if earlier else "fp32" if device != "cuda" else "auto"
    compiled = asked.compile if asked.compile != "auto" else bool(earlier and earlier.compile)
    strategy: str = asked.strategy
    if strategy == "auto" and earlier and earlier.replicas == replicas:
        strategy = earlier.strategy  # another would add in another order
    gpu_faults = tuple(f"GPU {index} is left out, since nothing runs on it: {why}" for index, why in faults.items())
    return Choices(device, replicas, threads, precision, compiled, indices[:local], strategy, gpu_faults)


def _devices(asked: str | tuple[int, ...], unusable: Collection[int]) -> tuple[str, tuple[int, ...]]:
    """The kind of device and, for CUDA, the GPUs' indices."""
    # device_count asks the driver's management library and does not start CUDA, so this process can still fork.
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if asked == "auto":
        gpus = tuple(index for index in range(counts["cuda"]) if index not in unusable)
        asked = gpus or ("mps" if counts["mps"] else "cpu")
    if isinstance(asked, str) and (match := re.fullmatch(r"cuda:(\d+)", asked)):
        asked = (int(match[1]),)
    device, indices = (asked, tuple(range(counts["cuda"]))) if isinstance(asked, str) else ("cuda", asked)
    if device not in counts or len(set(indices)) < len(indices) or asked == ():
        raise Refused(
            f"runner.device: expected auto, cpu, cuda, mps, cuda:N or a list of different GPU indices, got {asked!r}."
        )
    if not counts[device] or (device == "cuda" and max(indices) >= counts["cuda"]):
        raise Refused(f"runner.device is {asked!r}, but this machine shows {counts[device]} {device} devices.")
    return device, indices if device == "cuda" else ()
