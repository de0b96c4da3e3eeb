"""Image files as pixels in one frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from trainer.data.encoders.encoder import Encoder
from trainer.data.loading.gathered import as_tensor, present
from trainer.data.readers import pictures
from trainer.data.readers.deep_pictures import Pixels, Scale
from trainer.data.readers.pictures import Framing
from trainer.schema import Field, Schema


@dataclass(frozen=True, kw_only=True)
class ImageEncoder(Encoder, Framing):
    kind = "images"

    scale: Scale | None = None  # where the training images have more than 8 bits
    column: str | None = None  # the heading of the paths, where a table listed them

    @property
    def schema(self) -> Schema:
        shape, divisor = (self.channels, self.height, self.width), 1 if self.scale else 255
        return Schema({"input": Field(("channel", "height", "width"), shape, "float32", divisor=divisor)}, self.target)

    def encode(self, raw: Sequence[bytes]) -> Tensor:
        """From the content of each image's file, [images, channels, height, width] from 0 to 1."""
        return self.stack([self.pixels(content, f"image {row + 1}") for row, content in enumerate(raw)])

    def pixels(self, content: bytes, name: str) -> NDArray[Any]:
        """One image in the frame, from the content of its file."""
        return pictures.decode(content, name, self, self.scale)

    def stack(self, images: Sequence[NDArray[Any]]) -> Tensor:
        """The model's input, from the `pixels` of each image."""
        return present(as_tensor(np.stack(images).transpose(0, 3, 1, 2)), self.schema.input, torch.float32)

    def rescale(self, images: ArrayLike) -> ArrayLike:
        """An array of pixel values as their files hold them, on the scale that deep images were trained on."""
        if not self.scale:
            return images
        values = np.asarray(images)
        white = np.iinfo(values.dtype).max if values.dtype in (np.uint8, np.uint16) else None
        return self.scale.apply(Pixels(values.astype(np.float32), white))
