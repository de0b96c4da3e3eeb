from itertools import pairwise

from torch import Tensor, nn

from trainer.models.image_layout import channels_first
from trainer.schema import Schema


class ResNet(nn.Module):
    """Stages that each halve the image and then refine it with residual blocks. It takes images of any size."""

    def __init__(
        self,
        schema: Schema,
        out_features: int,
        stem: int = 24,
        channels: tuple[int, ...] = (64, 128),
        blocks: int = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        in_channels, height, width = schema.input.image_shape()
        if min(stem, *channels, 1) < 1 or blocks < 0:
            raise ValueError("each size must be at least 1")
        self.dims = schema.input.dims
        # The stem's stride brings large images down to about 32 pixels, for which the stages are sized.
        stride = max(1, min(height, width) // 32)
        layers = [_conv_block(in_channels, stem, pool=True, stride=stride)]
        widths = (stem, *channels)
        for narrower, wider in pairwise(widths):
            layers.append(_conv_block(narrower, wider, pool=True))
            layers.extend(_ResidualBlock(wider) for _ in range(blocks))
        self.backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(widths[-1], out_features))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(channels_first(images, self.dims)))


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = _conv_block(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.branch(features)


def _conv_block(in_channels: int, out_channels: int, pool: bool = False, stride: int = 1) -> nn.Module:
    """A convolution, pooling if asked for, batch norm and ReLU."""
    kernel = max(3, stride + 1 + stride % 2)  # odd, and wider than the stride, so that no pixel is skipped
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, padding=kernel // 2, bias=False)
    pooling = nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity()
    return nn.Sequential(convolution, pooling, nn.BatchNorm2d(out_channels), nn.ReLU())
