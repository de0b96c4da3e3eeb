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
        depth, height, width = schema.input.image_shape()
        if min(stem, *channels, 1) < 1 or blocks < 0:
            raise ValueError("each size must be at least 1")
        self.dims = schema.input.dims
        # The stem's stride brings large images down to about 32 pixels, for which the stages are sized.
        stride = max(1, min(height, width) // 32)
        layers = [_unit(depth, stem, pool=True, stride=stride)]
        for before, after in zip((stem, *channels), channels, strict=False):
            layers += [_unit(before, after, pool=True), *(_Residual(after) for _ in range(blocks))]
        self.backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear((stem, *channels)[-1], out_features))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(channels_first(images, self.dims)))


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = _unit(channels, channels)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.branch(maps)


def _unit(before: int, after: int, pool: bool = False, stride: int = 1) -> nn.Module:
    kernel = max(3, stride + 1 | 1)
    convolution = nn.Conv2d(before, after, kernel, stride, padding=kernel // 2, bias=False)
    pooling = nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity()
    return nn.Sequential(convolution, pooling, nn.BatchNorm2d(after), nn.ReLU())
