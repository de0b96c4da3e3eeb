"""What a target means: classes, several labels at once, or values."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.loading.order import Rows
from trainer.data.source import TargetKind
from trainer.errors import Refused, abridge
from trainer.schema import Field, name_dims

IGNORED = -100  # torch's label for a position that does not count
MOST_INFERRED_CLASSES = 20
MAX_CLASSES = 100_000
_MOST_STATISTICS = 10_000


def describe_target(
    values: NDArray[Any], shape: tuple[int | None, ...], kind: TargetKind, where: str, ignored: int = IGNORED
) -> Field:
    """The field for a target with these values, one row for each sample where its shape is fixed.

    `ignored` is the number that the loss skips, which is no class.
    """
    dims = name_dims(shape, image=False)
    if values.dtype.kind in "OSU":
        if kind == "values":
            raise Refused(f"{where}: regression needs numbers, but the target holds text: {abridge(values.flat[:3])}.")
        return Field(dims, shape, "int64", _within_limit(np.unique(values.astype(str)).tolist(), where))
    is_float = values.dtype.kind == "f"
    if kind in ("values", "unused") or (kind == "raw" and is_float):
        return Field(dims, shape, "float32")
    distinct = np.unique(values)
    labels = distinct[distinct != ignored] if len(distinct) > 1 else distinct
    fractional = labels[(labels % 1 != 0) | (abs(labels) > 2**53)] if is_float else labels[:0]
    if kind in ("classes", "tokens") and len(fractional):
        raise Refused(
            f"{where}: classification needs whole numbers or names, but the target holds {fractional[0]:g}. "
            "Use task=regression for values."
        )
    if kind == "infer" and (len(fractional) or not 1 < len(labels) <= MOST_INFERRED_CLASSES):
        return Field(dims, shape, "float32")
    numbers = [int(label) for label in labels]
    if kind == "raw":
        countable = numbers[0] >= 0 and numbers[-1] < MAX_CLASSES
        return Field(dims, shape, "int64", tuple(range(numbers[-1] + 1)) if countable else None, ignore_index=ignored)
    # Labels from zero up are already indices, so a class that happens to be absent keeps its place.
    are_indices = numbers[0] == 0 and numbers[-1] < 2 * len(numbers) + MOST_INFERRED_CLASSES
    # Numbering them anew could give a class the ignored number.
    are_indices = are_indices or (ignored >= 0 and numbers[0] >= 0)
    classes = _within_limit(range(numbers[-1] + 1) if are_indices else numbers, where)
    return Field(dims, shape, "int64", classes, ignore_index=ignored)


def with_statistics(
    field: Field, targets: Callable[[Rows], NDArray[Any]], rows: Rows, standardise: bool = True
) -> Field:
    """The field with what the training rows tell of it: enough for a trivial baseline, and to standardise values."""
    has_a_row_each = len(field.shape) <= (field.dtype == "float32")
    if not has_a_row_each or max(field.numel or 0, len(field.classes or ())) > _MOST_STATISTICS:
        return field
    values = targets(rows[:: 1 + len(rows) * (field.numel or 1) // 1_000_000])
    if field.dtype == "int64":
        labels = values[(values >= 0) & (values != field.ignore_index)]
        counts = np.bincount(labels, minlength=len(field.classes)) if field.classes else np.empty(0)
        return replace(field, mean=tuple((counts / max(1, len(labels))).tolist()))
    values = values.reshape(len(values), -1).astype(np.float64)
    scale = tuple(spread or 1.0 for spread in values.std(0).tolist()) if standardise and not field.multi_label else ()
    return replace(field, mean=tuple(values.mean(0).tolist()), scale=scale)


def encode_target(values: NDArray[Any], field: Field, where: str) -> NDArray[Any]:
    """A split's targets as the field has them."""
    if field.classes and field.shape == () and values.ndim == 2:
        values = values[:, 0] if values.shape[1] == 1 else values.argmax(1)
    if not field.admits(values.shape[1:]) or (values.dtype.kind in "SU" and not field.classes):
        found = f"{values.dtype} {list(values.shape[1:])}"
        raise Refused(f"{where}: the target is {found} for each sample, but the training target is {field}.")
    if not field.classes or field.multi_label:
        return values
    return encode_classes(values, field.classes, where, ignored=field.ignore_index)


def encode_classes(
    values: NDArray[Any], classes: tuple[int | str, ...], where: str, advice: str = "", ignored: int = IGNORED
) -> NDArray[np.int64]:
    """Each label's index among the classes."""
    distinct, inverse = np.unique(values.astype(str) if isinstance(classes[0], str) else values, return_inverse=True)
    index_of: dict[int | str, int] = {ignored: ignored, **{label: index for index, label in enumerate(classes)}}
    if unknown := [label for label in distinct.tolist() if label not in index_of]:
        raise Refused(
            f"{where} has labels that the training data lacks: {abridge(map(repr, unknown))}. "
            f"The training labels are {abridge(map(repr, classes))}.{advice}"
        )
    return np.array([index_of[label] for label in distinct.tolist()], np.int64)[inverse].reshape(values.shape)


def _within_limit(classes: Any, where: str) -> tuple[int | str, ...]:
    if len(classes) > MAX_CLASSES:
        raise Refused(f"{where}: the target has {len(classes):,} classes; the limit is {MAX_CLASSES:,}.")
    return tuple(classes)
