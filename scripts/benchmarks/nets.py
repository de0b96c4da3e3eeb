"""The user-written models, and the dataset, that every side trains."""

import numpy as np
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
