"""`runner.strategy=fsdp`: torch's `fully_shard`. Each replica keeps a slice of every weight, gradient and moment."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from trainer.data.batch import Batch
from trainer.data.source import Step
from trainer.errors import Failed
from trainer.runner.distributed import noticing_lost_contact
from trainer.runner.runner import Runner
from trainer.runner.strategies.allreduce import AllReduce
from trainer.runner.strategies.lockstep import Lockstep
from trainer.runner.strategies.strategy import Totals
from trainer.shards import LazyTensor, is_sharded, local_shard
from trainer.torch_internals import foreach_mul_, is_trained_view, tree_flatten, tree_map_only


class Fsdp(AllReduce):
    """Each block is gathered while it runs, and the rest of the model for a whole pass.

    Buffers, totals and parameters with no dimension, which cannot be sliced, travel in the message that follows.
    """

    def __init__(
        self,
        runner: Runner,
        module: nn.Module,
        norms: Sequence[nn.Module],
        blocks: dict[str, nn.Module],
        filler: Callable[[], AbstractContextManager[Batch]],
    ) -> None:
        """`filler` lends a batch for a pass that counts for nothing, and afterwards takes back that pass's traces."""
        super().__init__(runner, module, norms)
        self.mesh = DeviceMesh.from_group(dist.group.WORLD, runner.device.type)  # type: ignore[arg-type]
        self.root = cast(Any, _Root(module))  # fully_shard gives it more methods
        for block in blocks.values():
            block.register_forward_hook(_without_views)
            self._shard_unit(block)
        self._shard_unit(self.root)
        self.root.set_reduce_scatter_unused_params(True)
        self.root(lambda: None)  # the first unit to be called becomes the root
        self.root.reset_iter_state()
        self._sharded = [parameter for parameter in module.parameters() if is_sharded(parameter)]
        self._used = torch.zeros(len(self._sharded))  # whether each has had a gradient in this step, on this replica
        self._watch_gradients([self.root, *blocks.values()])
        self.lockstep = Lockstep(runner.group, self.root, blocks)
        self.compute_loss = self._compute_loss
        self._filler = filler

    def backward(self, loss: Tensor, divisor: Tensor | float) -> None:
        self.lockstep.before_backward(loss.requires_grad)
        with noticing_lost_contact():
            super().backward(loss, divisor)
        if not loss.requires_grad:
            self.root.reset_iter_state()

    def reduce(self, parameters: list[Tensor], totals: Totals, step: Step) -> Totals:
        used = self._used.clone()
        self._make_up_missing_passes([parameter for parameter in parameters if not is_sharded(parameter)])
        self._used.zero_()
        self.runner.group.all_reduce(used)
        for parameter, uses in zip(self._sharded, used.tolist(), strict=True):
            if not uses:  # its gradient of zeros would let it decay, as it would not on a single replica
                parameter.grad = None
        return super().reduce(parameters, totals, step)

    def reduces_in_backward(self, parameter: Tensor) -> bool:
        return is_sharded(parameter)

    def clip(self, parameters: list[Tensor], max_norm: float | None) -> Tensor:
        runner = self.runner
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        counted = [local_shard(gradient) for gradient in gradients if is_sharded(gradient) or runner.group.is_leader]
        squares = torch.nn.utils.get_total_norm(counted).to(runner.device, runner.dtype).square().reshape(1)
        runner.group.all_reduce(squares)
        norm = squares[0].sqrt()
        if max_norm and gradients:
            foreach_mul_(list(map(local_shard, gradients)), (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def inference(self, calls_model: bool = True) -> AbstractContextManager[Any]:
        return self.lockstep.inference(calls_model)

    @contextmanager
    def gathering(self, parts: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The leader asks for each tensor as it comes to write it, and the others answer until it has done."""
        if any(map(is_sharded, tree_flatten(parts.get("replicas"))[0])):
            raise Failed("The state of a task or callback holds a sharded tensor. Keep its .full_tensor() instead.")
        group = self.runner.group
        tensors: list[DTensor] = []

        def fetch(index: int) -> Tensor:
            return tensors[group.broadcast(index)].full_tensor()

        def put_off(tensor: DTensor) -> LazyTensor:
            tensors.append(tensor.detach())  # type: ignore[arg-type]
            return LazyTensor(tensor.shape, tensor.dtype, partial(fetch, len(tensors) - 1))

        lazy_parts = tree_map_only(DTensor, put_off, parts)
        while not group.is_leader and (index := group.broadcast(None)) is not None:
            tensors[index].full_tensor()
        try:
            yield lazy_parts
        finally:
            if group.is_leader:
                group.broadcast(None)

    def shard(self, whole: Tensor) -> Tensor:
        if whole.ndim == 0:
            return whole
        # Copied, since a slice would keep the whole alive.
        return distribute_tensor(whole, self.mesh, [Shard(0)], src_data_rank=None).clone()

    def _compute_loss(self, batch: Batch) -> Any:
        with noticing_lost_contact():
            return self.root(partial(self.module, batch))

    def _make_up_missing_passes(self, unsharded: list[Tensor]) -> None:
        """Every replica must make as many passes as any other, since all take part in each gather."""
        without_gradient = [parameter for parameter in unsharded if parameter.grad is None]
        for _ in range(self.missing_passes):
            with self._filler() as batch, self.passing(batch, is_last=False):
                first, *others = (term.total for term in self._compute_loss(batch).values())
                self.backward(0 * sum(others, first), 1)
        for parameter in without_gradient:
            parameter.grad = None

    def _shard_unit(self, unit: Any) -> None:
        scalars = {parameter for parameter in unit.parameters() if parameter.ndim == 0}
        whole = [parameter for parameter in unit.parameters() if parameter.ndim and not is_sharded(parameter)]
        for parameter in whole:
            parameter.data = parameter.data.contiguous()
        fully_shard(unit, mesh=self.mesh, ignored_params=scalars)
        for parameter in whole:
            # Code that kept a reference to it now fails, where it would have gone on with weights that never train.
            parameter.data = parameter.data.new_empty(0)
        # A sum in place of torch's mean, since each loss is already divided by the count of the whole step.
        unit.set_gradient_divide_factor(1)
        unit.set_force_sum_reduction_for_comms(True)

    def _watch_gradients(self, units: list[Any]) -> None:
        """Hook the tensor that stands in for each parameter while it is gathered, which is the same one every time."""
        indices = {parameter: index for index, parameter in enumerate(self._sharded)}
        flags = self._used.numpy()
        for unit in units:
            sharded = list(unit.parameters())
            unit.unshard()
            for parameter, gathered in zip(sharded, unit.parameters(), strict=True):
                if gathered is not parameter and gathered.is_floating_point():
                    gathered.requires_grad_()  # so that it takes a hook; each gather sets this anew
                    gathered.register_post_accumulate_grad_hook(lambda _, at=indices[parameter]: flags.put(at, 1))
            unit.reshard()


class _Root(nn.Module):
    """The unit that holds what no block does. It takes a closure, so that torch leaves the batch alone."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


def _without_views(block: nn.Module, inputs: Any, output: Any) -> Any:
    """An in-place operation on a view, such as a linear layer's output, would drop the hook that gathers its block."""
    views = [leaf for leaf in tree_flatten(output)[0] if isinstance(leaf, Tensor) and is_trained_view(leaf)]
    if not views:
        return None
    return tree_map_only(Tensor, lambda tensor: tensor.clone() if is_trained_view(tensor) else tensor, output)
