"""Any loss as a sum and a count, so that micro-batches and replicas add up to exactly the loss of the whole batch."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.config.build import build_function
from trainer.config.component import Component
from trainer.data.encoders.targets import IGNORED
from trainer.errors import Refused, suggest
from trainer.tasks.terms import Count

_ALIASES = {"mae": "L1Loss", "kl": "KLDivLoss"}
_TORCH_LOSSES = [name for name in dir(nn) if name.endswith("Loss")]
_RESHAPES = tuple("View UnsafeView Squeeze Unsqueeze Permute Transpose Clone ToCopy Select Slice".split())
TRIPLETS = (nn.TripletMarginLoss, nn.TripletMarginWithDistanceLoss)
_OTHER_TASKS: dict[str, tuple[type, ...]] = {
    "ctc": (nn.CTCLoss,),
    "similarity": (nn.CosineEmbeddingLoss, nn.MarginRankingLoss, *TRIPLETS),
}
_TARGET_RULES: list[tuple[tuple[type, ...], str, Callable[[Tensor], Tensor]]] = [
    ((nn.BCELoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss), "from 0 to 1", lambda t: (t >= 0) & (t <= 1)),
    ((nn.PoissonNLLLoss,), "of at least 0", lambda t: t >= 0),
    ((nn.SoftMarginLoss, nn.HingeEmbeddingLoss), "of -1 or 1", lambda t: t.abs() == 1),
    ((nn.KLDivLoss,), "that add up to 1 for each sample", lambda t: (t.sum(-1) - 1).abs() < 0.01),
]


class Loss:
    """A loss function that is called with an output and a target."""

    def __init__(self, function: Callable[..., Tensor], name: str) -> None:
        self.function = function
        self.name = name
        # Only torch's own classes: a subclass may take its reduction to mean anything.
        self.is_torch = type(function).__name__ in _TORCH_LOSSES and type(function).__module__.startswith("torch.")
        self.is_summed = self.is_torch and getattr(function, "reduction", None) == "sum"
        settings = function.keywords if isinstance(function, functools.partial) else getattr(function, "__dict__", {})
        label = settings.get("ignore_index")
        self.ignore_index: int = label if isinstance(label, int) else IGNORED
        if self.is_torch:
            self._unreduced: Any = copy.copy(function)  # which shares its class weights, wherever they are moved
            self._unreduced.reduction = "none"  # type: ignore[attr-defined]
            function.reduction = "sum"  # type: ignore[attr-defined]

    @classmethod
    def named(cls, chosen: str | Component) -> "Loss":
        """From a `_target_`, a dotted name, or the name of a `torch.nn` loss in any spelling (`L1Loss`, `l1`)."""
        if isinstance(chosen, str):
            chosen = Component(chosen if "." in chosen else f"torch.nn.{_torch_name(chosen)}", key="task.loss")
        if chosen.target.startswith("torch.nn."):
            chosen = _as_torch_class(chosen)
        return cls(build_function(chosen), chosen.name)

    def ignore(self, label: int) -> None:
        """Leave this label out, in place of -100."""
        self.ignore_index = label
        if self.is_torch and hasattr(self.function, "ignore_index"):
            self.function.ignore_index = self._unreduced.ignore_index = label

    def is_a(self, *kinds: type) -> bool:
        return isinstance(self.function, kinds)

    def check_target(self, target: Any) -> None:
        for task, kinds in _OTHER_TASKS.items():
            if self.is_a(*kinds):
                raise Refused(f"task.loss: {self.name} goes with task={task}.")
        # Class labels are converted to suit the loss, and logarithms may be anything.
        if (
            isinstance(target, Tensor)
            and target.is_floating_point()
            and not getattr(self.function, "log_target", False)
        ):
            for kinds, wanted, holds in _TARGET_RULES:
                if self.is_a(*kinds) and not bool(holds(target).all()):
                    found = f"{target.min():.4g} to {target.max():.4g}"
                    raise Refused(f"task.loss: {self.name} takes targets {wanted}, but these go from {found}.")

    def check_activation(self, output: Tensor) -> None:
        activation = final_activation(output)
        if activation and self.is_a(nn.CrossEntropyLoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss):
            raise Refused(
                f"The model ends in a {activation}, and {self.name} would apply one again. "
                f"Remove the {activation}, so that the model returns raw scores."
            )
        if self.is_a(nn.BCELoss) and not activation and not bool(((output >= 0) & (output <= 1)).all()):
            raise Refused("task.loss: BCELoss takes probabilities, not raw scores. Use BCEWithLogitsLoss.")

    def check_log_probabilities(self, scores: Tensor) -> None:
        if self.is_a(nn.NLLLoss, nn.KLDivLoss) and not bool((scores.logsumexp(-1).abs() < 0.05).all()):
            raise Refused(f"task.loss: {self.name} takes log-probabilities, but the model has no final log-softmax.")

    def __call__(self, output: Any, target: Any, samples: int, weight: Tensor | None = None) -> tuple[Tensor, Count]:
        """The sum of the loss, and what its mean divides by.

        `samples` is what a user's mean is taken to be over. `weight` has a value for each sample. A loss that gives
        only one number cannot use it, and the engine then calls that for each distinct weight.
        """
        if not self.is_torch:
            return self._call_own(output, target, samples, weight)
        if self.is_summed:  # the step divides by the count, which a sum has to make up for
            return self.function(output, target) * samples, samples
        if weight is None:
            return self.function(output, target), self._count(output, target)
        losses = self._unreduced(output, target)
        if self._takes_labels(target):
            return _weighted(losses, self._label_weights(target), weight)
        return _weighted(losses, None, weight)[0], self._count(output, target) * weight.mean()

    def over_samples(self, *arguments: Tensor, samples: int) -> tuple[Tensor, Count]:
        """The same for a loss of pairs or triplets, which has one value for each sample."""
        value = self.function(*arguments)
        if self.is_torch and not self.is_summed:
            return value, samples
        return value.mean() * samples, samples

    def _call_own(self, output: Any, target: Any, samples: int, weight: Tensor | None) -> tuple[Tensor, Count]:
        value = self.function(output, target)
        if not isinstance(value, Tensor):
            raise Refused(f"task.loss: {self.name} must return a tensor, but returned {type(value).__name__}.")
        has_labels = isinstance(target, Tensor) and target.dtype == torch.int64
        if value.ndim == 0:
            count = self._count_labels(target) if has_labels else samples
            if isinstance(count, Tensor) or count == 0:  # torch's mean over no labels is NaN
                value = torch.where(torch.as_tensor(count > 0), value, 0)
            return value * count, count
        counted = None
        if has_labels and value.numel() == target.numel():
            counted = (target != self.ignore_index).view_as(value)
            value = torch.where(counted, value, 0)
        if weight is not None and (len(value) == len(weight) or counted is not None):
            return _weighted(value, counted, weight)
        return value.sum(), value.numel() if counted is None else counted.sum()

    def _count_labels(self, labels: Tensor) -> Count:
        """How many are not ignored."""
        if labels.is_cpu:  # NumPy, at this size, takes a fifth of the time
            return int(np.count_nonzero(labels.numpy() != self.ignore_index))
        return (labels != self.ignore_index).sum()

    def _takes_labels(self, target: Tensor) -> bool:
        return isinstance(self.function, nn.CrossEntropyLoss | nn.NLLLoss) and not target.is_floating_point()

    def _label_weights(self, labels: Tensor) -> Tensor:
        """How much each label counts: its class's weight, or nothing if it is ignored."""
        counted, class_weights = labels != self.ignore_index, getattr(self.function, "weight", None)
        return counted if class_weights is None else class_weights[labels * counted] * counted

    def _count(self, output: Tensor, target: Tensor) -> Count:
        """What torch's own mean divides by."""
        function: Any = self.function
        if self._takes_labels(target):
            return self._count_labels(target) if function.weight is None else self._label_weights(target).sum()
        if isinstance(function, nn.CrossEntropyLoss):
            return target.numel() // target.shape[1]
        by_sample = nn.MultiMarginLoss | nn.MultiLabelMarginLoss | nn.MultiLabelSoftMarginLoss | nn.KLDivLoss
        if isinstance(function, by_sample):
            return len(output)
        if output.shape == target.shape:
            return target.numel()
        return math.prod(np.broadcast_shapes(output.shape, target.shape))


