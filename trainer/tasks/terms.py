"""A loss as named terms, each a sum and a count, which add up exactly over micro-batches and replicas."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.errors import Failed, Refused

Count = int | float | Tensor
# What a task may return: the mean over the batch's samples, a (sum, count) pair, or a dict of either.
LossValue = Tensor | tuple[Tensor, Count] | Mapping[str, "Tensor | tuple[Tensor, Count] | Term"]

UNNAMED = "loss"  # the only term of a loss that is not a dict


class Term(NamedTuple):
    total: Tensor
    count: Count  # type: ignore[assignment]
    counts_samples: bool = False  # it came as a mean, so its count over the whole step is known beforehand


Terms = dict[str, Term]


class StepCounts(NamedTuple):
    """What a step counts over all its micro-batches and replicas."""

    samples: int
    by_term: Mapping[str, float] | None = None  # not needed if every term is a mean over the samples

    def of(self, name: str, term: Term) -> float:
        if self.by_term is not None:
            return self.by_term.get(name, 0)
        if term.counts_samples:
            return self.samples
        raise Failed(
            f"The loss term {name} has a count of its own, which no term had on the trial batch. To cut the "
            "batch, return a (sum, count) pair from the first step on, if need be with a sum of zero."
        )


def as_terms(loss: Any, samples: int) -> Terms:
    """The terms of whatever a task returned for a batch of this many samples."""
    if type(loss) is tuple or not isinstance(loss, Mapping):
        return {UNNAMED: _as_term(loss, samples)}
    if not loss or (UNNAMED in loss and len(loss) > 1):
        raise Refused(
            f"A task's loss is the sum of its terms, so none may be called {UNNAMED!r}, and there must be one. It "
            f"returned {list(loss)}. To log a number without training on it, call self.log(name, value)."
        )
    return {str(name): _as_term(value, samples) for name, value in loss.items()}


def add_terms(terms: Terms, samples: int, step: StepCounts | None = None) -> tuple[Tensor, Count]:
    """A pass's terms as one sum and count. `step` is None if this pass over so many `samples` is all of it.

    Named terms are scaled so that dividing their sum by the step's samples divides each by its own count.
    """
    if UNNAMED in terms:
        return terms[UNNAMED].total, terms[UNNAMED].count
    scaled = []
    for name, term in terms.items():
        factor = step.samples / nonzero(step.of(name, term)) if step else samples / nonzero(term.count)
        scaled.append(term.total if is_known_to_equal(factor, 1) else term.total * factor)
    return sum(scaled[1:], scaled[0]), samples


def is_known_to_equal(count: Count, number: int) -> bool:
    """False for a tensor on a GPU, since looking at it would make the host wait."""
    return (not isinstance(count, Tensor) or count.is_cpu) and bool(count == number)


def nonzero(count: Count) -> Count:
    """A divisor for this count: a batch in which nothing counts has a loss and a gradient of zero."""
    return count + (count == 0)


def _as_term(value: Any, samples: int) -> Term:
    if isinstance(value, Term):
        return value
    if isinstance(value, tuple) and len(value) == 2 and getattr(value[0], "ndim", None) == 0:
        return Term(*value)
    if isinstance(value, int | float):
        value = torch.tensor(float(value))
    if isinstance(value, Tensor) and value.numel() == 1:
        mean = value.reshape(()) if value.ndim else value
        return Term(mean * samples, samples, counts_samples=True)
    raise Refused(
        "A task's loss must be the mean over the batch, a (sum, count) pair, or a dict of those, but it is "
        f"{describe_value(value)}."
    )


def describe_value(value: Any) -> str:
    """The types and shapes of nested tensors, for a message."""
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name}: {describe_value(child)}" for name, child in value.items()) + "}"
    if isinstance(value, tuple | list) and len(value) <= 8:
        return "(" + ", ".join(map(describe_value, value)) + ")"
    return type(value).__name__
