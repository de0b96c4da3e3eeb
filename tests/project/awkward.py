"""Datasets that a hand-written loop reads without trouble, but that are easy to get wrong."""

import os
import random
import sqlite3
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import trainer

SHARED = np.random.default_rng(0)


def note(name, text):
    with open(name, "a") as file:
        print(text, file=file)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Records(Dataset):
    """Keeps one handle, opened on first use or at once. A sample's first feature is what the file holds for it."""

    def __init__(self, kind, eager=False):
        self.kind, self.handle = kind, None
        if eager:
            self.open()

    def open(self):
        openers = {"bin": lambda path: open(path, "rb", buffering=64), "zip": zipfile.ZipFile, "db": sqlite3.connect}  # noqa: SIM115
        self.handle = openers[self.kind](f"records.{self.kind}")
        note("opened.txt", os.getpid())

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if self.handle is None:
            self.open()
        if self.kind == "bin":
            self.handle.seek(100 * index)
            time.sleep(0.001)
            value = int(self.handle.read(100))
        elif self.kind == "zip":
            value = int(self.handle.read(str(index)))
        else:
            (value,) = self.handle.execute("select value from records where value = ?", [index]).fetchone()
        assert value == index
        return torch.tensor([value, 1.0]), index % 3


class Jitter:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self):
        return torch.rand((), generator=self.generator).item()


class Drawing(Dataset):
    """A sample's first feature is a draw from a generator that is kept as `kind` says."""

    def __init__(self, kind):
        self.kind, self.lazy = kind, None
        legacy = np.random.RandomState(0)
        self.draw = {"python": random.Random(0).random, "closure": lambda: legacy.rand(), "unseeded": None}.get(kind)
        self.transforms = {"train": [Jitter()]}
        self.unseeded = np.random.default_rng()

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if self.kind == "lazy":
            self.lazy = self.lazy or np.random.default_rng(0)
            value = self.lazy.random()
        elif self.kind == "transform":
            value = self.transforms["train"][0]()
        elif self.kind == "module":
            value = SHARED.random()
        else:
            value = self.draw() if self.draw else self.unseeded.random()
        return torch.tensor([value, 1.0]), index % 3


class DrawingStream(IterableDataset):
    def __iter__(self):
        for index in range(24):
            yield torch.tensor([SHARED.random(), 1.0]), index % 3


class Counting(Dataset):
    """A sample's first feature is the number of samples that were read before it."""

    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([self.reads - 1.0, 1.0]), index % 3


class Pooled(Counting):
    def __init__(self):
        self.pool = ThreadPoolExecutor(1)
        self.pool.submit(int).result()

    def __getitem__(self, index):
        return torch.tensor([self.pool.submit(float, index).result(), 1.0]), index % 3


class Homebound(Counting):
    def __init__(self):
        self.pid = os.getpid()

    def __getitem__(self, index):
        assert os.getpid() == self.pid
        return torch.tensor([index, 1.0]), index % 3


class Paced(Dataset):
    """A sample's first feature is the process that read it."""

    def __init__(self, size, pause=0.0):
        self.size, self.pause = size, pause

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.pause or index == 0:
            time.sleep(self.pause or 0.1)
        return torch.tensor([os.getpid(), 1.0]), index % 3


class Hanging(Counting):
    def __getitem__(self, index):
        while index == 7 and os.path.exists("hang"):
            time.sleep(0.02)  # the line that hangs
        return torch.ones(2), index % 3


class Folder(Dataset):
    def __init__(self, root, in_memory=False):
        self.files = sorted(Path(root).glob("*/*.npy"))
        self.loaded = [np.load(path) for path in self.files] if in_memory else None

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return (self.loaded[index] if self.loaded else np.load(self.files[index])), index % 3


class Rewriting(torch.nn.Linear):
    """Stands in for another program, which writes $REWRITE again during training, times $FACTOR."""

    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.register_buffer("step", torch.tensor(0))

    def forward(self, x):
        self.step += self.training
        if self.step == 9 and "REWRITE" in os.environ:
            path = os.environ.pop("REWRITE")
            np.save(path, np.load(path) * np.float32(os.environ.get("FACTOR", -1)))
        return super().forward(x)


def numbered(start, stop):
    numbers = torch.arange(start, stop)
    return torch.stack([numbers, numbers % 3], 1).float(), numbers % 3


def ready(kind="list"):
    """Batches of 1 to 6 samples, 21 in all."""
    batches = [numbered(size * (size - 1) // 2, size * (size + 1) // 2) for size in range(1, 7)]
    if kind == "loader":
        return DataLoader(TensorDataset(*numbered(0, 21)), batch_size=4, shuffle=True)
    return [(x.numpy(), y.numpy()) for x, y in batches] if kind == "numpy" else batches


def graphs():
    """Batches of twelve graphs: features for each node, edges, the graph of each node, and a label for each graph."""
    return [
        (noise(nodes, 2), torch.arange(nodes).roll(1).repeat(2, 1), torch.arange(nodes) % 12, torch.arange(12) % 3)
        for nodes in (30, 41, 52)
    ]


class GraphNet(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 3)

    def forward(self, nodes, edges, graph):
        nodes = super().forward(nodes.index_add(0, edges[0], nodes[edges[1]]))
        return nodes.new_zeros(12, 3).index_add(0, graph, nodes)


def labelled(labels):
    return TensorDataset(noise(len(labels), 2), torch.as_tensor(labels))


def many_labels(first=0):
    return labelled(first + torch.arange(300) % 100)


def with_ignored():
    return labelled(np.array([0, 1, 2, 255] * 6, np.uint8))


def lopsided():
    dataset = labelled([0] * 15 + [1] * 4 + [2])
    dataset.importance = np.arange(20.0)
    return dataset


def unlabelled(kind):
    points = noise(20, 2)
    forms = {"tensor": list(points), "array": list(points.numpy()), "tuple": TensorDataset(points)}
    return forms.get(kind) or [
        {"points": point, "steps": torch.ones(1 + index % 3)} for index, point in enumerate(points)
    ]


def sparse():
    return [(x.to_sparse(), y) for x, y in lopsided()]


class Keyed(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, points, steps=None, steps_mask=None):
        assert steps is None or torch.equal(steps.bool(), steps_mask)
        return super().forward(points)


class Shrink(trainer.Task):
    def loss(self, output, batch):
        assert batch.target is None
        return functional.mse_loss(output, torch.zeros_like(output)) * batch.size, batch.size
