"""A script as people have it before they come to trainer."""

import torch
from torch import nn


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, ids):
        return ids * self.factor


doubled = Scale(2)


class Messages(torch.utils.data.Dataset):
    def __init__(self, size=40, transform=None):
        self.size, self.transform = size, transform or Scale(1)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"ids": self.transform(1 + torch.arange(1 + index % 7 + index % 11) % 4), "label": index % 2}


def pad(samples):
    ids = nn.utils.rnn.pad_sequence([each["ids"] for each in samples], batch_first=True)
    inputs = {"ids": ids, "lengths": (ids > 0).sum(1)}
    return inputs, torch.tensor([each["label"] for each in samples])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 1, padding_idx=0)

    def forward(self, ids, lengths, mask=None):
        assert mask is None
        return self.embed(ids).sum((1, 2)) / lengths


def hits(scores, labels):
    return ((scores > 0).long() == labels).float().mean()


class NotOfOne(nn.Linear):
    """Takes the trial batch and full ones, but not a last batch of one sample."""

    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)

    def forward(self, x):
        assert len(x) > 1
        return super().forward(x)


def graph(nodes=100):
    """One batch: the whole graph, with a label for a fifth of its nodes."""
    generator = torch.Generator().manual_seed(0)
    links = (torch.rand(nodes, nodes, generator=generator) < 0.05).float() + torch.eye(nodes)
    labels = torch.randint(3, (nodes,), generator=generator).where(torch.arange(nodes) < nodes // 5, -100)
    return [((torch.randn(nodes, 6, generator=generator), (links / links.sum(1, keepdim=True)).to_sparse()), labels)]


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, features, links):
        return links @ self.second((links @ self.first(features)).relu())
