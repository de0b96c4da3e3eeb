"""One body with two heads. Each loss has a name, and its own count: most points have no height."""

import torch
from torch import nn
from torch.nn import functional as F

import trainer


def points(size, seed):
    """Each point's quadrant is known, and for a third of them a height was measured."""
    generator = torch.Generator().manual_seed(seed)
    xy = torch.randn(size, 2, generator=generator)
    quadrants = 2 * (xy[:, 0] > 0) + (xy[:, 1] > 0)
    heights = xy.prod(1).where(torch.rand(size, generator=generator) < 1 / 3, torch.nan)
    return [(xy[row], {"quadrant": quadrants[row], "height": heights[row]}) for row in range(size)]


class TwoHeads(nn.Module):
    def __init__(self, in_features, width=64):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(in_features, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.quadrant = nn.Linear(width, 4)
        self.height = nn.Linear(width, 1)

    def forward(self, xy):
        features = self.body(xy)
        return {"quadrant": self.quadrant(features), "height": self.height(features)[:, 0]}


class QuadrantAndHeight(trainer.Task):
    def loss(self, output, batch):
        heights = batch.target["height"]
        measured = ~heights.isnan()
        errors = (output["height"] - heights.nan_to_num()).square() * measured
        return {
            "quadrant": F.cross_entropy(output["quadrant"], batch.target["quadrant"]),  # a mean over the samples
            "height": (errors.sum(), measured.sum()),  # a sum, and what it is over
        }

    def compared(self, output, batch):
        """What `task.metrics` compare."""
        return output["quadrant"], batch.target["quadrant"]

    def predict(self, output):
        return {"prediction": output["quadrant"].argmax(1), "height": output["height"]}
