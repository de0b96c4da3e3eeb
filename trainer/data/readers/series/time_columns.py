"""Find the columns that give each row's time, and the role of each."""

import re
from collections.abc import Collection

import numpy as np

from trainer.data.readers.series.times import (
    DAY,
    DIGITS,
    PARTS,
    SECONDS_IN,
    UNIX_TICKS,
    Times,
    as_numbers,
    from_digits,
    period_start,
    read_times,
)
from trainer.data.readers.table.columns import Column
from trainer.data.readers.table.store import Store
from trainer.errors import Refused

_LONE_PARTS = ("day_of_year", "week", "month", "quarter")  # each makes a date with the year alone; the finest first
_NAMED_LIKE_TIME = re.compile(
    r"t|ds|dt|ts|step|period|year|yr|quarter|month|week|day|hour|yearmonth|yyyymm.*|.*date(key|id)?|.*timestamp|"
    r"(date|unix|epoch)?time(step|idx|index)?"
)


def find_roles(store: Store, given: list[str], taken: Collection[str]) -> dict[str, str]:
    """The columns of time, among those `given` in `data.time` or else among all that are not `taken`. May be empty."""
    stored = [column for column in store.columns if column.kind in ("number", "date", "category")]
    columns = [column for column in stored if column.name not in taken]
    named = [column for column in columns if column.name in given]
    candidates = named or columns
    for column in sorted(candidates, key=lambda column: column.kind != "date"):
        if role := _role_as_whole_date(store, column, bool(given)):
            roles = {column.name: role} | _time_of_day(store, column.name, role, named if len(named) > 1 else columns)
            break
    else:
        roles = _split_date(store, candidates) or _plain_number(store, candidates, bool(given))
    if unused := [name for name in given if name not in roles]:
        raise Refused(
            f"data.time: {unused[0]} does not hold times. Name a column of dates or of numbers, or columns such as "
            "year, month and day."
        )
    return roles


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _role_as_whole_date(store: Store, column: Column, is_given: bool) -> str | None:
    """None unless the column holds a date by itself."""
    if column.kind == "date":
        return None if column.reader == "clock" else "date"
    if column.kind == "category":
        spellings = [spelling for spelling in store.vocabularies[column.name][:100] if spelling]
        if spellings and all(np.isfinite(period_start(spelling)) for spelling in spellings):
            return "period"
    sample = as_numbers(store, column.name, "", every=1 + len(store) // 1_000)
    sample = sample[~np.isnan(sample)]
    return _role_of_numbers(sample, plain_name(column.name), is_given) if len(sample) else None


def _role_of_numbers(sample: Times, name: str, is_given: bool) -> str | None:
    """How these numbers spell dates, if they do."""
    is_named = is_given or _NAMED_LIKE_TIME.fullmatch(name)
    if is_named and _are_serial_dates(sample, name):
        return "serial"
    if not (sample % 1).any():
        for role, digits in DIGITS.items():
            # Eight digits seldom make a date by chance in every row, but six do.
            if (is_named or (digits >= 8 and np.ptp(sample))) and np.isfinite(from_digits(sample, digits)).all():
                return role
    for role, per_second in UNIX_TICKS.items():
        if is_named and sample.min() > 3e8 * per_second and sample.max() < 5e9 * per_second:
            return role
    return None


def _are_serial_dates(sample: Times, name: str) -> bool:
    """Whether the numbers in a column of time count days as a spreadsheet does, between 1927 and 2064."""
    if sample.min() < 10_000 or sample.max() >= 60_000:
        return False
    if re.search("date|stamp|^d[st]$", name):
        return True
    if name in ("day", "week", "month", "quarter", "period", "yearmonth"):
        return bool(sample.min() >= 30_000)  # 20241 is likelier to be a quarter
    # A `time` or a `step` may be any number. But one such as 45292.041667 is on the minute, and no round decimal.
    return _are_whole(sample * 24 * 60) and not _are_whole(sample * 1_000)


def _are_whole(numbers: Times) -> bool:
    return bool(np.abs(numbers - np.rint(numbers)).max() < 0.01)


def _time_of_day(store: Store, name: str, role: str, columns: list[Column]) -> dict[str, str]:
    """The columns that add a time of day to a date."""
    for column in columns:
        if column.reader == "clock":
            return {column.name: "clock"}
    parts = _parts_among(store, columns)
    if "hour" not in parts or np.nansum(read_times(store, {name: role}) % DAY):
        return {}
    return {parts[part]: part for part in SECONDS_IN if part in parts}


def _split_date(store: Store, columns: list[Column]) -> dict[str, str]:
    parts = _parts_among(store, columns)
    if "year" not in parts:
        return {}
    if "month" in parts and "day" in parts:
        used = ["month", "day"]
    else:
        used = [part for part in _LONE_PARTS if part in parts][:1]
    if not used and len(np.unique(as_numbers(store, parts["year"], "year"))) == 1:
        return {}
    roles = {parts[part]: part for part in ["year", *used]}
    if not {"day", "day_of_year"} & set(used):
        return roles
    clocks = {column.name: "clock" for column in columns if column.reader == "clock"}
    return roles | (dict(list(clocks.items())[:1]) or {parts[part]: part for part in SECONDS_IN if part in parts})


def _parts_among(store: Store, columns: list[Column]) -> dict[str, str]:
    """For each part of a time, the column that is named for it and holds such values."""
    found: dict[str, str] = {}
    for column in columns:
        for part, (names, least, greatest) in PARTS.items():
            if part not in found and column.kind != "date" and re.fullmatch(names, plain_name(column.name)):
                values = as_numbers(store, column.name, part)
                values = values[~np.isnan(values)]
                if len(values) and values.min() >= least and values.max() <= greatest and not (values % 1).any():
                    found[part] = column.name
    return found


def _plain_number(store: Store, columns: list[Column], is_given: bool) -> dict[str, str]:
    """A column that counts steps. Unasked, it must be named so, and be neither a measurement nor a part of a cycle."""
    for column in columns:
        if is_given and column.reader:
            return {column.name: "number"}
        if column.kind == "number" and _NAMED_LIKE_TIME.fullmatch(plain_name(column.name)):
            values = as_numbers(store, column.name, "")
            steps = np.diff(np.unique(values[~np.isnan(values)]))
            is_even = len(steps) and np.isclose(steps, np.median(steps), rtol=0.05).mean() > 0.5
            is_cyclic = _parts_among(store, [column]) and len(steps) + 1 < len(values)
            if (is_even or (np.diff(values) > 0).all()) and not is_cyclic:
                return {column.name: "number"}
    return {}
