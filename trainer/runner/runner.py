"""One replica's device and precision, and its place in the group. The loop knows of these only through here."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable

from trainer.config.settings import RunnerConfig
from trainer.data.batch import Batch
from trainer.runner.choices import Choices, choose
from trainer.runner.distributed import Distributed, under_torchrun
from trainer.runner.group import Group

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Runner:
    def __init__(self, choices: Choices, group: Group) -> None:
        self.group = group
        self.device = choices.device_of(group.local_rank)
        self._copies: Any = None
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            self._copies = torch.cuda.Stream()
        if choices.precision == "auto":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
            choices = replace(choices, precision="bf16" if native else "fp16")
        self.choices = choices
        self.dtype = torch.float64 if choices.precision == "fp64" else torch.float32
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=choices.precision == "fp16")

    @classmethod
    def from_environment(cls, config: RunnerConfig | None = None) -> "Runner":
        """For a script of the user's own: one rank of torchrun's group, or else a single replica."""
        group = Distributed.from_torchrun() if under_torchrun() else Group()
        return cls(choose(config or RunnerConfig(), launched=(group.size, group.local_size)), group)

    @contextmanager
    def tuned(self) -> Iterator[None]:
        """Set the process up for speed, and put back what a calling program could notice."""
        threads = torch.get_num_threads()
        # Before any thread starts, since each inherits the setting. Denormal numbers slow a CPU tenfold.
        torch.set_flush_denormal(True)
        torch.set_num_threads(self.choices.threads)
        _keep_freed_memory()
        try:
            yield
        finally:
            torch.set_flush_denormal(False)
            torch.set_num_threads(threads)

    def replicate(self, model: nn.Module) -> nn.Module:
        """Give every replica the leader's weights and buffers, and return the module to call."""
        if self.group.size > 1:
            for tensor in (*model.parameters(), *model.buffers()):
                self.group.copy_from_leader(tensor.detach())
        return torch.compile(model) if self.choices.compile else model  # type: ignore[return-value]

    def synchronise_norms(self, model: nn.Module) -> bool:
        """Make batch norm use the whole batch's statistics, which torch can do on CUDA only. Returns whether it did."""
        if self.group.size == 1 or self.device.type != "cuda":
            return False
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())

    def scatter(self, batch: Any) -> Any:
        return self.group.scatter(batch)

    def gather(self, share: Any) -> Any:
        return self.group.gather(share)

    def place(self, batch: Batch) -> Batch:
        return batch if self.device.type == "cpu" else batch.map(self._to_device)

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _AUTOCAST.get(self.choices.precision)
        return torch.autocast(self.device.type, dtype) if dtype else nullcontext()

    def backward(self, loss: Tensor, divisor: Tensor | float) -> None:
        """Add the gradient of `loss / divisor` to the parameters'."""
        if isinstance(divisor, Tensor) or not loss.is_cpu or self.scaler.is_enabled():
            self.scaler.scale(loss / divisor).backward()
            return
        # Straight to the engine: the division, and the checks in Tensor.backward, are a twentieth of a small step.
        start = torch.scalar_tensor(1 / divisor, dtype=loss.dtype)
        Variable._execution_engine.run_backward((loss,), (start,), False, False, (), True, accumulate_grad=True)

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self._copies is None or tensor.is_cuda:
            return tensor.to(self.device)
        # The host runs ahead of the GPU, so on a stream of its own this copy overlaps the steps before it.
        with torch.cuda.stream(self._copies):
            copy = tensor.pin_memory().to(self.device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._copies)
        copy.record_stream(torch.cuda.current_stream())
        return copy


def _keep_freed_memory() -> None:
    """By default glibc hands each step's large blocks back to the kernel, and faults them in again on the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 256 << 20)
