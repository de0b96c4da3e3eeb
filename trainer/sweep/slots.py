"""Divide the machine among the trials that run at once."""

from dataclasses import replace

from trainer.config.settings import RunnerConfig
from trainer.processes import available_memory, cores
from trainer.runner.choices import choose
from trainer.sweep.plan import Plan
from trainer.sweep.preflight import Findings

# Settings differ in size, and only one was measured.
_HEADROOM = 1.5


def divide_machine(plan: Plan, findings: Findings) -> list[RunnerConfig]:
    """For each trial that may run at once, the device, replicas and threads that it gets unless it sets its own."""
    asked, options = plan.first.runner, plan.options
    replicas = 1 if asked.replicas == "auto" else asked.replicas
    machine = choose(replace(asked, replicas="auto"))
    choose(replace(asked, replicas=replicas))  # refuses more replicas than there are devices
    starts = range(0, len(machine.indices) - replicas + 1, replicas)
    gpu_sets = [machine.indices[start : start + replicas] for start in starts]
    threads = 1 if asked.threads == "auto" else asked.threads
    if plan.is_array_job:  # `sweep.parallel` counts the jobs, and each has the resources that a trial was to get
        count = len(gpu_sets) * options.per_gpu or 1
        threads = max(1, cores() // (count * replicas))
    elif options.parallel != "auto":
        count = options.parallel
        threads = max(1, cores() // (count * replicas))
    else:
        count = cores() // (threads * replicas) if machine.device == "cpu" else options.per_gpu
        if gpu_sets:
            count = len(gpu_sets) * min(count, findings.fit_on_gpu or 1)
        fit_in_memory = int(available_memory() / (_HEADROOM * findings.memory * replicas))
        count = max(1, min(count, fit_in_memory))
    devices = [gpu_sets[index % len(gpu_sets)] if gpu_sets else machine.device for index in range(count)]
    return [RunnerConfig(device, replicas, threads) for device in devices]


def in_slot(asked: RunnerConfig, slot: RunnerConfig) -> RunnerConfig:
    """A trial's runner settings, with the slot's for those that it leaves open."""
    replicas = slot.replicas if asked.replicas == "auto" else asked.replicas
    threads = slot.threads if asked.threads == "auto" else asked.threads
    return replace(asked, device=slot.device, replicas=replicas, threads=threads)
