from torch import Tensor, nn

from trainer.models.image_layout import channels_first
from trainer.schema import Schema


class Cnn(nn.Module):
    """Blocks of convolution, pooling and batch norm, then one hidden layer."""

    def __init__(
        self,
        schema: Schema,
        out_features: int,
        channels: tuple[int, ...] = (16, 32, 64),
        hidden: int = 128,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        depth, *sizes = schema.input.image_shape()
        if min(*channels, hidden, 1) < 1:
            raise ValueError("each size must be at least 1")
        self.dims = schema.input.dims
        blocks: list[nn.Module] = []
        for width in channels:
            # Pooling comes first, so that the norm and the activation see a quarter of the values.
            pool = nn.MaxPool2d(2) if min(sizes) > 1 else nn.Identity()
            blocks += [nn.Conv2d(depth, width, 3, padding=1, bias=False), pool, nn.BatchNorm2d(width), nn.ReLU()]
            depth, sizes = width, [size // 2 for size in sizes] if min(sizes) > 1 else sizes
        if min(sizes) > 4:  # large images would otherwise need a huge hidden layer
            blocks.append(nn.AdaptiveAvgPool2d(4))
            sizes = [4, 4]
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(depth * sizes[0] * sizes[1], hidden, bias=False),
            nn.BatchNorm1d(hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(hidden, out_features),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(channels_first(images, self.dims)))
