"""Spread the objective over the replicas, by a strategy that gives what one replica would."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from trainer.config import build as components
from trainer.config.component import Component
from trainer.config.settings import Config
from trainer.data.batch import Batch
from trainer.engine.dry_run.call_pattern import CallPattern
from trainer.engine.dry_run.dry_run import DryRun
from trainer.engine.objective import Objective
from trainer.engine.snapshot import Snapshot
from trainer.optim.groups import NamedParameters
from trainer.optim.phases import plan_phases
from trainer.runner.strategies.allreduce import AllReduce
from trainer.runner.strategies.auto import choose_strategy, wants_sharding
from trainer.runner.strategies.strategy import Strategy
from trainer.tasks.language_model import ChunkedLanguageModel
from trainer.torch_internals import has_gradient_hooks

_HALVES_ALONE = "train.micro_batch_size=auto lets one replica start a step again on its own"


def distribute(
    config: Config, objective: Objective, dry_run: DryRun, memory: float, notice: Callable[[str], None]
) -> Strategy:
    """Every replica calls this at the same time. The strategy's name is settled in the runner's choices."""
    runner, group = objective.runner, objective.runner.group
    calls: CallPattern = group.broadcast(dry_run.calls)
    with group.sharing_errors():
        shards = wants_sharding(runner, objective, memory)
        obstacles = {
            "ddp": next(_obstacles_to_ddp(config, objective, dry_run, calls), None),
            "fsdp": next(_obstacles_to_fsdp(config, objective, dry_run, calls), None) if shards else None,
        }
        name = choose_strategy(runner, objective, shards, obstacles, notice)
    runner.choices = replace(runner.choices, strategy=name)
    if group.size == 1:
        return Strategy(runner, objective)
    norms = _shared_norms(config, objective, calls, notice)
    # Each is imported only when it is chosen, which takes a second for fsdp.
    if name == "fsdp":
        from trainer.runner.strategies.fsdp import Fsdp

        if not calls.blocks:
            notice("fsdp found no repeated blocks that every batch passes through, so each pass gathers all weights.")
        blocks = {block.removeprefix("model."): objective.get_submodule(block) for block in calls.blocks}
        strategy = Fsdp(runner, objective, norms, blocks, partial(_filler, objective, dry_run.batch))
        objective.inference = strategy.inference
        return strategy
    kind = AllReduce
    if name == "ddp":
        from trainer.runner.strategies.ddp import Ddp

        kind = Ddp
    replicated = kind(runner, objective, norms)
    replicated.keep_alike(calls.written)
    return replicated


def _shared_norms(
    config: Config, objective: Objective, calls: CallPattern, notice: Callable[[str], None]
) -> list[nn.Module]:
    """The batch norms whose statistics span the replicas. On CPUs that would cost more than the layers themselves."""
    runner = objective.runner
    if runner.device.type != "cuda" or not calls.norms:
        return []
    if runner.choices.compile or config.train.micro_batch_size == "auto":
        cause = "runner.compile" if runner.choices.compile else "train.micro_batch_size=auto"
        notice(f"With {cause}, batch norm takes the statistics of each replica's own share.")
        return []
    return [objective.get_submodule(name) for name in calls.norms]


@contextmanager
def _filler(objective: Objective, batch: Batch) -> Iterator[Batch]:
    snapshot = Snapshot(objective)
    yield batch.map(Tensor.clone)
    snapshot.restore()


def _obstacles_to_ddp(config: Config, objective: Objective, dry_run: DryRun, calls: CallPattern) -> Iterator[str]:
    if config.train.micro_batch_size == "auto":
        yield _HALVES_ALONE
    if objective.traits.whole_batch:
        yield "the loss couples samples, so a step has several backward passes"
    if calls.nests_backward:
        yield "the model has a checkpoint with use_reentrant=True"
    if dry_run.has_sparse_gradients:
        yield "a gradient is sparse"


def _obstacles_to_fsdp(config: Config, objective: Objective, dry_run: DryRun, calls: CallPattern) -> Iterator[str]:
    parameters = NamedParameters(objective.model, objective.task_tensors)
    trained = [parameter for parameter in parameters.names if parameter.requires_grad]
    if config.train.micro_batch_size == "auto":
        yield _HALVES_ALONE
    if objective.traits.whole_batch and objective.traits.output_axes is not None:
        yield "the loss couples the samples of a batch"
    # The chunked loss takes gradients too, but only through the output layer, whose weights are gathered by then.
    differentiates = calls.differentiates and not isinstance(objective.task, ChunkedLanguageModel)
    if differentiates or objective.traits.needs_gradients:
        yield "the loss takes gradients itself, as a gradient penalty does"
    if config.train.show_generations:
        yield "train.show_generations needs the whole model on one replica"
    if calls.written:
        yield f"a forward pass changes {calls.written[0].removeprefix('model.')}, and would change only a gathered copy"
    if dry_run.has_sparse_gradients:
        yield "a gradient is sparse"
    if len({parameter.dtype for parameter in trained}) > 1 or any(parameter.is_complex() for parameter in trained):
        yield "the parameters that train must all have one real dtype"
    if any(isinstance(module, torch.jit.ScriptModule) for module in parameters.modules):
        yield "the model has TorchScript in it"
    for parameter, name in parameters.names.items():
        if parameter.ndim == 0 and parameter.requires_grad and objective.runner.scaler.is_enabled():
            yield f"{name} has no dimension to shard, and fp16 can unscale gradients only if all are sharded"
        if has_gradient_hooks(parameter):
            yield f"{name} has a hook, which its shards would lose"
    for plan in plan_phases(config.optim, parameters):
        if not _is_elementwise(plan.config.component, objective.runner.device):
            yield f"{plan.config.component.name} does not update each weight on its own, so it needs whole tensors"


def _is_elementwise(optimizer: Component, device: torch.device) -> bool:
    """Whether two steps on half of a matrix give half of what they give on all of it, with state that can be halved."""
    start, *gradients = torch.arange(36, dtype=torch.float64, device=device).square().sin().view(3, 4, 3)

    def change_in_first_half(rows: int) -> Tensor | None:
        weights = nn.Parameter(start[:rows].clone())
        built = components.build(optimizer, [weights])
        if hasattr(built, "train"):  # a schedule-free one
            built.train()
        for gradient in gradients:
            weights.grad = gradient[:rows].clone()
            built.step()
        shapes = {value.shape for value in built.state[weights].values() if isinstance(value, Tensor)}
        return weights.detach()[:2] - start[:2] if shapes <= {weights.shape, ()} else None

    try:
        half, whole = change_in_first_half(2), change_in_first_half(4)
    except Exception:  # it needs a closure, or a particular kind of tensor
        return False
    return half is not None and whole is not None and torch.allclose(half, whole, rtol=1e-6, atol=0)
