"""A split that is some rows of data in which any row can be read."""

import copy
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.loading.order import Rows
from trainer.data.source import Split
from trainer.errors import Refused


class RowSplit(Split):
    rows: Rows  # sorted
    weights: NDArray[Any] | None = None  # of each row of the data, not only of `rows`; set on the training split

    def part(self, rows: Rows) -> Self:
        """The same data, with other rows."""
        part = copy.copy(self)
        part.rows = rows
        part.size = None if self.size is None else len(rows)
        return part

    def weights_of(self, rows: Rows, dtype: torch.dtype) -> Tensor | None:
        if self.weights is None or not len(rows):
            return None
        return torch.from_numpy(self.weights[rows].astype(np.float64)).to(dtype)


def checked_weights(weights: Any, where: str, count: int | None = None) -> NDArray[Any]:
    """The weights as a flat array, if they are `count` numbers that can weigh a mean."""
    array = np.asarray(weights)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.dtype.kind not in "fiub" or array.ndim != 1 or count not in (None, len(array)):
        samples = "each sample" if count is None else f"each of the {count:,} samples"
        found = f"{array.dtype} {list(array.shape)}"
        raise Refused(f"data.weights: expected one number for {samples}, but {where} is {found}.")
    if len(wrong := np.flatnonzero(~np.isfinite(array) | (array < 0))):
        raise Refused(f"data.weights: {where} holds {array[wrong[0]]} in row {wrong[0]}. A weight is 0 or more.")
    if not array.any():
        raise Refused(f"data.weights: {where} is 0 throughout.")
    return array
