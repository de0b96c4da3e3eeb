"""Windows over a series as standardised values."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.encoders.encoder import Encoder
from trainer.data.readers.table.columns import Column
from trainer.data.readers.table.layout import Headerless
from trainer.schema import Field, Schema


@dataclass(frozen=True, kw_only=True)
class SeriesEncoder(Encoder):
    kind = "series"

    input: Field  # the context: its length, its columns, and their means and scales
    times: list[str]  # the columns that add up to a row's time; none if the rows' order is all there is
    columns: list[Column]  # how the times and inputs were spelt
    headerless: Headerless | None = None

    @property
    def schema(self) -> Schema:
        return Schema({"input": self.input}, self.target)

    def encode(self, raw: NDArray[np.float32]) -> Tensor:
        """Windows of [windows, context, columns], standardised. What was never measured counts as the mean."""
        mean, scale = torch.tensor(self.input.mean), torch.tensor(self.input.scale)
        return torch.from_numpy(raw).sub(mean).div_(scale).nan_to_num_()
