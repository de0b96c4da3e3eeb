"""Gradient-boosted oblivious trees: all the nodes of one level ask the same question, so a leaf is a binary number."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.models.blend.fitting import Fit, Fitted
from trainer.models.blend.likelihood import Likelihood, TrainingRows

_BAGS, _DEPTH = 5, 6
_MOST_BINS, _FEWEST_BINS, _ROWS_PER_BIN = 128, 16, 30
_INPUTS_TRIED, _THRESHOLDS_TRIED = 8, 8  # at each level; a random few are quicker than all, and give a smoother sum
_RATE, _RATE_AT_ROWS = 0.15, 2_000
_PRIOR_ROWS = 3  # each leaf is pulled towards zero as if by this many rows
_MOST_ROUNDS, _PATIENCE = 600, 25
_MOST_WORK = 11_000_000  # rounds, times rows, times the sums in a histogram's bin
_MOST_GRADIENTS = 3  # more are projected onto this many, to choose the splits
_BETWEEN = 0.4987654  # not quite halfway between two training values, where a new value may well lie


class Trees(Fitted):
    """The mean of a few bags of trees, each of which left out one fold of the training rows."""

    inputs: Tensor  # [bag, level, tree]
    thresholds: Tensor  # [bag, level, tree]
    leaves: Tensor  # [bag, tree, leaf, score]

    def __init__(self, scores: int) -> None:
        super().__init__(
            inputs=torch.zeros(1, _DEPTH, 1, dtype=torch.int64),
            thresholds=torch.zeros(1, _DEPTH, 1),
            leaves=torch.zeros(1, 1, 2**_DEPTH, scores),
        )

    def forward(self, vectors: Tensor) -> Tensor:
        columns, by_bag = vectors.T.contiguous(), []
        for inputs, thresholds, leaves in zip(self.inputs, self.thresholds, self.leaves, strict=True):
            places = torch.arange(len(leaves), dtype=torch.int32, device=vectors.device)[:, None]
            for level_inputs, level_thresholds in zip(inputs, thresholds, strict=True):
                goes_right = columns.index_select(0, level_inputs) > level_thresholds[:, None]
                places = goes_right.int().add(places, alpha=2)  # [tree, row], among the nodes of all the trees
            by_bag.append(torch.nn.functional.embedding(places, leaves.flatten(0, 1)).sum(0))
        return torch.stack(by_bag).mean(0)


def fit_trees(rows: TrainingRows, numbers: int, likelihood: Likelihood, generator: torch.Generator) -> Fit:
    """Boost all the bags in step, until the rows that they left out gain no more. The first `numbers` are numeric."""
    count = len(rows.targets)
    folds = torch.randperm(count, generator=generator) % _BAGS
    in_bag = ((folds != torch.arange(_BAGS)[:, None]) * rows.weights)[..., None]
    grower = _Grower(rows.vectors, numbers, _PRIOR_ROWS / (3 if likelihood.has_classes else 1), generator)
    rate = _RATE * (count / _RATE_AT_ROWS) ** (1 / 3)
    rounds = min(_MOST_ROUNDS, max(_PATIENCE, _MOST_WORK // (count * (1 + min(likelihood.scores, _MOST_GRADIENTS)))))

    scores = likelihood.baseline().repeat(_BAGS, count, 1)
    trees: list[_Tree] = []
    least_loss, best_count, best_held_out = math.inf, 0, scores[0].clone()
    while len(trees) < min(rounds, best_count + _PATIENCE):
        expected = likelihood.expected(scores)
        tree, steps = grower.grow((rows.targets - expected) * in_bag, likelihood.curvature(expected) * in_bag, rate)
        trees.append(tree)
        scores += steps
        held_out = scores[folds, torch.arange(count)]
        if (loss := float(likelihood.deviances(held_out, rows.targets) @ rows.weights)) < least_loss:
            least_loss, best_count, best_held_out = loss, len(trees), held_out

    inputs, thresholds, leaves = zip(*trees[:best_count], strict=True)
    leaves[0].add_(likelihood.baseline())
    state = {
        "inputs": torch.stack(inputs, 2),
        "thresholds": torch.stack(thresholds, 2),
        "leaves": torch.stack(leaves, 1),
    }
    return Fit(state, best_held_out)


class _Tree(NamedTuple):
    inputs: Tensor  # [bag, level]
    thresholds: Tensor  # [bag, level]
    leaves: Tensor  # [bag, leaf, score]


class _Grower:
    """Grows one tree for each bag, from histograms of the rows' gradients."""

    def __init__(self, vectors: Tensor, numbers: int, prior: float, generator: torch.Generator) -> None:
        self.prior, self.generator = prior, generator
        columns = vectors.T.contiguous()
        bins = min(_MOST_BINS, max(_FEWEST_BINS, len(vectors) // _ROWS_PER_BIN))
        self.thresholds = torch.stack([_thresholds(column, bins) for column in columns])
        self.bins = torch.searchsorted(self.thresholds, columns)  # [input, row]
        self.is_threshold = self.thresholds.isfinite()
        self.threshold_chances = self.is_threshold * _THRESHOLDS_TRIED / self.is_threshold.sum(1, True).clamp(min=1)
        # A rare category is seldom worth a whole level, so it is seldom tried.
        self.input_chances = (4 * columns.var(1, correction=0)).clamp(1e-4, 1)
        self.input_chances[:numbers] = 1
        self.inputs_tried = min(_INPUTS_TRIED, len(columns), max(2, math.ceil(self.input_chances.sum() / 2)))

    def grow(self, residuals: Tensor, curvatures: Tensor, rate: float) -> tuple[_Tree, Tensor]:
        """The trees, and what they add to each row's scores. Those and the arguments are [bag, row, score]."""
        bags, count, scores = residuals.shape
        gradients = residuals
        if scores > _MOST_GRADIENTS:
            gradients = residuals @ torch.randn(scores, _MOST_GRADIENTS, generator=self.generator)
        sums = torch.cat([curvatures.mean(2, keepdim=True), gradients], 2).permute(2, 0, 1).contiguous()
        chance_gain = sums[1:].square().sum((0, 2)) / (sums[0].sum(1) + self.prior)  # of a split that means nothing

        nodes, splits = torch.zeros(bags, count, dtype=torch.int64), []
        for level in range(_DEPTH):
            inputs, bins = self._best_split(sums, nodes, 2**level, chance_gain)
            nodes = 2 * nodes + (self.bins[inputs] > bins[:, None])
            splits.append((inputs, self.thresholds[inputs, bins]))

        places, zeros = nodes[..., None].expand_as(residuals), torch.zeros(bags, 2**_DEPTH, scores)
        leaves = zeros.scatter_add(1, places, residuals) / (zeros.scatter_add(1, places, curvatures) + self.prior)
        inputs, thresholds = (torch.stack(by_level, 1) for by_level in zip(*splits, strict=True))
        return _Tree(inputs, thresholds, rate * leaves), rate * leaves.gather(1, places)

    def _best_split(self, sums: Tensor, nodes: Tensor, width: int, chance_gain: Tensor) -> tuple[Tensor, Tensor]:
        """For each bag, the input to split all of its `width` nodes by, and the last bin that goes left."""
        tried = torch.multinomial(self.input_chances, self.inputs_tried, generator=self.generator)
        thresholds = self.thresholds.shape[1]
        places = (nodes * (thresholds + 1))[:, None] + self.bins[tried]
        shape = (len(sums), *places.shape)  # [sum, bag, input, row]
        histograms = torch.zeros(*shape[:3], width * (thresholds + 1))
        histograms.scatter_add_(3, places.expand(shape), sums[:, :, None].expand(shape))
        left = histograms.unflatten(3, (width, -1)).cumsum_(4)
        right = left[..., -1:] - left
        gains = (self._gain(left) + self._gain(right)).sum(2)[..., :-1]  # [bag, input, threshold]

        # Noise of about the size that chance has, so that a split must clearly be the best to be sure of winning.
        gains += chance_gain[:, None, None] * math.sqrt(width) * torch.randn(gains.shape, generator=self.generator)
        is_tried = torch.rand(gains.shape, generator=self.generator) < self.threshold_chances[tried]
        best = gains.where(is_tried, -math.inf).flatten(1).argmax(1)
        return tried[best // thresholds], best % thresholds

    def _gain(self, sums: Tensor) -> Tensor:
        return sums[1:].square().sum(0) / (sums[0] + self.prior)


def _thresholds(column: Tensor, bins: int) -> Tensor:
    """Rising cuts between the column's values, padded with infinity to one fewer than `bins`."""
    distinct, counts = column.round(decimals=4).unique(return_counts=True)
    cuts = torch.lerp(distinct[:-1], distinct[1:], _BETWEEN)
    if len(cuts) >= bins:
        # Half of them divide the rows evenly and half the distinct values, for columns of mostly zeros.
        shares = torch.arange(1, bins // 2) / (bins // 2)
        by_rows = torch.searchsorted(counts.cumsum(0), (shares * len(column)).long()).clamp(max=len(cuts) - 1)
        cuts = cuts[torch.cat([by_rows, (shares * len(cuts)).long()]).unique()]
    return torch.nn.functional.pad(cuts, (0, bins - 1 - len(cuts)), value=math.inf)
