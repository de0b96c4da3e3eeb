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
