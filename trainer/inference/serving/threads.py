"""How many threads the model gets, on cores that it shares with the network and the reading of requests."""

import time
from typing import Any

import torch

from trainer.inference.serving.batching import Stage
from trainer.processes import cores

_QUICK_SECONDS = 0.002  # for each request
_DECAY = 0.9  # of the batches before, in the mean


class SharingCores:
    """Wraps the stage that calls the model.

    Under a quick model the event loop is busy too. A thread that had to wait for its core would hold up all the others,
    so one core is left free.
    """

    def __init__(self, stage: Stage, threads: int) -> None:
        self.stage = stage
        self.all_threads, self.fewer_threads = threads, min(threads, max(1, cores() - 1))
        self.seconds = self.requests = 0.0

    def __call__(self, batch: list[Any]) -> list[Any]:
        began = time.perf_counter()
        answers = self.stage(batch)
        self.seconds = _DECAY * self.seconds + time.perf_counter() - began
        self.requests = _DECAY * self.requests + len(batch)
        threads = self.fewer_threads if self.seconds < _QUICK_SECONDS * self.requests else self.all_threads
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        return answers
