"""`model=blend`: networks, boosted trees and a kernel regression, whose scores are averaged.

No one kind suits every table. Trees find steps and interactions, a kernel finds smooth trends in few rows, and
networks lie between. Each is scored on training rows that it did not see, and that sets its share.
"""

import torch
from torch import Tensor, nn

from trainer.models.blend.kernel import Kernel
from trainer.models.blend.likelihood import Likelihood
from trainer.models.blend.networks import Networks
from trainer.models.blend.trees import Trees
from trainer.schema import Members, Schema

_HASH_PRIME = 65_521


class Blend(nn.Module):
    """The training loop trains only `networks`. `engine/blending.py` fills in the rest, which is what predicts."""

    def __init__(
        self,
        schema: Schema,
        quantiles: tuple[float, ...] = (),
        width: int = 128,
        depth: int = 2,
        members: int = 5,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        vector, target = schema.input, schema.target
        if len(vector.shape) != 1 or not vector.numel or not target or not target.columns or not target.mean:
            raise ValueError("it takes the rows of data=table, to classify or to regress")
        if min(width, depth) < 1 or members < 2:
            raise ValueError("it needs a width and a depth of at least 1, and at least 2 members")
        self.likelihood = Likelihood.of(target, bool(quantiles))
        self.members, self.numbers = members, len(vector.columns)
        scores = self.likelihood.scores
        sizes = [*[width] * depth, scores * (1 + len(quantiles))]

        self.networks = Networks(vector, sizes, members, dropout, nn.Parameter)
        self.best_networks = Networks(vector, sizes, members, 0.0, nn.Buffer)  # each member as it was at its best
        self.trees = Trees(scores)
        self.kernel = Kernel(vector.numel, self.numbers, scores)
        self.shares = nn.Buffer(torch.tensor([1.0, 0.0, 0.0]))  # of the networks, the trees and the kernel
        self.baseline = nn.Buffer(self.likelihood.baseline()[:, None])
        self.hash_factors = nn.Buffer(torch.randint(1, 2**15, (vector.numel,)))

    def forward(self, vectors: Tensor) -> Tensor | Members:
        if self.training:
            scores = self.by_score(self.networks(vectors))
            is_left_out = self.folds(vectors) == torch.arange(self.members, device=vectors.device)[:, None]
            # There a member gets no gradient, and another's score stands in, so that the loss is still a training loss.
            stand_ins = scores.detach().roll(1, dims=0)
            return Members(self._as_output(stand_ins.where(is_left_out[..., None, None], scores)))
        of_networks = self.by_score(self.best_networks(vectors)).mean(0)
        point = of_networks[..., 0]
        blended = (torch.stack([point, self.trees(vectors), self.kernel(vectors)], -1) * self.shares).sum(-1)
        return self._as_output(of_networks + (blended - point)[..., None])  # the quantiles move with the point

    def folds(self, vectors: Tensor) -> Tensor:
        """For each row, the member that does not learn from it.

        That comes from the row's own bits, so it is the same in any batch and on any replica.
        """
        bits = vectors.float().contiguous().view(torch.int32)
        return (bits * self.hash_factors.to(bits.device)).sum(1) % _HASH_PRIME % self.members

    def by_score(self, outputs: Tensor) -> Tensor:
        """The networks' outputs as [member, row, score, the point and then each quantile]."""
        return outputs.unflatten(2, (self.likelihood.scores, -1)) + self.baseline.to(outputs.device)

    def _as_output(self, scores: Tensor) -> Tensor:
        scores = scores.flatten(-2)
        return nn.functional.pad(scores, (1, 0)) if self.likelihood.is_binary else scores
