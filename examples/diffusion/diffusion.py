"""A small diffusion model of points on a ring. The samples have no target: the task makes its own from noise."""

import math

import torch
from torch import nn
from torch.nn import functional as F

import trainer


def ring(size, seed):
    """A dataset is anything with a length and an index, so a tensor will do."""
    angles = 2 * math.pi * torch.rand(size, generator=torch.Generator().manual_seed(seed))
    return 2 * torch.stack([angles.cos(), angles.sin()], dim=1)


def signal_and_noise(time):
    """The cosine schedule: how much of each a point holds at a time from 0 to 1."""
    angle = 0.98 * time * math.pi / 2
    return angle.cos(), angle.sin()


class Denoiser(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 2)
        )

    def forward(self, points, time):
        """The noise that the points are guessed to hold."""
        return self.layers(torch.cat([points, 4 * time - 2], dim=1))

    @torch.no_grad()
    def sample(self, count, steps=50):
        """Walk from pure noise back to the data, as DDIM does."""
        points = torch.randn(count, 2)
        for step in range(steps, 0, -1):
            time = torch.full((count, 1), step / steps)
            signal, noise = signal_and_noise(time)
            guess = self(points, time)
            clean = ((points - noise * guess) / signal).clamp(-3, 3)
            signal, noise = signal_and_noise(time - 1 / steps)
            points = signal * clean + noise * guess
        return points


class Denoising(trainer.Task):
    def compute_loss(self, model, batch):
        time = torch.rand(batch.size, 1, device=batch.input.device)
        added = torch.randn_like(batch.input)
        signal, noise = signal_and_noise(time)
        return F.mse_loss(model(signal * batch.input + noise * added, time), added)
