"""Predict sequences without their padding, which would otherwise be given labels or values of its own."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from trainer.data.batch import Padded
from trainer.data.loading.gathered import arrange
from trainer.data.loading.samples import named_inputs
from trainer.schema import Schema


def predict_by_length(predict: Callable[[Any], dict[str, Any]], inputs: Any, schema: Schema) -> dict[str, Any]:
    """Call `predict` on the samples of each length, and give its columns as lists in the samples' own order."""
    fields = list(named_inputs(inputs).values())
    lengths = [field.mask.sum(1).tolist() for field in fields if isinstance(field, Padded)]
    if not lengths:
        return predict(inputs)
    groups = defaultdict(list)
    for row, own_lengths in enumerate(zip(*lengths, strict=True)):
        groups[own_lengths].append(row)
    columns: dict[str, list[Any]] = defaultdict(lambda: [None] * len(lengths[0]))
    for rows in groups.values():
        for name, values in predict(arrange([_unpadded(field, rows) for field in fields], schema)).items():
            for row, value in zip(rows, values.tolist() if isinstance(values, Tensor) else values, strict=True):
                columns[name][row] = value
    return dict(columns)


def _unpadded(field: Any, rows: list[int]) -> Any:
    """Some rows of a field, all of one length."""
    if isinstance(field, Padded):
        length = int(field.mask[rows[0]].sum())
        return Padded(field.values[rows, :length], field.mask[rows, :length])
    return field[rows] if isinstance(field, Tensor) else [field[row] for row in rows]
