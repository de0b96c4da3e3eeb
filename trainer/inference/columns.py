"""Predictions as named columns, which is how `predict`, `predict_table` and the server all give them."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from trainer.schema import Field

if TYPE_CHECKING:
    import pyarrow as pa

Columns = dict[str, Any]  # lists, or NumPy or Arrow arrays, all of one length


def flattened(predicted: dict[str, Any], target: Field | None) -> Columns:
    """What `Task.predict` gave, with a column for each class's probability and for each of several targets."""
    columns: Columns = {}
    for name, values in predicted.items():
        labels = _labels(name, target)
        if isinstance(values, Mapping | tuple):  # the several outputs of a model, under a task of the user's own
            parts = values.items() if isinstance(values, Mapping) else enumerate(values)
            columns |= flattened({f"{name}_{key}": part for key, part in parts if part is not None}, None)
        elif not isinstance(values, Tensor):
            columns[name] = values
        elif values[0].numel() == 1:
            columns[name] = values.flatten().numpy()
        elif values.ndim == 2 and values.shape[1] == len(labels):
            stem = "probability" if name == "probabilities" else name
            columns |= dict(zip((f"{stem}_{label}" for label in labels), values.T.contiguous().numpy(), strict=True))
        else:
            columns[name] = values.tolist()
    return columns


def with_inputs(inputs: dict[str, Any], predictions: dict[str, Any]) -> dict[str, Any]:
    """Some input columns and then the predictions. An input that has the name of a prediction gets a prefix."""
    return {f"input_{name}" if name in predictions else name: values for name, values in inputs.items()} | predictions


def as_table(pieces: Iterable[Columns]) -> "pa.Table":
    import pyarrow as pa

    return pa.concat_tables(map(pa.table, pieces), promote_options="permissive")


def _labels(name: str, target: Field | None) -> tuple[int | str, ...]:
    if target is None:
        return ()
    return target.classes or () if name == "probabilities" else target.columns
