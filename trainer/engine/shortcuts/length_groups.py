"""Run a padded batch as a few groups of like length, so that little of the work is on padding."""

from functools import partial

import torch
from torch import Tensor, nn

from trainer.config.component import is_our_class
from trainer.engine.objective import Objective
from trainer.models.recurrent import Recurrent
from trainer.models.transformer import Transformer
from trainer.torch_internals import has_hooks

_LEAST_SAVING = 256  # padded steps, which is about what one more call of a small model costs


def group_by_length(objective: Objective) -> None:
    """For our own sequence models, whose output for a sample depends neither on its padding nor on other samples."""
    model, choices = objective.model, objective.runner.choices
    gives_one_row = type(model) in (Recurrent, Transformer) and not model.per_step
    # A GPU would wait while the lengths are read, and under fsdp every replica must call each block equally often.
    may_call_often = choices.device == "cpu" and not choices.compile and choices.strategy != "fsdp"
    if gives_one_row and may_call_often and is_our_class(objective.task):
        objective.call_instead(partial(_forward_in_groups, model))


def _forward_in_groups(model: nn.Module, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is None or any(map(has_hooks, model.modules())):
        return model(inputs, mask=mask)
    lengths, order = mask.sum(1).clamp(min=1).sort(stable=True)
    groups = _groups(lengths, order)
    if len(groups) == 1:
        return model(inputs, mask=mask)
    outputs = []
    for group_lengths, rows in groups:
        longest = int(group_lengths[-1])
        outputs.append(model(inputs[rows, :longest], mask=mask[rows, :longest]))
    return torch.cat(outputs)[order.argsort()]


def _groups(lengths: Tensor, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Cut rising lengths, with their rows, wherever that saves enough padding."""
    savings = (lengths[-1] - lengths) * torch.arange(1, len(lengths) + 1)  # of a cut after each row
    if savings.max() < _LEAST_SAVING:
        return [(lengths, rows)]
    cut = int(savings.argmax()) + 1
    return _groups(lengths[:cut], rows[:cut]) + _groups(lengths[cut:], rows[cut:])
