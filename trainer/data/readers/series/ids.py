"""Find the columns that tell the series of a long file apart."""

import re
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trainer.data.readers.series.time_columns import plain_name
from trainer.data.readers.series.times import Times
from trainer.data.readers.table.spellings import MONTH_NAMES
from trainer.data.readers.table.store import Store
from trainer.errors import Refused

Codes = NDArray[np.int64]

_NAMED_LIKE_SERIES = re.compile(
    r"(unique|series|store|shop|item|product|sku|sensor|device|meter|station|site|machine|host|server|city|country|"
    r"region|location|branch|ticker|symbol|customer|patient|subject)(id|name|no|nbr|number|code)?|id"
)
_NAMED_LIKE_CALENDAR = re.compile(
    r".*(day|week|month|quarter|year|hour|minute|shift|season|period|time)(name|no|number)?|dow"
)
_CALENDAR_WORDS = {*MONTH_NAMES, *"mon tue wed thu fri sat sun am pm day nig".split()}
_MOST_CANDIDATES, _MOST_ID_COLUMNS = 12, 4


def series_numbers(store: Store, ids: Sequence[str], rows: NDArray[np.integer] | slice = slice(None)) -> Codes:
    """For each of these rows, the number of its series: from 0, in the order in which the file first has them."""
    numbers = np.zeros(len(store), np.int64)[rows]
    for name in ids:
        numbers = _numbered(numbers * len(store) + _numbered(store.values(name)[rows]))
    return numbers


def in_time_order(store: Store, times: Times, ids: Sequence[str]) -> tuple[Codes, Codes]:
    """The rows that have a time, by series and then by time, and the number of the series that each belongs to."""
    rows = np.flatnonzero(~np.isnan(times))
    numbers, times = series_numbers(store, ids, rows), times[rows]
    if np.where(numbers[1:] == numbers[:-1], times[1:] >= times[:-1], numbers[1:] > numbers[:-1]).all():
        return rows, numbers
    order = np.lexsort((times, numbers))
    return rows[order], numbers[order]


def is_rare(repeats: int, rows: int) -> bool:
    """Whether so few repeated times may be a clock put back in autumn, or a row entered twice."""
    return repeats <= rows / 100 + 1


def find_ids(store: Store, times: Times, has_times: bool, taken: Collection[str]) -> list[str]:
    """No columns for a file of one series, or if none accounts for its repeated times. `taken` have other uses."""
    candidates = _candidates(store, taken)
    named = [name for name in candidates if _NAMED_LIKE_SERIES.fullmatch(plain_name(name))]
    if not candidates or not has_times:
        return [name for name in named if _has_long_groups(store, [name])]
    rows = np.flatnonzero(~np.isnan(times))
    rows = rows[np.argsort(times[rows], kind="stable")]
    if is_rare(int((np.diff(times[rows]) == 0).sum()), len(rows)):
        found = [name for name in candidates if name in named or _reports_by_turns(store, name, rows, times)]
    else:
        found = _parting_repeats(store, candidates, rows, times)
        # Two stores may never have been open at once, so that the repeats do not show their column to matter.
        found += [name for name in named if found and name not in found]
    return _without_redundant(store, [name for name in found if _has_long_groups(store, [name])])


def _numbered(values: NDArray[Any]) -> Codes:
    """Each distinct value gets a number, in the order of first appearance."""
    return pa.array(values).dictionary_encode().indices.to_numpy().astype(np.int64)


