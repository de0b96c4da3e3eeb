"""Two inputs through one model, with a target that says whether they are alike: 1 if so, and 0 or -1 if not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.batch import Batch, Padded
from trainer.data.loading.samples import named_inputs
from trainer.errors import Refused
from trainer.schema import Schema
from trainer.tasks import metrics
from trainer.tasks.losses import TRIPLETS
from trainer.tasks.task import Task, wide
from trainer.tasks.terms import Count, describe_value


class Similarity(Task):
    """With MarginRankingLoss, 1 ranks the first higher. A triplet loss takes anchor, positive and negative."""

    default_loss = "CosineEmbeddingLoss"
    known_metrics = {"auroc": metrics.FOR_LABELS["auroc"]}  # noqa: RUF012

    def describe(self) -> str:
        return "pair similarity"

    def model_sizes(self, schema: Schema) -> dict[str, Any]:
        return schema.model_sizes() | {"out_features": 32}  # the size of the embedding

    def default_metrics(self) -> tuple[str, ...]:
        return ("auroc",)

    def forward(self, model: Callable[..., Any], batch: Batch) -> tuple[Tensor, ...]:
        assert self.criterion
        inputs, wanted = list(named_inputs(batch.input).values()), 3 if self.criterion.is_a(*TRIPLETS) else 2
        if len(inputs) != wanted:
            raise Refused(
                f"{self.criterion.name} compares {wanted} inputs, but a sample has {describe_value(batch.input)}."
            )

        def embed(side: Tensor | Padded) -> Tensor:
            masks = {"mask": Padded.whole(side).mask} if self.takes_mask else {}
            return wide(model(side.values if isinstance(side, Padded) else side, **masks)).reshape(batch.size, -1)

        return tuple(map(embed, inputs))

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, Count]:
        assert self.criterion
        if len(output) == 3:
            return self.criterion.over_samples(*output, samples=batch.size)
        signs = (2 * (batch.target.reshape(-1) > 0) - 1).to(output[0].dtype)
        if self.criterion.is_a(nn.HingeEmbeddingLoss):
            return self.criterion.over_samples(-self._likeness(*output), signs, samples=batch.size)
        if self.criterion.is_a(nn.MarginRankingLoss):
            return self.criterion.over_samples(output[0].mean(1), output[1].mean(1), signs, samples=batch.size)
        if self.criterion.is_a(nn.CosineEmbeddingLoss):
            return self.criterion.over_samples(*output, signs, samples=batch.size)
        return self.criterion(self._likeness(*output), (signs + 1) / 2, batch.size)

    def compared(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        if len(output) == 2:
            return self._likeness(*output)[:, None], (batch.target.reshape(-1, 1) > 0).float()
        likeness = self._likeness(output[0].repeat(2, 1), torch.cat(output[1:]))
        return likeness[:, None], (torch.arange(len(likeness), device=likeness.device) < batch.size).float()[:, None]

    def predict(self, output: Any) -> dict[str, Any]:
        return {"prediction": self._likeness(*output[:2])}

    def check(self, output: Any, batch: Batch) -> None:
        signs = batch.target.flatten().tolist() if len(output) == 2 else [0] * batch.size
        if len(signs) != batch.size or not set(signs) <= {-1, 0, 1}:
            raise Refused(f"Pair similarity needs a target of 1, or of 0 or -1, but it holds {signs[:5]}.")

    def _likeness(self, first: Tensor, second: Tensor) -> Tensor:
        assert self.criterion
        if self.criterion.is_a(nn.MarginRankingLoss):
            return (first - second).mean(1)
        if self.criterion.is_a(nn.HingeEmbeddingLoss, *TRIPLETS):
            return -nn.functional.pairwise_distance(first, second)
        return nn.functional.cosine_similarity(first, second)
