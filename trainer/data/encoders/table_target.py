"""A table's target columns as classes, labels or values."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.encoders.targets import MAX_CLASSES, MOST_INFERRED_CLASSES, describe_target, encode_classes
from trainer.data.loading.order import Rows
from trainer.data.readers.table.columns import Column
from trainer.data.readers.table.labels import in_one_spelling
from trainer.data.readers.table.spellings import word_keys
from trainer.data.readers.table.store import Store
from trainer.data.source import Request, TargetKind
from trainer.errors import Refused
from trainer.schema import Field

Targets = Callable[[Rows], NDArray[Any]]

_LONG_TAIL = 2.0  # the skewness past which a target is taken to have one


def as_target(column: Column, kind: TargetKind, is_alone: bool) -> Column:
    """The column in the kind that a target is stored as: numbers, or else the names of classes."""
    if column.kind in ("empty", "constant"):
        raise Refused(f"data.target: the column {column.name} is {column.kind}, so there is nothing to predict.")
    may_be_classes = is_alone and kind != "values"
    if column.is_label and may_be_classes:
        return replace(column, kind="category", reader=None, unit=None)
    if column.holds_numbers or (column.kind == "boolean" and not is_alone):
        return replace(column, kind="boolean" if column.kind == "boolean" else "number")
    if not may_be_classes:
        raise Refused(
            f"data.target: {'regression needs' if is_alone else 'several targets need'} numbers, but {column.name} "
            f"holds {column.kind} values."
        )
    if column.kind not in ("boolean", "category") and kind == "infer":
        raise Refused(
            f"data.target: {column.name} holds {column.kind} values ({column.extent}), not numbers or classes. "
            "If each value is a class, set task=classification."
        )
    return replace(column, kind="category", reader=None, width=1)


def describe(store: Store, request: Request, renamed: Mapping[str, str]) -> Field:
    """The field that the target columns make. Labels that match a class of an earlier run are spelt as it is."""
    names, kind = store.roles["targets"], request.target_kind
    known = (request.encoder and request.encoder.target.classes) or ()
    if names[0] in store.vocabularies:
        classes = set(class_names(store, names[0], renamed, known)) - {""}
        labels = sorted(classes, key=lambda label: (label.casefold(), label))
        describe_target(np.array(labels), (), kind, "data.target")  # for its limit
        return Field((), (), "int64", tuple(labels), columns=tuple(names))
    most = MAX_CLASSES if kind == "classes" else MOST_INFERRED_CLASSES
    distinct = [_distinct(store.values(name), most) for name in names]
    if len(names) == 1:
        kind = "values" if kind == "raw" and len(distinct[0]) > most else kind
        return replace(
            describe_target(distinct[0], (), kind, "data.target", request.ignore_index), columns=tuple(names)
        )
    if kind != "values" and all(set(values) <= {0, 1} for values in distinct):
        return Field(("labels",), (len(names),), "float32", tuple(names), multi_label=True, columns=tuple(names))
    if kind == "classes":
        raise Refused("data.target: to be classified, several targets must each be yes or no.")
    return Field(("features",), (len(names),), "float32", columns=tuple(names))


def with_shape(field: Field, store: Store, rows: Rows, earlier: Field | None) -> Field:
    """A field of values with whether its training rows are never negative, and long-tailed.

    Weights that were trained on the `earlier` target go on giving their output the meaning that it had.
    """
    if field.classes or not field.scale:
        return field
    never_negative = tuple(
        all(piece.min(initial=0) >= 0 for piece in cache.in_pieces(store.values(name), rows)) for name in field.columns
    )
    if earlier and earlier.columns == field.columns:
        never_negative = tuple(
            was and is_now for was, is_now in zip(earlier.never_negative, never_negative, strict=False)
        )
        long_tailed = earlier.long_tailed
    else:
        sample = rows[:: 1 + len(rows) // 100_000]
        values = np.concatenate(list(cache.in_pieces(store.values(field.columns[0]), sample)))
        long_tailed = bool(np.mean(((values - field.mean[0]) / field.scale[0]) ** 3) > _LONG_TAIL)
    if not long_tailed or never_negative != (True,) or not field.mean[0]:
        return replace(field, never_negative=never_negative)
    # The model then works in logarithms, where an odd row would be extrapolated exponentially.
    highest = max(piece.max(initial=0) for piece in cache.in_pieces(store.values(field.columns[0]), rows))
    return replace(field, never_negative=never_negative, ceiling=4 * float(highest))


def reader(store: Store, field: Field, renamed: Mapping[str, str], where: str) -> Targets:
    """A function from rows to their targets. Labels that training never saw are refused at once."""
    name, classes = field.columns[0], field.classes
    if classes and name in store.vocabularies:
        # The rows that had no label are gone, but its empty spelling is still listed.
        labels = [label or classes[0] for label in class_names(store, name, renamed, classes)]
        advice = " Map them with data.labels, as in 'data.labels={theirs: ours}'."
        lookup = encode_classes(np.array(labels), classes, where, advice)
        return lambda rows: lookup[store.values(name)[rows]]
    if classes and not field.multi_label:
        encode_classes(_distinct(store.values(name), MAX_CLASSES), classes, where, ignored=field.ignore_index)

        def indices(rows: Rows) -> NDArray[Any]:
            labels = store.values(name)[rows]
            return np.where(labels == field.ignore_index, field.ignore_index, np.searchsorted(classes, labels))

        return indices
    if not field.shape:
        return lambda rows: store.values(name)[rows]
    places = [store.place(column) for column in field.columns]
    return lambda rows: store.arrays["numbers"][rows[:, None], places]


def class_names(store: Store, name: str, renamed: Mapping[str, str], known: Iterable[object]) -> list[str]:
    """For each spelling in the column, the name of its class."""
    mapping = dict(zip(word_keys(renamed), map(str, renamed.values()), strict=True))
    spelt = store.vocabularies[name]
    mapped = [mapping.get(key, spelling) for key, spelling in zip(word_keys(spelt), spelt, strict=True)]
    return in_one_spelling(mapped, known)


def _distinct(values: NDArray[np.float64], most: int) -> NDArray[np.float64]:
    """All the distinct values or, if there are more than `most`, at least that many."""
    found = np.empty(0)
    for piece in cache.in_pieces(values):
        if len(found := np.union1d(found, piece)) > most:
            break
    return found
