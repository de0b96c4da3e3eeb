"""Models made of repeated blocks, with the habits that make them hard to spread over replicas."""

import os
import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainer


class Block(nn.Module):
    def __init__(self, width, norm, dropout):
        super().__init__()
        self.inner, self.outer = nn.Linear(width, 5), nn.Linear(5, width)
        self.norm = nn.BatchNorm1d(5) if norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        if self.training and "CALLS" in os.environ:
            with open(os.environ["CALLS"], "a") as file:
                file.write(".")
        jitter = random.uniform(0.5, 1.5) if self.training and self.dropout.p else 1
        return x + self.outer(self.dropout((jitter * self.norm(self.inner(x))).tanh()))


class Stack(nn.Module):
    """Seven features wide, which no number of replicas divides, with a scalar and two layers that are seldom used."""

    def __init__(self, in_features, out_features, norm=False, dropout=0.0, habit=None):
        super().__init__()
        self.habit = habit
        self.stem = nn.Linear(in_features, 7)
        self.blocks = nn.ModuleList(Block(7, norm, dropout) for _ in range(3))
        self.head = nn.Linear(7, out_features)
        self.never, self.rarely = nn.Linear(2, 2), nn.Linear(in_features, out_features)
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, x):
        self.passes += self.training
        if self.habit == "clamps":
            self.head.weight.data.clamp_(-1, 1)
        if self.habit == "runs_short" and len(x) > 5 and not self.training and os.environ["RANK"] == "1":
            self.blocks[1](torch.zeros(1, 7))
            raise torch.OutOfMemoryError
        states = self.stem(x)
        for number, block in enumerate(self.blocks):
            states = self.through(number, block, states, x)
        rare = x[:, 0] > 3
        return self.head(states) * self.temperature + (self.rarely(x) * rare[:, None] if rare.any() else 0)

    def through(self, number, block, states, x):
        if self.habit == "routes":
            chosen = x[:, number] > 1.5
            return torch.where(chosen[:, None], block(states), states) if chosen.any() else states
        if self.habit == "strays" and self.passes == 30 and number == 1 and os.environ["RANK"] == "1":
            return states
        if self.habit == "peeks":
            states = states + self.blocks[0].outer.bias
        if self.habit == "checkpoints" and self.training:
            return checkpoint(block, states, use_reentrant=True)
        return block(states)


def in_place(in_features, out_features):
    """On three dimensions, a linear layer gives a view, which the ReLU then changes."""
    layers = [nn.Unflatten(1, (1, in_features)), nn.Linear(in_features, 6), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Linear(6, out_features), nn.Flatten())


class TwoTerms(trainer.Task):
    """Terms with counts of their own, a parameter of the task's, and a part of the model called on its own."""

    def __init__(self):
        self.offset = nn.Parameter(torch.zeros(3))

    def compute_loss(self, model, batch):
        first = batch.target == 0
        features = model.blocks[0](model.stem(batch.input))
        return {
            "fit": nn.functional.cross_entropy(model(batch.input) + self.offset, batch.target),
            "size": ((features.square().mean(1) * first).sum(), first.sum()),
        }


class Squared(trainer.Task):
    def loss(self, output, batch):
        return (output - batch.target).square().mean()


class Sampler(trainer.Callback):
    """Calls the model on one replica only, and unfreezes the stem on the way."""

    def after_step(self, run):
        if run.step == 2:
            run.model.stem.requires_grad_(True)
        if run.is_leader and run.step % 2:
            with torch.no_grad():
                run.log("probe", run.model.eval()(torch.ones(2, 8)).sum())


class NormAndRelu(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


def with_own_norm(in_features, out_features):
    return nn.Sequential(nn.Linear(in_features, 6), NormAndRelu(6), nn.Linear(6, out_features))


def norm_first(in_features, out_features):
    return nn.Sequential(nn.BatchNorm1d(in_features), nn.Linear(in_features, out_features))


class Careless(nn.Module):
    """Makes a tensor on the host unless it is `careful`, and notes whether torch insists on deterministic kernels."""

    def __init__(self, in_features, out_features, careful=False, puts=False):
        super().__init__()
        self.linear, self.careful, self.puts = nn.Linear(in_features, out_features), careful, puts

    def forward(self, x):
        with open("mode.txt", "w") as file:
            file.write(("default", "warn", "error")[torch.get_deterministic_debug_mode()])
        offset = torch.ones(8, device=x.device if self.careful else None)
        if self.puts:  # which has no deterministic kernel on any device
            offset.put_(torch.arange(1, device=x.device), x[0, :1] * 0)
        return self.linear(x + offset)
