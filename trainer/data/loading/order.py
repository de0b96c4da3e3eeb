"""The order in which an epoch visits a split, as a function of the seed and the epoch alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainer.data.batch import shares
from trainer.data.source import Epoch
from trainer.seeding import derive

Rows = NDArray[np.integer]

# Large data is shuffled in two levels: blocks of neighbouring rows, then the rows within a window of blocks. Reads stay
# near each other on disk, and a thousand blocks mix well even if the file is sorted by label.
_BLOCKS_PER_WINDOW = 1_024
_WINDOW_BYTES, _WINDOW_ROWS = 128 << 20, 1 << 20


@dataclass(frozen=True)
class Keys:
    """One step's samples, before any is loaded."""

    everyones: Rows  # places within the split, over all replicas
    share: slice  # this replica's part of them
    sizes: list[int]
    position: int  # of the batch within the epoch
    last: bool

    @property
    def own(self) -> Rows:
        return self.everyones[self.share]


def keys_in_order(size: int, epoch: Epoch, row_bytes: int = 1) -> Iterator[Keys]:
    position, pending = epoch.position, np.empty(0, np.int64)
    for window in _windows(size, epoch, row_bytes):
        pending = np.concatenate([pending, window])
        while len(pending) >= epoch.batch_size or 0 < len(pending) == size - position:
            places, pending = pending[: epoch.batch_size], pending[epoch.batch_size :]
            ranges = shares(len(places), epoch.replicas.size)
            sizes = [stop - start for start, stop in ranges]
            yield Keys(places, slice(*ranges[epoch.replicas.rank]), sizes, position, position + len(places) == size)
            position += len(places)


def _windows(size: int, epoch: Epoch, row_bytes: int) -> Iterator[Rows]:
    """The epoch's order from its position on, a window at a time. Earlier windows are skipped, not drawn."""
    if not epoch.training:
        for start in range(epoch.position, size, _WINDOW_ROWS):
            yield np.arange(start, min(start + _WINDOW_ROWS, size))
        return
    block = max(1, min(_WINDOW_ROWS, _WINDOW_BYTES // row_bytes) // _BLOCKS_PER_WINDOW)
    starts = block * np.random.default_rng(derive(epoch.seed, "blocks", epoch.number)).permutation(-(-size // block))
    skip = epoch.position
    for number, group in enumerate(np.array_split(starts, -(-len(starts) // _BLOCKS_PER_WINDOW))):
        length = int(np.minimum(block, size - group).sum())
        if skip < length:
            places = (np.sort(group)[:, None] + np.arange(block)).ravel()
            generator = np.random.default_rng(derive(epoch.seed, "order", epoch.number, number))
            yield generator.permutation(places[places < size])[skip:]
        skip = max(0, skip - length)
