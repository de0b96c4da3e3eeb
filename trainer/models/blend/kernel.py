"""Kernel ridge regression, whose settings are learnt as those of a Gaussian process.

Each input is first stretched by how much it matters, and each number warped piece by piece. A large table is then cut
into cells of rows that lie near each other, and each cell is solved alone, so that time grows in line with the rows.
The kernel's centres are mixes of neighbouring rows, and not the rows themselves, which a model must not give away.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from trainer.models.blend.fitting import Fit, Fitted, minimise
from trainer.models.blend.likelihood import Likelihood, TrainingRows

_PIECES = 6  # of each number's warp
_MOST_ROWS_IN_CELL, _MOST_CENTRES_IN_CELL = 2_400, 1_000
_ROWS_IN_CENTRE = 4
_UNREACHED_AS_NOISE = 0.1  # the share of the variance at a row that the centres miss, which is added to its noise
_STEPS, _ROWS_PER_STEP, _RATE = 40, 700, 0.15
_STAGES = 4  # of the steps; each but the first finds out anew which rows are neighbours
_STRETCH_PRIOR, _WARP_PRIOR = 1.0, 4.0  # pull the inputs towards one stretch, and each warp towards its start
_LEAST_NOISE = 1e-3  # as a share of the target's variance
_LOG_OFFSET = 0.05  # added to a long-tailed target's ratio to its mean, which may be zero


class Kernel(Fitted):
    """A weighted sum of a row's likeness to each centre in its cell."""

    knots: Tensor  # [number, piece + 1]
    slopes: Tensor  # [number, piece]
    stretches: Tensor  # [input]
    amplitudes: Tensor  # of a rough, a smooth and a linear kernel
    directions: Tensor  # [node, input]: a binary tree of planes leads to the cells. Node n has 2n and 2n + 1 below it.
    cuts: Tensor  # [node]
    centres: Tensor  # [cell, centre, input], warped and stretched
    coefficients: Tensor  # [cell, centre, score]
    bias: Tensor  # [score]

    def __init__(self, inputs: int, numbers: int, scores: int) -> None:
        super().__init__(
            knots=torch.zeros(numbers, _PIECES + 1),
            slopes=torch.zeros(numbers, _PIECES),
            stretches=torch.zeros(inputs),
            amplitudes=torch.zeros(3),
            directions=torch.zeros(1, inputs),
            cuts=torch.zeros(1),
            centres=torch.zeros(1, 1, inputs),
            coefficients=torch.zeros(1, 1, scores),
            bias=torch.zeros(scores),
        )

    def forward(self, vectors: Tensor) -> Tensor:
        # Large terms of both signs cancel in the sum, so it takes the widest type that the device has.
        wide = torch.float32 if vectors.is_mps else torch.float64
        points = _embed(vectors.to(wide), self.knots.to(wide), self.slopes.to(wide), self.stretches.to(wide))

        def by_cell(cell: int, points: Tensor) -> Tensor:
            likeness = _likeness(points, self.centres[cell].to(wide), self.amplitudes.to(wide))
            return (likeness @ self.coefficients[cell].to(wide)).to(self.bias.dtype) + self.bias

        if len(self.centres) == 1:
            return by_cell(0, points)
        cells = self._cells(points)
        scores = self.bias.new_zeros(vectors.shape[0], len(self.bias))
        for cell in range(len(self.centres)):
            # A graph is simplest where no size depends on the values, so there every row is tried in every cell.
            if torch.compiler.is_exporting():
                scores = by_cell(cell, points).where(cells[:, None] == cell, scores)
            else:
                scores[cells == cell] = by_cell(cell, points[cells == cell])
        return scores

    def _cells(self, points: Tensor) -> Tensor:
        is_beyond = (points @ self.directions.T.to(points.dtype) > self.cuts).long()
        nodes = torch.ones_like(is_beyond[:, :1])
        for _ in range(len(self.centres).bit_length() - 1):
            nodes = 2 * nodes + is_beyond.gather(1, nodes)
        return nodes[:, 0] - len(self.centres)


def _embed(vectors: Tensor, knots: Tensor, slopes: Tensor, stretches: Tensor) -> Tensor:
    """The points between which distances count. A warp keeps zero in place, and has a slope of 1 beyond its knots."""
    numbers, lefts, rights = vectors[:, : len(knots)], knots[:, :-1], knots[:, 1:]
    pieces = numbers[..., None].clamp(lefts, rights) - torch.zeros_like(lefts).clamp(lefts, rights)
    warped = numbers + (pieces * (slopes - 1)).sum(2)
    return torch.cat([warped, vectors[:, len(knots) :]], 1) * stretches


