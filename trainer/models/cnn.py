from torch import Tensor, nn

from trainer.models.image_layout import channels_first
from trainer.schema import Schema


class Cnn(nn.Module):
    """Blocks of convolution, pooling and batch norm, then one hidden layer.

    With `strided_stem`, the first convolution is 5x5 and halves the image itself, which is faster than pooling.
    """

    def __init__(
        self,
        schema: Schema,
        out_features: int,
        channels: tuple[int, ...] = (16, 32, 64),
        hidden: int = 128,
        dropout: float = 0.0,
        strided_stem: bool = False,
    ) -> None:
        super().__init__()
        in_channels, *sizes = schema.input.image_shape()
        if min(*channels, hidden, 1) < 1:
            raise ValueError("each size must be at least 1")
        self.dims = schema.input.dims
        blocks: list[nn.Module] = []
        for out_channels in channels:
            pooling: nn.Module = nn.Identity()
            if strided_stem and not blocks:
                convolution = nn.Conv2d(in_channels, out_channels, 5, stride=2, padding=2, bias=False)
                sizes = [(size + 1) // 2 for size in sizes]
            else:
                convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
                if min(sizes) > 1:
                    pooling = nn.MaxPool2d(2)
                    sizes = [size // 2 for size in sizes]
            # Pooling comes first, so that the norm and the activation see a quarter of the values.
            blocks += [convolution, pooling, nn.BatchNorm2d(out_channels), nn.ReLU()]
            in_channels = out_channels
        if min(sizes) > 4:  # large images would otherwise need a huge hidden layer
            blocks.append(nn.AdaptiveAvgPool2d(4))
            sizes = [4, 4]
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(in_channels * sizes[0] * sizes[1], hidden, bias=False),
            nn.BatchNorm1d(hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(hidden, out_features),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(channels_first(images, self.dims)))
