"""Decide what each column of a file of series is for, and so the layout of its grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer.data.readers.series.frequency import Frequency
from trainer.data.readers.series.grid import Layout
from trainer.data.readers.series.ids import find_ids, in_time_order
from trainer.data.readers.series.time_columns import find_roles
from trainer.data.readers.series.times import are_dates, read_times
from trainer.data.readers.table.columns import Column
from trainer.data.readers.table.spellings import READERS
from trainer.data.readers.table.store import Store
from trainer.errors import Refused

MOST_WORDS = 50


@dataclass(frozen=True)
class Named:
    """The columns that the config names, as the file spells them."""

    targets: list[str]
    times: list[str]
    ids: list[str] | None
    known: list[str]
    inputs: list[str]  # every column of numbers that is neither a constant nor an identifier


def as_stored(column: Column, named: Named, columns: Sequence[Column]) -> Column:
    """The column with the kind to store it as. Which columns hold the time and the id is decided on what is stored."""
    if column.name in named.targets and (not column.reader or column.kind == "date"):
        raise Refused(f"data.target: {column.name} holds {column.kind} values, not numbers.")
    if column.name in named.known and column.kind in ("date", "empty"):
        raise Refused(f"data.known: {column.name} holds {column.kind} values, not numbers or words.")
    is_needed = column.name in (*named.times, *(named.ids or ()), *named.known)
    if column.kind in ("date", "empty") or (column.kind == "boolean" and column.name not in (named.ids or ())):
        return column
    if column.name in named.targets:
        return replace(column, kind="number")
    may_be_id = column.is_label if named.ids is None else column.name in named.ids  # so 007 keeps its zeros
    if may_be_id or column.kind in ("category", "text"):
        return replace(column, kind="category")
    if column.kind == "number":
        return column
    dates = [other.reader for other in columns if other.kind == "date"]
    if column.reader:
        kind = READERS[column.reader][0]
        # A date that never changes is part of the time only beside times of day.
        return replace(column, kind=kind) if kind != "date" or is_needed or set(dates) == {"clock"} else column
    # Words that never repeat may be times, such as 2024Q3. Beside dates they are row names, and slow to store.
    return replace(column, kind="category") if is_needed or not dates else column


def find_layout(store: Store, named: Named, frequency: float | str | None, takes_words: bool) -> Layout:
    roles = find_roles(store, named.times, {*named.targets, *(named.ids or ()), *named.known})
    if both := set(roles) & {*named.targets, *named.known}:
        raise Refused(f"{both.pop()} holds the time, so it cannot be in data.target or data.known.")
    times, ids = read_times(store, roles), named.ids
    if ids is None:
        ids = find_ids(store, times, bool(roles), taken={*roles, *named.targets, *named.known})
    if both := set(ids) & {*named.targets, *named.known}:
        raise Refused(f"{both.pop()} tells the series apart, so it cannot be in data.target or data.known.")

    free = [column for column in store.columns if column.name not in (*roles, *ids)]
    wanted = {*named.inputs, *named.targets, *named.known}
    numbers = [column.name for column in free if column.kind in ("number", "boolean") and column.name in wanted]
    words = {column.name: store.vocabularies[column.name] for column in free if column.kind == "category"}
    categories = _categories(words, named.known) if takes_words else {}

    if frequency is not None:
        step = Frequency.parse(frequency, are_dates(roles)) if roles else Frequency()
    elif roles and not np.isnan(times).all():
        rows, series = in_time_order(store, times, ids)
        step = Frequency.of(times[rows], np.diff(times[rows])[series[1:] == series[:-1]], are_dates(roles))
    else:
        step = Frequency()
    return Layout(roles, numbers, categories, ids, step)


def _categories(words: dict[str, list[str]], known: Sequence[str]) -> dict[str, list[str]]:
    """The columns of words that have few enough to give each a column. A blank is none of them."""
    for name in known:
        if len(words.get(name, ())) > MOST_WORDS:
            raise Refused(f"data.known: {name} has {len(words[name]):,} values, and the most is {MOST_WORDS}.")
    few = {name: sorted(filter(None, values)) for name, values in words.items() if len(values) <= MOST_WORDS}
    return {name: values for name, values in few.items() if len(words[name]) > 1 or name in known}