def _likeness(points: Tensor, centres: Tensor, amplitudes: Tensor) -> Tensor:
    """The sum of Matérn kernels of orders 1/2 and 3/2, and a linear one."""
    rough, smooth, linear = amplitudes
    products = points @ centres.T
    squares = (points.square().sum(1, keepdim=True) + 1e-6 + centres.square().sum(1)).sub(products, alpha=2)
    distances = squares.relu().sqrt()
    return (-distances).exp() * (rough + smooth + smooth * distances) + linear * products


def fit_kernel(rows: TrainingRows, numbers: int, likelihood: Likelihood, generator: torch.Generator) -> Fit:
    """Classes are regressed on too, as zeros and ones. The first `numbers` of the inputs are numeric."""
    values = (rows.targets + _LOG_OFFSET).log() if likelihood.link == "log" else rows.targets
    mean = values.mean(0)
    spread = (values - mean).square().mean().sqrt().clamp(min=1e-6)
    vectors, standard = rows.vectors.double(), ((values - mean) / spread).double()
    variances = 1 / rows.weights.double().clamp(min=1e-6)  # a row counts for less as if it were noisier

    settings = _Settings(vectors, numbers)
    settings.learn(vectors, standard, variances, generator)
    points, amplitudes = settings.embed(vectors), settings.amplitudes().float().double()  # as they are stored
    directions, cuts, cells = _cut_into_cells(points)
    centres = [_mix_neighbours(points[cell], generator).float().double() for cell in cells]
    coefficients, held_out = [], torch.zeros_like(rows.targets)
    for cell, cell_centres in zip(cells, centres, strict=True):
        solved, left_out = _solve(
            points[cell], standard[cell], settings.noise() * variances[cell], cell_centres, amplitudes
        )
        coefficients.append(solved)
        held_out[cell] = left_out.float()

    scale, bias = (spread, mean) if likelihood.link == "identity" else _calibration(held_out, spread, rows, likelihood)
    state = {
        "knots": settings.knots,
        "slopes": settings.slopes(),
        "stretches": settings.stretches(),
        "amplitudes": amplitudes,
        "directions": directions,
        "cuts": cuts,
        "centres": torch.nn.utils.rnn.pad_sequence(centres, batch_first=True),
        "coefficients": torch.nn.utils.rnn.pad_sequence(coefficients, batch_first=True) * scale,
        "bias": bias,
    }
    return Fit(state, held_out * scale + bias)


