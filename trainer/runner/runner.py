"""One replica's device and precision, and its place in the group. The loop knows of these only through here."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.settings import RunnerConfig
from trainer.data.batch import Batch
from trainer.errors import Refused
from trainer.runner.choices import Choices, choose
from trainer.runner.distributed import Distributed, under_torchrun
from trainer.runner.gpus import fault_of
from trainer.runner.group import Group
from trainer.runner.host import tuned_for_speed
from trainer.runner.precision import HALF_TYPES


class Runner:
    def __init__(self, choices: Choices, group: Group) -> None:
        self.group = group
        self.device = choices.device_of(group.local_rank)
        self._copies: Any = None
        if self.device.type == "cuda":
            if fault := fault_of(self.device.index):
                raise Refused(f"runner.device: nothing runs on {self.device}: {fault}\nTry runner.device=cpu.")
            torch.cuda.set_device(self.device)
            self._copies = torch.cuda.Stream()
        if choices.precision == "auto":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
            choices = replace(choices, precision="bf16" if native else "fp16")
        self.choices = choices
        self.dtype = torch.float64 if choices.precision == "fp64" else torch.float32
        self.half_type = HALF_TYPES.get(choices.precision)  # None unless the precision is mixed
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=choices.precision == "fp16")

    @classmethod
    def from_environment(cls, config: RunnerConfig | None = None) -> "Runner":
        """For a script of the user's own: one rank of torchrun's group, or else a single replica."""
        group = Distributed.from_torchrun() if under_torchrun() else Group()
        return cls(choose(config or RunnerConfig(), launched=(group.size, group.local_size)), group)

    def set_precision(self, precision: str) -> None:
        """Change how forward passes round. The weights' type and the loss scaler stay as they are."""
        self.choices = replace(self.choices, precision=precision)
        self.half_type = HALF_TYPES.get(precision)

    def tuned(self) -> AbstractContextManager[None]:
        """Set the process up for speed, and afterwards put back what a calling program could notice."""
        return tuned_for_speed(self.choices.threads)

    def replicate(self, model: nn.Module) -> nn.Module:
        """Give every replica the leader's weights and buffers, and return the module."""
        if self.group.size > 1:
            for tensor in (*model.parameters(), *model.buffers()):
                if tensor.layout == torch.strided:
                    self.group.copy_from_leader(tensor.detach())
        return model

    def scatter(self, batch: Any) -> Any:
        return self.group.scatter(batch)

    def gather(self, share: Any) -> Any:
        return self.group.gather(share)

    def place(self, batch: Batch) -> Batch:
        return batch if self.device.type == "cpu" else replace(batch.map(self._to_device), on_host=batch)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.half_type) if self.half_type else nullcontext()

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self._copies is None or tensor.is_cuda:
            return tensor.to(self.device)  # blocking, or MPS would read the host's tensor after it has been freed
        # The host runs ahead of the GPU, so on a stream of its own this copy overlaps the steps before it.
        with torch.cuda.stream(self._copies):
            copy = tensor.pin_memory().to(self.device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._copies)
        copy.record_stream(torch.cuda.current_stream())
        return copy
