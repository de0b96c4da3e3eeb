"""SimCLR with a learnt temperature. Each image must find its other view among all those of the batch."""

import torch
from torch import nn
from torch.nn import functional as F

import trainer


def encoder(width=256, embedding=32):
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, width), nn.ReLU(), nn.Linear(width, embedding))


class Contrastive(trainer.Task):
    """`forward` and `loss` are apart, so the loss sees the whole batch however replicas and micro-batches cut it."""

    def __init__(self, temperature=0.2, distortion=0.15):
        self.log_temperature = nn.Parameter(torch.tensor(temperature).log())
        self.distortion = distortion

    def view(self, images):
        """Each image stretched, turned and shifted at random."""
        noise = torch.randn(len(images), 2, 3, device=images.device)
        transforms = torch.eye(2, 3, device=images.device) + self.distortion * noise
        grid = F.affine_grid(transforms, images.shape, align_corners=False)
        return F.grid_sample(images, grid, align_corners=False)

    def forward(self, model, batch):
        return model(self.view(batch.input)), model(self.view(batch.input))

    def loss(self, output, batch):
        embeddings = F.normalize(torch.cat(output), dim=1)
        similarities = embeddings @ embeddings.T / self.log_temperature.exp()
        similarities = similarities.fill_diagonal_(-torch.inf)
        other_views = torch.arange(2 * batch.size, device=embeddings.device).roll(batch.size)
        self.log("temperature", self.log_temperature.exp())
        self.log("accuracy", (similarities.argmax(1) == other_views).float().mean())
        return F.cross_entropy(similarities, other_views)
