"""Add up a step over the replicas: gradients, the loss and its count, and any call for attention, in one message."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trainer.runner.group import Group


@dataclass(slots=True)
class Totals:
    loss: Tensor
    count: Tensor | float
    attention: bool  # some replica wants to save or to stop


class Reducer:
    """A replica may have had no samples, and any parameter may have gone unused on some or all of them.

    One that went unused everywhere is left without a gradient, as it would be on a single replica.
    """

    def __init__(self, group: Group, model: nn.Module, parameters: list[Tensor]) -> None:
        self.group = group
        self.parameters = parameters
        if group.size == 1:
            return
        saved = model.state_dict().keys()
        self.buffers = [
            (module, name)
            for prefix, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if f"{prefix}.{name}".lstrip(".") in saved
        ]
        dtype = torch.float64 if parameters[0].dtype in (torch.float64, torch.complex128) else torch.float32
        sizes = [_as_real(each).numel() for each in parameters]
        buffer_sizes = [_encoded(getattr(*each)).numel() for each in self.buffers]
        notes = len(parameters) + 1
        self.message = parameters[0].new_zeros(sum(sizes) + sum(buffer_sizes) + 2 + notes, dtype=dtype).detach()
        *slots, self.sums, self.notes = self.message.split([*sizes, *buffer_sizes, 2, notes])
        self.gradients = [_view_like(slot, each) for slot, each in zip(slots, parameters, strict=False)]
        self.buffer_slots = slots[len(parameters) :]
        if not self.message.is_cpu:  # the host reads the notes, and must not wait for the device to do so
            self.notes = torch.zeros(notes)

    def __call__(self, loss: Tensor, count: Tensor | float, attention: bool, sizes: list[int]) -> Totals:
        """Sum the gradients in place. Buffers, such as running statistics, become those of the largest share."""
        if self.group.size > 1:
            self._pack(loss, count, attention, gives_buffers=self.group.rank == sizes.index(max(sizes)))
            self.group.all_reduce(self.message)
            if not self.message.is_cpu:
                self.group.all_reduce(self.notes)
            attention = self._unpack()
            loss, count = self.sums.clone()
        return Totals(loss, count.item() if isinstance(count, Tensor) and count.is_cpu else count, attention)

    def _pack(self, loss: Tensor, count: Tensor | float, attention: bool, gives_buffers: bool) -> None:
        for parameter, slot in zip(self.parameters, self.gradients, strict=True):
            slot.zero_() if parameter.grad is None else slot.copy_(parameter.grad)
        for place, slot in zip(self.buffers, self.buffer_slots, strict=True):
            slot.copy_(_encoded(getattr(*place))) if gives_buffers else slot.zero_()
        self.sums[0], self.sums[1] = loss, count
        self.notes.numpy()[:] = [*(each.grad is not None for each in self.parameters), attention]

    def _unpack(self) -> bool:
        *used, attention = self.notes.tolist()
        for parameter, gradient, uses in zip(self.parameters, self.gradients, used, strict=True):
            parameter.grad = gradient.to(parameter.dtype) if uses else None
        for place, slot in zip(self.buffers, self.buffer_slots, strict=True):
            buffer = getattr(*place)
            values = slot if buffer.is_floating_point() else slot.to(torch.uint8).view(buffer.dtype)
            buffer.detach().copy_(values.view(buffer.shape))
        return bool(attention)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _view_like(slot: Tensor, parameter: Tensor) -> Tensor:
    """The slot with the parameter's shape and memory layout, which fused optimizers rely on."""
    if parameter.is_complex():
        return torch.view_as_complex(slot.view(*parameter.shape, 2))
    return slot.as_strided(parameter.shape, parameter.stride())


def _encoded(buffer: Tensor) -> Tensor:
    """A buffer as numbers that a float holds exactly: integers go byte by byte."""
    flat = buffer.detach().reshape(-1)
    return flat if buffer.is_floating_point() else flat.view(torch.uint8)
