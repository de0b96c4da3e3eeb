"""What a blend's scores mean: the same as to the built-in tasks under their default losses."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from trainer.schema import Field

_DOUBTED_LABELS = 2  # so that classes which never overlap in training still get finite scores


class TrainingRows(NamedTuple):
    vectors: Tensor  # [row, input]
    targets: Tensor  # [row, score], from `Likelihood.encode`
    weights: Tensor  # [row], with a mean of 1


@dataclass(frozen=True)
class Likelihood:
    """Squared error of standardised values, Poisson deviance of their ratios to the mean, or log loss."""

    target: Field
    link: Literal["identity", "log", "logit", "softmax"]

    @classmethod
    def of(cls, target: Field, has_quantiles: bool) -> Self:
        if target.classes:
            return cls(target, "logit" if target.multi_label or len(target.classes) == 2 else "softmax")
        return cls(target, "log" if target.long_tailed and not has_quantiles else "identity")

    @property
    def is_binary(self) -> bool:
        """Whether one score stands for two classes."""
        return self.link == "logit" and not self.target.multi_label

    @property
    def has_classes(self) -> bool:
        return self.link in ("logit", "softmax")

    @property
    def scores(self) -> int:
        """How many a row has."""
        return 1 if self.is_binary else len(self.target.mean)

    def encode(self, targets: Tensor) -> Tensor:
        """A batch's targets as what `expected` is to come near."""
        if self.link == "softmax":
            return functional.one_hot(targets, self.scores).float()
        values, mean = targets.reshape(len(targets), -1).float(), torch.tensor(self.target.mean)
        if self.link == "identity":
            return (values - mean) / torch.tensor(self.target.scale)
        return values / mean if self.link == "log" else values

    def baseline(self) -> Tensor:
        """The scores that predict the training rows' mean."""
        if not self.has_classes:
            return torch.zeros(self.scores)
        shares = torch.tensor(self.target.mean[-self.scores :]).clamp(1e-5, 1 - 1e-5)
        return shares.logit() if self.link == "logit" else shares.log()

    def expected(self, scores: Tensor) -> Tensor:
        if self.link == "softmax":
            return scores.softmax(-1)
        if self.link == "logit":
            return scores.sigmoid()
        return scores.exp() if self.link == "log" else scores

    def curvature(self, expected: Tensor) -> Tensor:
        """The second derivative of the negative log-likelihood. The first is `expected` less the target."""
        if self.has_classes:
            return expected * (1 - expected)
        return expected if self.link == "log" else torch.ones_like(expected)

    def deviances(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Twice each row's negative log-likelihood, less what no score can change."""
        if self.link == "identity":
            return (scores - targets).square().sum(-1)
        if self.link == "log":
            return 2 * (torch.xlogy(targets, targets) - targets * scores + scores.exp() - targets).sum(-1)
        if self.link == "logit":
            return 2 * (functional.softplus(scores) - targets * scores).sum(-1)
        return -2 * (targets * scores.log_softmax(-1)).sum(-1)

    def misfit(self, scores: Tensor, rows: TrainingRows) -> Tensor:
        """The deviance of all the rows, on one scale for every kind of target, so that one prior suits them all."""
        count = len(rows.targets)
        if not self.has_classes:  # the noise in values has a size that is unknown, and is estimated along the way
            return count * ((self.deviances(scores, rows.targets) * rows.weights).mean() + 1e-6).log()
        chance = 1 / self.scores if self.link == "softmax" else 0.5
        targets = rows.targets + (chance - rows.targets) * _DOUBTED_LABELS / (count + _DOUBTED_LABELS)
        return (self.deviances(scores, targets) * rows.weights).sum()