def _weighted(losses: Tensor, counts: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The sum and count under a weight for each sample. `counts` says what each loss counts for, if that is not 1."""
    weight = weight.to(losses.dtype)
    losses = losses.reshape(len(weight), -1)
    sample_counts = losses.shape[1] if counts is None else counts.reshape(len(weight), -1).sum(1)
    return (losses.sum(1) * weight).sum(), (sample_counts * weight).sum()


def final_activation(output: Tensor) -> str | None:
    """`softmax` or `sigmoid`, if that is the last thing the model computes."""
    operation = final_operation(output).lower()
    return next((name for name in ("softmax", "sigmoid") if operation.startswith(name)), None)


def final_operation(output: Tensor) -> str:
    """Autograd's name for the last thing that the model computes, reshapes aside."""
    node: Any = output.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node.name() if node else ""


def _as_torch_class(chosen: Component) -> Component:
    """A functional loss as its class, which knows its weights and ignored label, and lists of weights as tensors."""
    name = chosen.name.replace("binary_cross_entropy", "bce")
    if ".functional." in chosen.target and _simplified(name) in map(_simplified, _TORCH_LOSSES):
        chosen = replace(chosen, target=f"torch.nn.{_torch_name(name)}", partial=False)
    weights = {name: chosen.args[name] for name in ("weight", "pos_weight") if chosen.args.get(name) is not None}
    try:
        tensors = {name: torch.tensor(value, dtype=torch.float32) for name, value in weights.items()}
    except (TypeError, ValueError):
        raise Refused(f"{chosen.where(next(iter(weights)))}: expected a list of numbers.") from None
    return replace(chosen, args=chosen.args | tensors)


def _simplified(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").removesuffix("loss")


def _torch_name(name: str) -> str:
    known = _ALIASES | {_simplified(loss): loss for loss in _TORCH_LOSSES}
    if _simplified(name) not in known:
        raise Refused(f"task.loss: torch.nn has no loss {name!r}. {suggest(f'{_simplified(name)}loss', _TORCH_LOSSES)}")
    return known[_simplified(name)]
