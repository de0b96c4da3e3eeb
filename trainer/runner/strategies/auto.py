"""Settle `runner.strategy`: what was asked for if it can work, and for `auto` the simplest that suits the model."""

import math
from collections.abc import Callable

import torch
from torch import nn

from trainer.errors import Refused
from trainer.processes import available_memory
from trainer.runner.runner import Runner

_BUCKET_BYTES = 25 << 20  # ddp sends gradients in buckets of this size, so with less it has nothing to overlap
_USABLE_SHARE = 0.7  # of memory; the rest is left for activations

Obstacles = dict[str, str | None]  # for ddp and fsdp, why it cannot train this model, if anything


def training_bytes(module: nn.Module) -> int:
    """The weights and, for those that train, a gradient and Adam's two moments."""
    return sum(parameter.nbytes * (4 if parameter.requires_grad else 1) for parameter in module.parameters())


def memory_for_each(runner: Runner) -> float:
    """The bytes that the replica with the least has room for. Every replica must call this, before any has a model."""
    if runner.choices.replicas == 1:
        return math.inf
    if runner.device.type == "cuda":
        own = torch.cuda.get_device_properties(runner.device).total_memory
    else:
        own = available_memory() // runner.group.local_size
    return min(runner.group.all_gather_object(own))


def wants_sharding(runner: Runner, module: nn.Module, memory: float) -> bool:
    """Whether fsdp was asked for, or is needed because the state would not fit in a replica's `memory`."""
    strategy = runner.choices.strategy
    is_too_large = strategy == "auto" and training_bytes(module) > _USABLE_SHARE * memory
    return runner.choices.replicas > 1 and (strategy == "fsdp" or is_too_large)


def choose_strategy(
    runner: Runner, module: nn.Module, shards: bool, obstacles: Obstacles, notice: Callable[[str], None]
) -> str:
    """The name of the strategy to use. `shards` is the answer of `wants_sharding`."""
    asked = runner.choices.strategy
    if runner.choices.replicas == 1:
        return "allreduce" if asked == "auto" else asked
    if asked == "fsdp" and obstacles["fsdp"]:
        raise Refused(f"runner.strategy=fsdp cannot train this: {obstacles['fsdp']}. Use runner.strategy=ddp.")
    if asked == "ddp" and obstacles["ddp"]:
        notice(f"ddp cannot overlap the backward pass, since {obstacles['ddp']}. allreduce gives the same sums.")
        return "allreduce"
    if asked != "auto":
        return asked
    name, reason = _automatic(runner, module, shards, obstacles)
    notice(f"runner.strategy is {name}, since {reason}.")
    return name


def _automatic(runner: Runner, module: nn.Module, shards: bool, obstacles: Obstacles) -> tuple[str, str]:
    state = f"weights, gradients and optimizer state take about {training_bytes(module) / 1e9:.1f} GB"
    if shards and not obstacles["fsdp"]:
        return "fsdp", f"{state}, which would not fit on one replica"
    caveat = f". Memory may run out: {state}, and cannot be sharded, since {obstacles['fsdp']}" if shards else ""
    gradient_bytes = sum(parameter.nbytes for parameter in module.parameters() if parameter.requires_grad)
    if runner.device.type == "cpu":
        return "allreduce", f"CPUs gain nothing by reducing during the backward pass{caveat}"
    if gradient_bytes <= _BUCKET_BYTES:
        return "allreduce", f"the gradients fit in one small message{caveat}"
    if obstacles["ddp"]:
        return "allreduce", f"{obstacles['ddp']}{caveat}"
    return "ddp", f"{gradient_bytes / 1e6:,.0f} MB of gradients are best reduced during the backward pass{caveat}"
