"""Image files as pixels in one frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer.data.encoders.encoder import Encoder
from trainer.data.loading.gathered import as_tensor, present
from trainer.data.readers import pictures
from trainer.data.readers.pictures import Framing
from trainer.schema import Field, Schema


@dataclass(frozen=True, kw_only=True)
class ImageEncoder(Encoder, Framing):
    kind = "images"

    @property
    def schema(self) -> Schema:
        shape = (self.channels, self.height, self.width)
        return Schema({"input": Field(("channel", "height", "width"), shape, "float32", divisor=255)}, self.target)

    def encode(self, raw: Sequence[str | Path]) -> Tensor:
        """The images in these files, as [images, channels, height, width] from 0 to 1."""
        groups = [pixels for pixels, _ in pictures.decode_all([str(path) for path in raw], self, workers=0)]
        return present(as_tensor(np.concatenate(groups)), self.schema.input, torch.float32)
