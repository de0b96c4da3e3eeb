import math

import torch
from torch.utils.data import TensorDataset


class Spirals(TensorDataset):
    """Noisy points on spirals that wind once round the origin. No straight line parts the arms."""

    def __init__(self, points, arms, seed):
        generator = torch.Generator().manual_seed(seed)
        arm = torch.arange(points) % arms
        radius = 0.2 + 1.8 * torch.rand(points, generator=generator)
        angle = 2 * math.pi * (radius / 2 + arm / arms) + 0.1 * torch.randn(points, generator=generator)
        super().__init__(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm)
