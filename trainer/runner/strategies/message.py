"""A step's gradients, buffers and totals as one flat tensor, which is summed over the replicas at once."""

import torch
from torch import Tensor, nn

from trainer.runner.runner import Runner
from trainer.runner.strategies.strategy import Totals


class Message:
    """A flat tensor with a slot for each gradient and buffer.

    A replica may have had no samples, and any parameter may have gone unused on some or all of them. One that went
    unused everywhere is left without a gradient, as it would be on a single replica.
    """

    def __init__(self, runner: Runner, module: nn.Module, parameters: list[Tensor], written: list[str]) -> None:
        self.group, self.device = runner.group, runner.device
        is_wide = any(parameter.dtype in (torch.float64, torch.complex128) for parameter in module.parameters())
        self.dtype = torch.float64 if is_wide else torch.float32
        self.parameters = parameters
        self.buffers = _saved_buffers(module)
        for owner, _, name in (path.rpartition(".") for path in written):
            self.buffers.append((module.get_submodule(owner), name))
        self._lay_out([])

    def reduce(self, totals: Totals, sizes: list[int]) -> Totals:
        """Sum the gradients in place. Buffers, such as running statistics, become those of the largest share."""
        self._pack(totals, gives_buffers=self.group.rank == sizes.index(max(sizes)))
        self.group.all_reduce(self.flat)
        if not self.flat.is_cpu:
            self.group.all_reduce(self.flags)
        *uses, save_requests = self.flags.tolist()
        used = [index for index, count in enumerate(uses) if count]
        # Only a parameter that has had a gradient has a slot, so frozen ones cost nothing until they are unfrozen.
        if not self.gradients.keys() >= set(used):
            self._lay_out(sorted({*self.gradients, *used}))
            return self.reduce(totals, sizes)
        self._unpack(used)
        loss, count = self.sums.clone()
        return Totals(loss, count, bool(save_requests))

    def _lay_out(self, indices: list[int]) -> None:
        chosen = [self.parameters[index] for index in indices]
        sizes = [_as_real(parameter).numel() for parameter in chosen]
        sizes += [_encoded(getattr(owner, name), self.dtype).numel() for owner, name in self.buffers]
        flag_count = len(self.parameters) + 1
        self.flat = torch.zeros(sum(sizes) + 2 + flag_count, dtype=self.dtype, device=self.device)
        *slots, self.sums, self.flags = self.flat.split([*sizes, 2, flag_count])
        self.gradients = dict(zip(indices, map(_view_like, slots, chosen), strict=True))
        self.buffer_slots = slots[len(chosen) :]
        if not self.flat.is_cpu:  # the host reads the flags, and must not wait for the device to do so
            self.flags = torch.zeros(flag_count)

    def _pack(self, totals: Totals, gives_buffers: bool) -> None:
        for index, slot in self.gradients.items():
            gradient = self.parameters[index].grad
            if gradient is None:
                slot.zero_()
            else:
                slot.copy_(gradient.to_dense())
        for (owner, name), slot in zip(self.buffers, self.buffer_slots, strict=True):
            if gives_buffers:
                slot.copy_(_encoded(getattr(owner, name), slot.dtype))
            else:
                slot.zero_()
        self.sums[0].fill_(totals.loss)
        self.sums[1].fill_(totals.count)
        self.flags.numpy()[:] = [*(parameter.grad is not None for parameter in self.parameters), totals.save_requested]

    def _unpack(self, used: list[int]) -> None:
        for index in used:
            parameter = self.parameters[index]
            parameter.grad = self.gradients[index].to(parameter.dtype)
        for (owner, name), slot in zip(self.buffers, self.buffer_slots, strict=True):
            buffer = getattr(owner, name).detach()
            values = slot if _fits(buffer, slot.dtype) else slot.to(torch.uint8).view(buffer.dtype)
            buffer.copy_(values.view(buffer.shape))


def _saved_buffers(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """The owner and name of each dense buffer that a checkpoint holds. A module may replace the tensor itself."""
    saved = module.state_dict().keys()
    return [
        (owner, name)
        for prefix, owner in module.named_modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if f"{prefix}.{name}".lstrip(".") in saved and buffer.layout == torch.strided
    ]


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _view_like(slot: Tensor, parameter: Tensor) -> Tensor:
    """The slot with the parameter's shape and memory layout, which fused optimizers rely on."""
    if parameter.is_complex():
        return torch.view_as_complex(slot.view(*parameter.shape, 2))
    return slot.as_strided(parameter.shape, parameter.stride())


def _fits(buffer: Tensor, dtype: torch.dtype) -> bool:
    return buffer.is_floating_point() and buffer.dtype.itemsize <= dtype.itemsize


def _encoded(buffer: Tensor, dtype: torch.dtype) -> Tensor:
    """A buffer as numbers that `dtype` holds exactly: its own values, or else its bytes."""
    flat = buffer.detach().reshape(-1)
    return flat if _fits(buffer, dtype) else flat.view(torch.uint8)
