"""Datasets as users write them. A sample's first feature is its number."""

import os
import random
import signal
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Dataset, IterableDataset, get_worker_info


def point(index):
    return torch.tensor([index, index % 3, index % 5, 1.0]), index % 3


class Points(Dataset):
    def __init__(self, size=37, noisy=False, trouble=None, pause=0.0):
        self.size, self.noisy, self.trouble, self.pause = size, noisy, trouble, pause

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        x, y = point(index)
        if self.pause:
            time.sleep(self.pause)
        if self.noisy:
            x[0] = (random.random() + np.random.rand() + torch.rand(())) / 3
        if index == 301 and self.trouble == "raise":
            raise OSError("unreadable sample")
        if index == 301 and self.trouble == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        return (x[:3] if index == 301 and self.trouble == "short" else x), y


class Stream(IterableDataset):
    """Shards itself by whatever workers and ranks it can see; `lopsided` gives the first shard nearly everything."""

    def __init__(self, size=37, noisy=False, lopsided=False):
        self.size, self.noisy, self.lopsided = size, noisy, lopsided
        self.rank, self.ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    def indices(self):
        assert self.ranks == (dist.get_world_size() if dist.is_initialized() else 1)
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        shard, shards = self.rank * workers + worker, self.ranks * workers
        owner = (lambda index: int(index < 2) % shards) if self.lopsided else (lambda index: index % shards)
        return [index for index in range(self.size) if owner(index) == shard]

    def __iter__(self):
        for index in self.indices():
            x, y = point(index)
            yield x + (random.random() + torch.rand(4)) * self.noisy, y


class SeekingStream(Stream):
    position = 0

    def __iter__(self):
        for index in self.indices()[self.position :]:
            with open("reads.txt", "a") as file:
                print(index, file=file)
            self.position += 1
            yield point(index)

    def state_dict(self):
        return {"position": self.position, "extras": (np.arange(2), {1: b"x"})}

    def load_state_dict(self, state):
        self.position = state["position"]


class Sentences(Dataset):
    def __init__(self, size=37, pooled=False):
        self.size, self.pooled = size, pooled

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        tokens = [(index + step) % 10 for step in range(1 + index * 7 % 11)]
        return {"tokens": tokens}, index % 3 if self.pooled else torch.tensor(tokens) % 3


class Pairs(Points):
    def __init__(self, named=False):
        super().__init__()
        self.named = named

    def __getitem__(self, index):
        left, right = np.full(3, index / 37), np.arange(5.0) * (index % 3)
        return ({"right": right, "left": left} if self.named else (left, right)), "abc"[index % 3]


def doubling_collate(samples):
    inputs, targets = torch.utils.data.default_collate(samples)
    return inputs * 2, targets


class Unruly(Points):
    def __len__(self):
        return int(os.environ.get("SIZE", self.size))

    def __getitem__(self, index):
        return np.random.default_rng().normal(size=4), index % 3
