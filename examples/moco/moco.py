"""MoCo. Each image must tell its other view from a queue of earlier ones, which a slowly moving encoder embeds."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

import trainer


class Moco(nn.Module):
    def __init__(self, width=256, embedding=32, queue_size=1024, momentum=0.99):
        super().__init__()
        self.momentum = momentum
        self.encoder = nn.Sequential(
            nn.Flatten(), nn.Linear(28 * 28, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, embedding)
        )
        self.key_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(queue_size, embedding)))
        self.register_buffer("batches_seen", torch.tensor(0))

    def forward(self, view, other_view):
        """Each image's similarity to its other view, and then to everything in the queue."""
        self.key_encoder.train(self.training)  # being frozen, it would otherwise be in eval mode
        if self.training:
            self.follow_encoder()
        queries, keys = F.normalize(self.encoder(view)), F.normalize(self.key_encoder(other_view))
        similarities = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.T.clone()], dim=1)
        if self.training:
            self.enqueue(keys)
        return similarities

    @torch.no_grad()
    def follow_encoder(self):
        for slow, fast in zip(self.key_encoder.parameters(), self.encoder.parameters(), strict=True):
            slow.lerp_(fast, 1 - self.momentum)

    def enqueue(self, keys):
        """Overwrite the oldest batch. The queue holds whole batches, so each must be full."""
        batches = self.queue.view(-1, *keys.shape)
        batches[self.batches_seen % len(batches)] = keys
        self.batches_seen += 1


class Contrastive(trainer.Task):
    def __init__(self, temperature=0.2, noise=0.5):
        self.temperature, self.noise = temperature, noise

    def compute_loss(self, model, batch):
        views = [batch.input + self.noise * torch.randn_like(batch.input) for _ in range(2)]
        return -(model(*views) / self.temperature).log_softmax(1)[:, 0].mean()
