"""Image augmentation on whole batches, on whatever device they lie."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trainer.config.settings import Fraction

DRAWS = 12  # uniform numbers that each image needs


@dataclass
class Augment:
    """Each amount is off at 0."""

    flip: bool = False  # Mirror half the images, left to right.
    shift: Fraction = 0.0  # Move by whole pixels, up to this share of the side.
    crop: Fraction = 0.0  # Cut away up to this share of the area, and stretch the rest to fit.
    jitter: Fraction = 0.0  # Change brightness, contrast and saturation, each by up to this share.
    cutout: Fraction = 0.0  # Grey a square with this share of the side.
    mixup: Fraction = 0.0  # Blend in up to this share of another image and its label.

    @property
    def augments(self) -> bool:
        return bool(self.flip or self.shift or self.crop or self.jitter or self.cutout or self.mixup)

    def mix(
        self, images: Tensor, labels: Tensor, others: Tensor, their_labels: Tensor, draws: Tensor, classes: int | None
    ) -> tuple[Tensor, Tensor]:
        share = self.mixup * draws[:, 11]
        if classes:
            labels, their_labels = functional.one_hot(torch.stack([labels, their_labels]), classes).to(images.dtype)
        blended = labels.lerp(their_labels, share.view(-1, *[1] * (labels.ndim - 1)))
        return images.lerp(others, share.view(-1, 1, 1, 1)), blended

    def transform(self, images: Tensor, draws: Tensor) -> Tensor:
        """Images [N, C, H, W] from 0 to 1, and draws [N, DRAWS] from 0 to 1."""
        if self.flip or self.shift or self.crop:
            images = self._move(images, draws)
        if self.jitter:
            brightness, contrast, saturation = (1 + self.jitter * (2 * draws[:, 6:9] - 1)).T[..., None, None, None]
            grey = images.mean(1, keepdim=True)
            # The three changes, multiplied out, so that the full images are passed over once.
            level = grey.mean((2, 3), keepdim=True)
            offset = brightness * (contrast * (1 - saturation) * grey + (1 - contrast) * level)
            images = torch.addcmul(offset, images, brightness * contrast * saturation).clamp_(0, 1)
        if self.cutout:
            rows, columns = (
                (_centres(images, axis) - (2 * draws[:, 7 + axis, None] - 1)).abs() < self.cutout for axis in (2, 3)
            )
            images = images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0.5)
        return images

    def _move(self, images: Tensor, draws: Tensor) -> Tensor:
        """Crop, shift and flip as one resampling."""
        zoom = (1 - self.crop * draws[:, :1]).sqrt()
        along = []
        for axis, (shift, place) in ((2, (1, 2)), (3, (3, 4))):
            size, most = images.shape[axis], round(self.shift * images.shape[axis])
            pixels = (draws[:, shift, None] * (2 * most + 1)).floor() - most
            window = (1 - zoom) * (2 * draws[:, place, None] - 1)
            along.append(zoom * _centres(images, axis) + window + 2 * pixels / size)
        y, x = along
        x = torch.where(draws[:, 5:6] < 0.5, -x, x) if self.flip else x
        grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
        mode = "bilinear" if self.crop else "nearest"
        return functional.grid_sample(images, grid, mode, padding_mode="reflection", align_corners=False)


def _centres(images: Tensor, axis: int) -> Tensor:
    """Where each pixel lies along an axis that runs from -1 to 1."""
    size = images.shape[axis]
    return (2 * torch.arange(size, device=images.device, dtype=images.dtype) + 1) / size - 1