class _Settings:
    """The warps, stretches, amplitudes and noise, each as a logarithm that can be learnt."""

    def __init__(self, vectors: Tensor, numbers: int) -> None:
        places = torch.linspace(0, len(vectors) - 1, _PIECES + 1).round().long()
        self.knots = vectors[:, :numbers].sort(0).values[places].T
        # A warp starts halfway between the number itself and its rank.
        widths = self.knots.diff() + 1e-6
        self.first_slopes = (widths.mean(1, keepdim=True) / widths).sqrt().clamp(max=5)
        self.log_slopes = torch.zeros_like(widths)
        self.log_stretches = vectors.new_zeros(vectors.shape[1])
        self.log_common_stretch = (0.7 / vectors.var(0, correction=0).sum().clamp(min=1e-6).sqrt()).log()
        self.log_amplitudes = vectors.new_tensor([-1.0, 0.6, -2.0])
        self.log_noise_spread = vectors.new_tensor(-0.8)

    def slopes(self) -> Tensor:
        return self.first_slopes * self.log_slopes.exp()

    def stretches(self) -> Tensor:
        return (self.log_common_stretch + self.log_stretches).exp()

    def amplitudes(self) -> Tensor:
        return self.log_amplitudes.exp()

    def noise(self) -> Tensor:
        return self.log_noise_spread.exp().square() + _LEAST_NOISE

    def embed(self, vectors: Tensor) -> Tensor:
        parts = vectors.split(_ROWS_PER_STEP)  # since the pieces take several times the room
        return torch.cat([_embed(part, self.knots, self.slopes(), self.stretches()) for part in parts])

    def learn(self, vectors: Tensor, targets: Tensor, variances: Tensor, generator: torch.Generator) -> None:
        """Raise the marginal likelihood, of some other rows at each step."""
        batches = self._batches(vectors, generator)

        def loss() -> Tensor:
            chosen = next(batches)
            points, noise = self.embed(vectors[chosen]), self.noise() * variances[chosen]
            likeness = _likeness(points, points, self.amplitudes())
            # The deviance's gradient by the covariance has a closed form, far quicker than autograd through the solve.
            with torch.no_grad():
                inverse = torch.cholesky_inverse(torch.linalg.cholesky(likeness + noise.diag()))
                coefficients = inverse @ targets[chosen]
                gradient = inverse - coefficients @ coefficients.T / targets.shape[1]
            deviance = (likeness * gradient).sum() + noise @ gradient.diagonal()
            prior = _STRETCH_PRIOR * self.log_stretches.square().sum() + _WARP_PRIOR * self.log_slopes.square().sum()
            return deviance * len(vectors) / len(chosen) + prior

        logs = [
            self.log_slopes,
            self.log_stretches,
            self.log_common_stretch,
            self.log_amplitudes,
            self.log_noise_spread,
        ]
        minimise(loss, logs, _STEPS, _RATE)

    @torch.no_grad()
    def _batches(self, vectors: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
        """Rows at random, and then two neighbourhoods at a time, since rows far apart hide all fine detail."""
        for _ in range(_STEPS // _STAGES):
            yield torch.randperm(len(vectors), generator=generator)[:_ROWS_PER_STEP]
        while len(vectors) <= _ROWS_PER_STEP:
            yield torch.arange(len(vectors))
        while True:
            points = self.embed(vectors)
            for pair in torch.randint(len(points), (_STEPS // _STAGES, 2), generator=generator):
                yield torch.cdist(points[pair], points).topk(_ROWS_PER_STEP // 2, largest=False).indices.unique()


def _mix_neighbours(points: Tensor, generator: torch.Generator) -> Tensor:
    """Centres, each a randomly weighted mean of a few rows that lie near each other."""
    chosen = torch.randperm(len(points), generator=generator)[:_MOST_CENTRES_IN_CELL]
    neighbours = torch.cdist(points[chosen], points).topk(min(_ROWS_IN_CENTRE, len(points)), largest=False).indices
    weights = 0.5 + torch.rand(*neighbours.shape, 1, generator=generator, dtype=points.dtype)
    return (points[neighbours] * weights).sum(1) / weights.sum(1)


def _solve(
    points: Tensor, targets: Tensor, noise: Tensor, centres: Tensor, amplitudes: Tensor
) -> tuple[Tensor, Tensor]:
    """The centres' coefficients, and each row's prediction had it been left out."""
    among_centres = _likeness(centres, centres, amplitudes)
    among_centres.diagonal().mul_(1 + 1e-5)  # since two centres may be the same
    factor = torch.linalg.cholesky(among_centres)
    # In these features it is a ridge regression with a penalty of 1.
    features = torch.linalg.solve_triangular(factor, _likeness(centres, points, amplitudes), upper=False)
    # A row that no centre comes near counts as noisier, or fitting it would take wild coefficients.
    to_itself = amplitudes[:2].sum() + amplitudes[2] * points.square().sum(1)
    noise = noise + _UNREACHED_AS_NOISE * (to_itself - features.square().sum(0)).relu()
    scaled = features / noise.sqrt()
    ridge = torch.linalg.cholesky(scaled @ scaled.T + torch.eye(len(centres)))
    weights = torch.cholesky_solve(features @ (targets / noise[:, None]), ridge)
    leverages = torch.linalg.solve_triangular(ridge, scaled, upper=False).square().sum(0)
    left_out = targets - (targets - features.T @ weights) / (1 - leverages[:, None])
    return torch.linalg.solve_triangular(factor.T, weights, upper=True), left_out


def _cut_into_cells(points: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Halve the rows across their widest direction until the parts are small: the planes, and the rows of each cell."""
    count = 2 ** max(0, math.ceil(math.log2(len(points) / _MOST_ROWS_IN_CELL)))
    directions, cuts = points.new_zeros(count, points.shape[1]), points.new_zeros(count)
    rows_of = {1: torch.arange(len(points))}
    for node in range(1, count):
        rows = rows_of.pop(node)
        centred = points[rows] - points[rows].mean(0)
        directions[node] = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
        along, order = (points[rows] @ directions[node]).sort(stable=True)
        half = len(rows) // 2
        cuts[node] = along[half - 1 : half + 1].mean() + 1e-4  # not on a run of equal rows, where rounding would decide
        rows_of[2 * node], rows_of[2 * node + 1] = rows[order[:half]], rows[order[half:]]
    return directions, cuts, list(rows_of.values())


def _calibration(held_out: Tensor, spread: Tensor, rows: TrainingRows, likelihood: Likelihood) -> tuple[Tensor, Tensor]:
    """The scale and bias that turn standardised predictions into the best scores."""
    log_scale, bias = torch.zeros(()) if likelihood.has_classes else spread.log(), likelihood.baseline()
    minimise(lambda: likelihood.misfit(held_out * log_scale.exp() + bias, rows), [log_scale, bias], steps=100, rate=0.2)
    return log_scale.exp(), bias
