"""The user-written models, and the dataset, that every side trains."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def wide_mlp():
    hidden = [layer for _ in range(2) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 2048), nn.ReLU(), *hidden, nn.Linear(2048, 10))


def vgg():
    layers = []
    for inputs, width in ((1, 32), (32, 64), (64, 128)):
        for channels in (inputs, width):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 3 * 3, 10))


class RowReader(nn.Module):
    """Reads an image row by row, with whatever sequence model it is given."""

    def __init__(self, body, width):
        super().__init__()
        self.embed, self.body, self.head = nn.Linear(28, width), body, nn.Linear(width, 10)
        self.positions = nn.Parameter(torch.zeros(28, width))

    def forward(self, images):
        states = self.body(self.embed(images[:, 0]) + self.positions)
        return self.head((states[0] if isinstance(states, tuple) else states).mean(1))


def transformer():
    return RowReader(nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 2), 256)


def gru():
    return RowReader(nn.GRU(256, 256, num_layers=2, batch_first=True), 256)


class Mixer(nn.Module):
    """A block of ConvNeXt: a depthwise convolution, then an MLP at each pixel."""

    def __init__(self, width):
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 5, padding=2, groups=width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        return x + self.mlp(self.spatial(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def convnext():
    blocks = [Mixer(128) for _ in range(3)]
    return nn.Sequential(nn.Conv2d(1, 128, 4, 4), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def small_mlp(in_features, out_features):
    return nn.Sequential(nn.Linear(in_features, 32), nn.ReLU(), nn.Linear(32, out_features))


def small_cnn(num_classes):
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, num_classes)),
    )


class Bag(nn.Module):
    """The mean of a document's token vectors."""

    def __init__(self, vocab_size, out_features):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, 16), nn.Linear(16, out_features)

    def forward(self, tokens, mask):
        return self.head((self.embed(tokens) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def bigram(vocab_size):
    return nn.Embedding(vocab_size, vocab_size)


def flat_mlp(in_features, out_features):
    return nn.Sequential(nn.Flatten(), *small_mlp(in_features, out_features))


def large_mlp(in_features, out_features, megabytes):
    width = round((megabytes * 1e6 / 4 / 5) ** 0.5)
    hidden = [layer for _ in range(5) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(in_features, width), *hidden, nn.Linear(width, out_features))


class Samples(Dataset):
    def __init__(self, path):
        arrays = np.load(path)
        self.x, self.y = arrays["x"], arrays["y"]

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] * 0.5, int(self.y[index])
