"""A model of repeated blocks, for the strategies to wrap."""

from torch import nn


class Block(nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        self.norm = nn.BatchNorm1d(width) if norm else nn.LayerNorm(width)
        self.inner, self.outer = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.outer(self.inner(self.norm(x)).tanh())


class ResidualMlp(nn.Module):
    def __init__(self, in_features, out_features, width, depth, norm=False):
        super().__init__()
        self.stem = nn.Sequential(nn.Flatten(), nn.Linear(in_features, width))
        self.blocks = nn.Sequential(*(Block(width, norm) for _ in range(depth)))
        self.head = nn.Linear(width, out_features)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))
