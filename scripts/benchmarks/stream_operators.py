"""The stream operators, called from Python, each beside what a plain script would use.

Each figure is the median of five runs, taken in turn. Words on the command line choose the rows that have them.
"""

import hashlib
import itertools
import multiprocessing
import random
import statistics
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.utils.data import DataLoader

from trainer.data.streams import buffered_collate, interleave, pmap, prefetch, shuffle

NUMBERS, BLOBS = range(300_000), [bytes(300_000)] * 2_000
ARRAYS = [(np.zeros(32, np.float32), index % 3) for index in range(100_000)]
TENSORS = [(torch.zeros(32), index % 3) for index in range(100_000)]


def without_gil(blob):
    return hashlib.sha512(blob).digest()


def with_gil(_):
    return sum(range(20_000))


def used(batch):
    return batch[0].relu().sum()


def on_threads(function, items):
    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(function, items)


def on_processes(function, items):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        yield from pool.imap(function, items)


def shuffled(items):
    random.shuffle(items := list(items))
    return items


def in_turn(shards):
    return (item for turn in itertools.zip_longest(*shards) for item in turn if item is not None)


ROWS = {
    "pmap, threads; ThreadPoolExecutor": (lambda: pmap(without_gil, BLOBS, 2), lambda: on_threads(without_gil, BLOBS)),
    "pmap, processes; Pool.imap": (
        lambda: pmap(with_gil, range(2_000), 2, processes=True),
        lambda: on_processes(with_gil, range(2_000)),
    ),
    "prefetch; two stages inline": (
        lambda: map(without_gil, prefetch(blob for blob in BLOBS if without_gil(blob))),
        lambda: map(without_gil, (blob for blob in BLOBS if without_gil(blob))),
    ),
    "buffered_collate, arrays; DataLoader": (lambda: buffered_collate(ARRAYS, 64), lambda: DataLoader(ARRAYS, 64)),
    "buffered_collate, tensors; DataLoader": (lambda: buffered_collate(TENSORS, 64), lambda: DataLoader(TENSORS, 64)),
    "buffered_collate, tensors that are used; DataLoader": (
        lambda: map(used, buffered_collate(TENSORS, 64)),
        lambda: map(used, DataLoader(TENSORS, 64)),
    ),
    "shuffle; random.shuffle": (lambda: shuffle(NUMBERS, 1_000, 0), lambda: shuffled(NUMBERS)),
    "interleave; zip_longest": (lambda: interleave([NUMBERS] * 8), lambda: in_turn([NUMBERS] * 8)),
}


def seconds(make):
    began = time.perf_counter()
    deque(make(), maxlen=0)
    return time.perf_counter() - began


if __name__ == "__main__":
    for name, sides in ROWS.items():
        if all(word in name for word in sys.argv[1:]):
            rounds = [[seconds(side) for side in sides] for _ in range(5)]
            ours, plain = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name:52} {ours:6.3f} s {plain / ours:5.2f}x", flush=True)
