"""Divide the machine among the trials that run at once."""

from dataclasses import replace

from trainer.config.settings import RunnerConfig
from trainer.processes import available_memory, cores
from trainer.runner.choices import choose
from trainer.sweep.plan import Plan
from trainer.sweep.preflight import Findings

# Settings differ in size, and only one was measured.
_HEADROOM = 1.5


def seats(plan: Plan, findings: Findings) -> list[RunnerConfig]:
    """For each trial that may run at once, the device, replicas and threads that it gets unless it sets its own."""
    asked, options = plan.first.runner, plan.options
    replicas = 1 if asked.replicas == "auto" else asked.replicas
    machine = choose(replace(asked, replicas="auto"))
    choose(replace(asked, replicas=replicas))  # refuses more replicas than there are devices
    starts = range(0, len(machine.indices) - replicas + 1, replicas)
    teams = [machine.indices[start : start + replicas] for start in starts]
    threads = 1 if asked.threads == "auto" else asked.threads
    if options.parallel != "auto":
        count = options.parallel
        threads = max(1, cores() // (count * replicas))
    else:
        count = cores() // (threads * replicas) if machine.device == "cpu" else options.per_gpu
        count = len(teams) * min(count, findings.fit_on_gpu or 1) if teams else count
        count = max(1, min(count, int(available_memory() / (_HEADROOM * findings.memory * replicas))))
    devices = [teams[seat % len(teams)] if teams else machine.device for seat in range(count)]
    return [RunnerConfig(device, replicas, threads) for device in devices]


def seated(asked: RunnerConfig, seat: RunnerConfig) -> RunnerConfig:
    replicas = seat.replicas if asked.replicas == "auto" else asked.replicas
    threads = seat.threads if asked.threads == "auto" else asked.threads
    return replace(asked, device=seat.device, replicas=replicas, threads=threads)