def _candidates(store: Store, taken: Collection[str]) -> list[str]:
    """Columns of words, then of whole numbers, whose values repeat. Those named like a series come first."""
    found = []
    for column in sorted(store.columns, key=lambda column: column.kind != "category"):
        if column.name in taken or column.kind not in ("category", "number", "boolean"):
            continue
        if _NAMED_LIKE_CALENDAR.fullmatch(plain_name(column.name)):
            continue
        values = store.values(column.name)
        sample = values[:: 1 + len(values) // 1_000]
        if column.kind == "category" or not (column.missing or (sample % 1).any()):
            found.append(column.name)
    found.sort(key=lambda name: not _NAMED_LIKE_SERIES.fullmatch(plain_name(name)))
    return [name for name in found[:_MOST_CANDIDATES] if _has_long_groups(store, [name])]


def _has_long_groups(store: Store, ids: list[str]) -> bool:
    return 1 < series_numbers(store, ids).max() + 1 <= len(store) / 3


def _without_redundant(store: Store, ids: list[str]) -> list[str]:
    """A store's number and its name say the same, and its region says no more."""
    for name in reversed(ids[1:] + ids[:1]):
        others = [other for other in ids if other != name]
        if others and series_numbers(store, others).max() == series_numbers(store, ids).max():
            ids = others
    return [column.name for column in store.columns if column.name in ids]


def _parting_repeats(store: Store, candidates: list[str], rows: Codes, times: Times) -> list[str]:
    """The columns that part the rows into the fewest series, each with its own steady run of times."""
    _, starts, counts = np.unique(times[rows], return_index=True, return_counts=True)
    busiest = np.argsort(-counts, kind="stable")[: max(3, 2_000 // counts.max())]
    sample = np.concatenate([rows[starts[moment] : starts[moment] + counts[moment]] for moment in busiest])
    parting: dict[tuple[str, ...], int] = {}
    for size in range(1, _MOST_ID_COLUMNS + 1):
        for ids in combinations(candidates, size):
            if any(set(fewer) <= set(ids) for fewer in parting):
                continue
            # The busiest moments rule most choices out, at little cost.
            if (_intervals(series_numbers(store, ids, sample), times[sample]) == 0).mean() > 0.2:
                continue
            numbers = series_numbers(store, ids, rows)
            intervals = _intervals(numbers, times[rows])
            is_dense = len(intervals) >= len(rows) / 2 and _steadiness(intervals) > 0.4
            if is_rare(int((intervals == 0).sum()), len(rows)) and (is_dense or set(ids) <= set(store.vocabularies)):
                parting[ids] = int(numbers.max())
    return list(min(parting, key=parting.__getitem__, default=()))


def _reports_by_turns(store: Store, name: str, rows: Codes, times: Times) -> bool:
    """Whether a column's values mark series that never report at the same moment. Refuses where that is in doubt."""
    words = store.vocabularies.get(name, [])
    if words and all(word[:3].lower() in _CALENDAR_WORDS for word in words if word):
        return False
    numbers = series_numbers(store, [name], rows)
    if (np.diff(numbers) != 0).mean() < 0.3:  # long stretches of one value are a state of one series
        return False
    in_file_order = numbers[np.argsort(rows)]
    if (np.diff(in_file_order) != 0).sum() == numbers.max():  # the file lists one series after another
        return True
    merged, apart = np.diff(times[rows]), _intervals(numbers, times[rows])
    if _steadiness(merged) < 0.7:
        is_steadier_apart = _steadiness(apart) > max(0.5, _steadiness(merged))
        return is_steadier_apart or (bool(words) and _levels_differ(store, rows, numbers))
    if words and _steadiness(apart) > 0.7:
        raise Refused(
            f"The rows take turns by {name}, so each of its values may be a series that reports at its own moments. "
            f"If so, set data.id={name}. If this is one series, set data.id=[]."
        )
    return False


def _levels_differ(store: Store, rows: Codes, numbers: Codes) -> bool:
    """Whether some column of numbers jumps far more from row to row than it does within each group."""
    order = np.argsort(numbers, kind="stable")
    for column in store.columns:
        if column.kind == "number":
            values = store.values(column.name)[rows]
            if np.nanmean(np.abs(np.diff(values[order]))) < 0.5 * np.nanmean(np.abs(np.diff(values))):
                return True
    return False


def _intervals(numbers: Codes, times: Times) -> Times:
    """Between the successive times of each series."""
    order = np.lexsort((times, numbers))
    intervals = np.diff(times[order])[np.diff(numbers[order]) == 0]
    return intervals if len(intervals) else np.ones(1)


def _steadiness(intervals: Times) -> float:
    """The share of the intervals that are about the usual one."""
    usual = np.quantile(intervals, 0.4, method="lower")
    return float((np.abs(intervals - usual) <= 0.15 * usual).mean())
