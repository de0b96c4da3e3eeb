import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.models.mlp import Mlp


class Autoencoder(nn.Module):
    """Two MLPs around a small code. A variational one also returns the code's mean and log-variance."""

    def __init__(
        self, input_shape: Sequence[int], latent: int = 16, hidden: tuple[int, ...] = (256,), variational: bool = False
    ) -> None:
        super().__init__()
        self.variational = variational
        self.encoder = Mlp(input_shape, 2 * latent if variational else latent, hidden)
        self.decoder = Mlp([latent], math.prod(input_shape), hidden[::-1])

    def forward(self, inputs: Tensor) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        code = self.encoder(inputs)
        if not self.variational:
            return self.decoder(code).reshape(inputs.shape)
        mean, log_variance = code.chunk(2, dim=1)
        code = mean
        if self.training:
            code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(code).reshape(inputs.shape), mean, log_variance
