"""A DCGAN that draws digits: two networks, a loss for each phase, and a callback that saves samples."""

import torch
from PIL import Image
from torch import nn
from torch.nn.functional import softplus

import trainer

NOISE = 64


class Gan(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.generator = nn.Sequential(
            nn.Linear(NOISE, 2 * width * 7 * 7, bias=False),
            nn.Unflatten(1, (2 * width, 7, 7)),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1),
            nn.Sigmoid(),
        )
        self.critic = nn.Sequential(
            nn.Conv2d(1, width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 2 * width, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(2 * width * 7 * 7, 1),
        )


class Adversarial(trainer.Task):
    def draw_noise(self, batch):
        return torch.randn(batch.size, NOISE, device=batch.input.device)

    def compute_loss(self, model, batch):
        fake = model.generator(self.draw_noise(batch))
        if self.phase == "critic":
            return {
                "real": softplus(-model.critic(batch.input)).mean(),
                "fake": softplus(model.critic(fake.detach())).mean(),
            }
        return softplus(-model.critic(fake)).mean()


class SaveSamples(trainer.Callback):
    """Writes a grid of 64 digits, always from the same noise, to `samples-STEP.png` in the run."""

    def __init__(self, every=500):
        self.every = every
        self.noise = torch.randn(64, NOISE, generator=torch.Generator().manual_seed(0))

    def after_step(self, run):
        if run.step % self.every == 0 and run.is_leader:
            run.model.eval()
            with torch.no_grad():
                digits = run.model.generator(self.noise.to(next(run.model.parameters()).device))
            grid = digits.reshape(8, 8, 28, 28).permute(0, 2, 1, 3).reshape(8 * 28, 8 * 28)
            Image.fromarray((255 * grid).byte().cpu().numpy()).save(run.dir / f"samples-{run.step}.png")
