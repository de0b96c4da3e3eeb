"""A hand-written loop under torch's own wrapper: `peer_wrappers.py ddp|fsdp REPLICAS WIDTH DEPTH BATCH STEPS`."""

import os
import sys

import digits
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from wrapped_nets import ResidualMlp

strategy, (replicas, width, depth, batch_size, steps) = sys.argv[1], map(int, sys.argv[2:])


def wrap(model):
    if strategy == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    from torch.distributed.fsdp import fully_shard

    for block in model.blocks:
        fully_shard(block)
    return fully_shard(model)


def train(rank):
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // replicas))
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo", store=dist.FileStore("out/store", replicas), rank=rank, world_size=replicas)
    torch.manual_seed(0)
    x, y = digits.tensors("val")
    model = wrap(ResidualMlp(784, 10, width, depth))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for _ in range(steps):
        rows = torch.randint(len(x), (batch_size,)).chunk(replicas)[rank]
        optimizer.zero_grad()
        cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    if strategy == "fsdp":
        from torch.distributed import checkpoint

        checkpoint.save(state, checkpoint_id="out/checkpoint")
    elif rank == 0:
        torch.save(state, "out/checkpoint.pt")
    dist.destroy_process_group()


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.multiprocessing.start_processes(train, nprocs=replicas, start_method="fork")
