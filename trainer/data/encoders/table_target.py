"""A table's target columns as classes, labels or values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.encoders.targets import MAX_CLASSES, MOST_INFERRED_CLASSES, describe_target, encode_classes
from trainer.data.readers.table.columns import Column
from trainer.data.readers.table.spellings import word_keys
from trainer.data.readers.table.store import Store
from trainer.data.source import TargetKind
from trainer.errors import Refused
from trainer.schema import Field

Targets = Callable[[NDArray[np.integer]], NDArray[Any]]


def as_target(column: Column, kind: TargetKind, is_alone: bool) -> Column:
    """A target is never left out: it holds numbers, or else the names of classes."""
    if column.kind in ("empty", "constant"):
        raise Refused(f"data.target: the column {column.name} is {column.kind}, so there is nothing to predict.")
    if column.reader in ("point", "comma") or (column.kind == "boolean" and not is_alone):
        return replace(column, kind="boolean" if column.kind == "boolean" else "number")
    if not is_alone or kind == "values":
        raise Refused(
            f"data.target: {'regression needs' if is_alone else 'several targets need'} numbers, but {column.name} "
            f"holds {column.kind} values."
        )
    if column.kind != "boolean" and column.kind != "category" and kind == "infer":
        raise Refused(
            f"data.target: {column.name} holds {column.kind} values ({column.extent}), not numbers or classes. "
            "If each value is a class, set task=classification."
        )
    return replace(column, kind="category", reader=None)


def describe(store: Store, names: Sequence[str], kind: TargetKind, renamed: Mapping[str, str]) -> Field:
    if names[0] in store.vocabularies:
        spelt = _class_names(store, names[0], renamed)
        first_spelling = dict(zip(reversed(word_keys(spelt)), reversed(spelt), strict=True))
        labels = sorted(filter(None, first_spelling.values()), key=lambda label: (label.casefold(), label))
        describe_target(np.array(labels), (), kind, "data.target")  # for its limit
        return Field((), (), "int64", tuple(labels), columns=tuple(names))
    most = MAX_CLASSES if kind == "classes" else MOST_INFERRED_CLASSES
    distinct = [_distinct(store.values(name), most) for name in names]
    if len(names) == 1:
        kind = "values" if kind == "raw" and len(distinct[0]) > most else kind
        return replace(describe_target(distinct[0], (), kind, "data.target"), columns=tuple(names))
    if kind != "values" and all(set(each) <= {0, 1} for each in distinct):
        return Field(("labels",), (len(names),), "float32", tuple(names), multi_label=True, columns=tuple(names))
    if kind == "classes":
        raise Refused("data.target: to be classified, several targets must each be yes or no.")
    return Field(("features",), (len(names),), "float32", columns=tuple(names))


def encoder(store: Store, field: Field, renamed: Mapping[str, str], where: str) -> Targets:
    """A function from rows to their targets. Labels that training never saw are refused at once."""
    name, classes = field.columns[0], field.classes
    if classes and name in store.vocabularies:
        spelt, label_of = _class_names(store, name, renamed), dict(zip(word_keys(classes), classes, strict=True))
        label_of[""] = classes[0]  # the rows that had no label are gone
        labels = [label_of.get(key, spelling) for key, spelling in zip(word_keys(spelt), spelt, strict=True)]
        advice = " Map them with data.labels, as in 'data.labels={theirs: ours}'."
        lookup = encode_classes(np.array(labels), classes, where, advice)
        return lambda rows: lookup[store.values(name)[rows]]
    if classes and not field.multi_label:
        encode_classes(_distinct(store.values(name), MAX_CLASSES), classes, where)
        return lambda rows: np.searchsorted(classes, store.values(name)[rows])
    places = [store.place(each) for each in field.columns]
    return lambda rows: store.arrays["numbers"][rows[:, None], places] if field.shape else store.values(name)[rows]


def _class_names(store: Store, name: str, renamed: Mapping[str, str]) -> list[str]:
    mapping = dict(zip(word_keys(renamed), map(str, renamed.values()), strict=True))
    spelt = store.vocabularies[name]
    return [mapping.get(key, spelling) for key, spelling in zip(word_keys(spelt), spelt, strict=True)]


def _distinct(values: NDArray[np.float64], most: int) -> NDArray[np.float64]:
    """All of them or, if there are more than `most`, at least that many."""
    found = np.empty(0)
    for piece in cache.in_pieces(values):
        if len(found := np.union1d(found, piece)) > most:
            break
    return found
