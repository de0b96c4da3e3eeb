"""Everything that a run is made of. What it carries from step to step is the checkpoint, as named parts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.settings import Config
from trainer.engine.callbacks import Callbacks
from trainer.engine.dry_run.dry_run import DryRun
from trainer.engine.loader import Loader
from trainer.engine.means import RunningMeans
from trainer.engine.modes import Modes
from trainer.engine.objective import Objective
from trainer.engine.progress import Progress
from trainer.engine.setup.fine_tuning import pin_of
from trainer.engine.snapshot import OwnGenerators
from trainer.errors import Failed, Refused
from trainer.models.adapters import base_weights
from trainer.optim.averaging import WeightAverage
from trainer.optim.groups import NamedParameters
from trainer.optim.phases import Phase
from trainer.optim.scheduler import Length
from trainer.runner.runner import Runner
from trainer.runner.strategies.strategy import Strategy
from trainer.shards import is_sharded, local_shard
from trainer.store.checkpoints import Parts, Stored
from trainer.tasks.task import Task

# These may differ between replicas. The leader's are saved under their own names, and all under "replicas".
_PER_REPLICA = ("task", "callbacks", "generators")


@dataclass
class TrainState:
    config: Config
    runner: Runner
    strategy: Strategy
    loader: Loader
    length: Length
    higher_is_better: bool  # for `train.monitor`
    dry_run: DryRun

    model: nn.Module
    task: Task
    objective: Objective
    modes: Modes
    parameters: NamedParameters
    phases: list[Phase]
    average: WeightAverage | None
    callbacks: Callbacks
    progress: Progress
    means: RunningMeans
    unsaved_base: dict[str, Tensor]  # the frozen weights under adapters, until they are written to the run

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        """The model with the weights that evaluation scores."""
        with ExitStack() as stack:
            for phase in self.phases:
                if phase.optimizer.has_modes:
                    stack.enter_context(phase.optimizer.evaluation_weights())
            if self.average:
                stack.enter_context(self.average.applied())
            yield

    def state_dict(self) -> Parts:
        """The checkpoint. Every replica must call this, and the leader's result is whole."""
        group = self.runner.group
        with group.sharing_errors():
            self._check_finite()
            parts = {name: part.state_dict() for name, part in self._parts().items()}
            parts["traits"] = self.objective.traits.state_dict()
            if pin := pin_of(self.model):
                parts["pin"] = pin
            if not self.average and any(phase.optimizer.has_modes for phase in self.phases):
                with self.scored_weights():
                    scored = self.model.named_parameters(remove_duplicate=False)
                    parts["ema"] = {name: parameter.detach().clone() for name, parameter in scored}
        own = {name: parts[name] for name in _PER_REPLICA if parts.get(name)}
        if group.size > 1 and any(replicas := group.all_gather_object(own)):
            parts["replicas"] = replicas
        return parts

    def load_state_dict(self, parts: Parts) -> None:
        """All but the weights, which `build` loads before anything depends on them."""
        replicas, group = parts.get("replicas", ()), self.runner.group
        if len(replicas) == group.size:
            parts = parts | replicas[group.rank]
        for name, part in self._parts().items():
            if name not in ("model", "task_tensors"):
                load_part(name, part, parts)

    def _parts(self) -> dict[str, Any]:
        parts = {
            "progress": self.progress,
            "means": self.means,
            "model": self.model,
            "task_tensors": self.objective.task_tensors,
            "task": self.task if self.task.has_own_state() else None,
            "generators": OwnGenerators(self.objective),
            "parameters": self.parameters,
            "modes": self.modes,
            "ema": self.average,
            "scaler": self.runner.scaler,
            "callbacks": self.callbacks,
        }
        for phase in self.phases:
            suffix = f"/{phase.name}" if phase.name else ""
            parts |= {f"optimizer{suffix}": phase.optimizer, f"schedule{suffix}": phase.scheduler}
        return {name: part for name, part in parts.items() if part is not None}

    def _check_finite(self) -> None:
        when = f"after step {self.progress.step}"
        for parameter, name in self.parameters.names.items():
            if parameter.requires_grad and not _is_finite(local_shard(parameter.detach())):
                raise Failed(f"The weights of {name} are not finite {when}. Try a lower optim.lr.")
        for name, buffer in self.model.named_buffers():
            is_dense = buffer.layout == torch.strided
            if is_dense and (buffer.isnan().any() or ("running_" in name and buffer.isinf().any())):
                raise Failed(f"The buffer {name} is not finite {when}.")


def receive(stored: Stored, objective: Objective, strategy: Strategy) -> Parts:
    """This replica's share of a checkpoint on the leader's disk, sent a tensor at a time. Every replica must ask."""
    group = strategy.runner.group
    if group.size == 1:
        return stored.read()
    weights = dict.fromkeys(("model", "ema"), objective.model.state_dict())
    weights["base"] = base_weights(objective.model)
    weights["task_tensors"] = objective.task_tensors.state_dict()

    def from_leader(file: str, name: str) -> Tensor:
        whole = group.broadcast(stored.read_tensor(file, name) if group.is_leader else None)
        is_per_weight = is_sharded(weights[file].get(name)) if file in weights else name.startswith("optimizer")
        return strategy.shard(whole) if is_per_weight else whole

    return stored.read(from_leader)


def load_scored(objective: Objective, parts: Parts) -> None:
    """Put the model and the task as they were scored, from `Checkpoints.load_scored`."""
    load_part("model", objective.model, parts)
    load_part("task_tensors", objective.task_tensors, parts)
    load_part("task", objective.task, parts)


def load_part(name: str, part: Any, parts: Parts) -> None:
    """Load one part of a checkpoint, if it has anything for that part."""
    try:
        if parts.get(name):
            part.load_state_dict(parts[name])
    except (RuntimeError, ValueError, KeyError) as error:
        raise Refused(f"The checkpoint does not fit the {name} as it is now built: {error}") from None


def _is_finite(tensor: Tensor) -> bool:
    """A sum is many times faster to look at, and if that is finite then so is each value."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())
