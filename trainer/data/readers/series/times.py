"""Find the columns that give each row's time, read them as one number, and spell later times the same way.

Dates are seconds since 1970. A time that is a plain number, such as a step count, stays that number.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.readers.table.columns import Column
from trainer.data.readers.table.store import Store
from trainer.errors import Refused

Times = NDArray[np.float64]
Roles = Mapping[str, str]  # for each column, what it says of the time: "date", "yyyymmdd", "month" and so on

DAY = 86_400
MONTH_NAMES = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_SECONDS = {"hour": 3_600, "minute": 60, "second": 1}
# The parts of a time that is split over columns: the names that each goes by, and its least and greatest value.
_PARTS = {
    "year": ("year|yr|yyyy", 1_000, 2_999),
    "quarter": ("quarter|qtr", 1, 4),
    "month": ("month|mon|mnth|mo|mm", 1, 12),
    "week": ("week|wk", 1, 53),
    "day": ("day|dd|dayofmonth", 1, 31),
    "day_of_year": ("day|doy|yday|dayofyear", 1, 366),
    "hour": ("hour|hr|hh", 0, 24),
    "minute": ("minute|min", 0, 59),
    "second": ("second|sec", 0, 59),
}
_LONE_PARTS = ("day_of_year", "week", "month", "quarter")  # each makes a date with the year alone; the finest first
_DIGITS = {"yyyymm": 6, "yyyymmdd": 8, "yyyymmddhh": 10, "yyyymmddhhmm": 12, "yyyymmddhhmmss": 14}
_UNIX = {"unix": 1, "unix_ms": 1_000}
_NAMED_LIKE_TIME = re.compile(
    r"t|ds|dt|ts|step|period|year|yr|quarter|month|week|day|hour|yearmonth|yyyymm.*|.*date(key|id)?|.*timestamp|"
    r"(date|unix|epoch)?time(step|idx|index)?"
)
_PERIOD = re.compile(r"(?P<year>\d{4})\W?(?P<unit>[qmw])(?P<number>\d\d?)")
_PERIOD_FIRST = re.compile(r"(?P<unit>[qmw])(?P<number>\d\d?)\W(?P<year>\d{4})")


def find_roles(store: Store, given: list[str], targets: Collection[str]) -> dict[str, str]:
    """The columns of time, among those `given` in `data.time` or else among all. Empty if there are none."""
    columns = [column for column in store.columns if column.name not in targets and _is_stored(column)]
    named = [column for column in columns if column.name in given]
    whole = next(
        filter(None, (_whole_date(store, column, bool(given)) for column in _dates_first(named or columns))), {}
    )
    if whole:
        roles = whole | _time_of_day(store, *next(iter(whole.items())), named if len(named) > 1 else columns)
    else:
        roles = _split_date(store, named or columns) or _plain_number(store, named or columns, bool(given))
    if unused := [name for name in given if name not in roles]:
        raise Refused(
            f"data.time: {unused[0]} does not hold times. Name a column of dates or of numbers, or columns such as "
            "year, month and day."
        )
    return roles


def are_dates(roles: Roles) -> bool:
    return bool(roles) and "number" not in roles.values()


def read_times(store: Store, roles: Roles) -> Times:
    """Each row's time, or NaN where it has none. With no column of time, the rows are counted."""
    if not roles:
        return np.arange(len(store), dtype=np.float64)
    parts = {role: _numbers(store, name, role) for name, role in roles.items()}
    first = next(iter(parts))
    if first == "year":
        times = _from_parts(parts)
    elif first in _DIGITS:
        times = _from_digits(parts[first], _DIGITS[first])
    else:
        times = parts[first] / _UNIX[first] if first in _UNIX else parts[first]
    for role, seconds in (_SECONDS | {"clock": 1}).items():
        if role in parts and role != first:
            times = times + seconds * parts[role]
    return times


def spell_times(times: Times, roles: Roles) -> dict[str, list[Any]]:
    """The times as columns of a forecast: numbers in the form that the file had them, and anything else as dates."""
    name, role = next(iter(roles.items()))
    if role == "number":
        return {name: [int(time) if time.is_integer() else time for time in times.round(9).tolist()]}
    if role in _UNIX:
        return {name: (times * _UNIX[role]).round().astype(np.int64).tolist()}
    if role == "year":
        parts = _to_parts(times, by_week="week" in roles.values())
        return {name: parts[role].tolist() for name, role in roles.items() if role in parts}
    if role in _DIGITS and len(roles) == 1:
        stamps = times.round().astype("datetime64[s]").astype(str)
        return {name: [int(re.sub(r"\D", "", stamp)[: _DIGITS[role]]) for stamp in stamps]}
    unit = "ms" if (times % 1).any() else "s" if (times % DAY).any() else "D"
    stamps = (times * 1_000).round().astype("datetime64[ms]").astype(f"datetime64[{unit}]")
    return {name: [str(stamp).replace("T", " ") for stamp in stamps]}


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _is_stored(column: Column) -> bool:
    return column.kind in ("number", "date", "category")


def _dates_first(columns: list[Column]) -> list[Column]:
    return sorted(columns, key=lambda column: column.kind != "date")


def _whole_date(store: Store, column: Column, is_given: bool) -> dict[str, str]:
    """The column's role, if it holds a date by itself."""
    name = column.name
    if column.kind == "date":
        return {} if column.reader == "clock" else {name: "date"}
    if column.kind == "category":
        spellings = [spelling for spelling in store.vocabularies[name][:100] if spelling]
        if spellings and all(np.isfinite(_period_start(spelling)) for spelling in spellings):
            return {name: "period"}
    sample = _numbers(store, name, "", every=1 + len(store) // 1_000)
    sample = sample[~np.isnan(sample)]
    if not len(sample) or (sample % 1).any():
        return {}
    is_named = is_given or _NAMED_LIKE_TIME.fullmatch(plain_name(name))
    for role, digits in _DIGITS.items():
        # Eight digits seldom make a date by chance in every row, but six do.
        if (is_named or (digits >= 8 and np.ptp(sample))) and np.isfinite(_from_digits(sample, digits)).all():
            return {name: role}
    for role, per_second in _UNIX.items():
        if is_named and sample.min() > 3e8 * per_second and sample.max() < 5e9 * per_second:
            return {name: role}
    return {}


def _time_of_day(store: Store, name: str, role: str, columns: list[Column]) -> dict[str, str]:
    """The columns that add a time of day to a date."""
    for column in columns:
        if column.reader == "clock":
            return {column.name: "clock"}
    parts = _parts_among(store, columns)
    if "hour" not in parts or np.nansum(read_times(store, {name: role}) % DAY):
        return {}
    return {parts[part]: part for part in _SECONDS if part in parts}


def _split_date(store: Store, columns: list[Column]) -> dict[str, str]:
    parts = _parts_among(store, columns)
    if "year" not in parts:
        return {}
    if "month" in parts and "day" in parts:
        used = ["month", "day"]
    else:
        used = [part for part in _LONE_PARTS if part in parts][:1]
    if not used and len(np.unique(_numbers(store, parts["year"], "year"))) == 1:
        return {}
    roles = {parts[part]: part for part in ["year", *used]}
    if not {"day", "day_of_year"} & set(used):
        return roles
    clocks = {column.name: "clock" for column in columns if column.reader == "clock"}
    return roles | (dict(list(clocks.items())[:1]) or {parts[part]: part for part in _SECONDS if part in parts})


def _parts_among(store: Store, columns: list[Column]) -> dict[str, str]:
    """For each part of a time, the column that is named for it and holds such values."""
    found: dict[str, str] = {}
    for column in columns:
        for part, (names, least, greatest) in _PARTS.items():
            if part not in found and column.kind != "date" and re.fullmatch(names, plain_name(column.name)):
                values = _numbers(store, column.name, part)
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
            values = _numbers(store, column.name, "")
            steps = np.diff(np.unique(values[~np.isnan(values)]))
            is_even = len(steps) and np.isclose(steps, np.median(steps), rtol=0.05).mean() > 0.5
            is_cyclic = _parts_among(store, [column]) and len(steps) + 1 < len(values)
            if (is_even or (np.diff(values) > 0).all()) and not is_cyclic:
                return {column.name: "number"}
    return {}


def _numbers(store: Store, name: str, role: str, every: int = 1) -> Times:
    """A column's values. Words are read as its role calls for, and are NaN if they do not read that way."""
    values = store.values(name)[::every]
    if name not in store.vocabularies:
        return np.array(values)
    read = _period_start if role == "period" else _word_as_number
    return np.array([read(spelling) for spelling in store.vocabularies[name]])[values]


def _word_as_number(word: str) -> float:
    """`7`, `Q3` or `March`."""
    if word[:3].lower() in MONTH_NAMES:
        return MONTH_NAMES.index(word[:3].lower()) + 1
    found = re.fullmatch(r"[qwm]?(\d{1,15})", word.lower())
    return float(found[1]) if found else np.nan


def _period_start(word: str) -> float:
    """When `2024Q3`, `Q3 2024`, `2024M07` or `2024-W27` begins."""
    found = _PERIOD.fullmatch(word.lower()) or _PERIOD_FIRST.fullmatch(word.lower())
    if not found:
        return np.nan
    part = {"q": "quarter", "m": "month", "w": "week"}[found["unit"]]
    if not 1 <= int(found["number"]) <= _PARTS[part][2]:
        return np.nan
    return float(_from_parts({"year": np.array([float(found["year"])]), part: np.array([float(found["number"])])})[0])


def _from_digits(values: Times, digits: int) -> Times:
    full = values * 10.0 ** (14 - digits)
    month, day, hour, minute, second = (full // 10.0**shift % 100 for shift in (8, 6, 4, 2, 0))
    year = full // 1e10
    dates = _from_parts({"year": year.clip(0, 9_999), "month": month, "day": day if digits > 6 else np.ones_like(day)})
    is_valid = (year >= 1_700) & (year < 2_200) & (hour <= 24) & (minute < 60) & (second < 60)
    return np.where(is_valid, dates + 3_600 * hour + 60 * minute + second, np.nan)


def _from_parts(parts: Mapping[str, Times]) -> Times:
    """The start of the day, week, month, quarter or year; NaN where there is no such date."""
    one = np.ones_like(parts["year"])
    month = parts.get("month", 3 * parts.get("quarter", one) - 2)
    day, months = parts.get("day", one), 12 * (parts["year"] - 1970) + month - 1
    first, following = (_first_day(np.nan_to_num(months) + later) for later in (0, 1))
    is_valid = np.isfinite(months) & (month >= 1) & (month <= 12) & (day >= 1) & (first + day <= following)
    days = first + day - 1 + parts.get("day_of_year", one) - 1
    if "week" in parts:  # by ISO 8601, the first week is the one with 4 January in it
        days = days + 3 - (days + 6) % 7 + 7 * (parts["week"] - 1)
    return np.where(is_valid, days * DAY, np.nan)


def _to_parts(times: Times, by_week: bool) -> dict[str, NDArray[np.int64]]:
    seconds = times.round().astype(np.int64)
    days = seconds // DAY + (3 if by_week else 0)  # a week belongs to the year of its Thursday
    months = days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
    return {
        "year": 1970 + months // 12,
        "quarter": months % 12 // 3 + 1,
        "month": months % 12 + 1,
        "week": (days - _first_day(months - months % 12)) // 7 + 1,
        "day": days - _first_day(months) + 1,
        "day_of_year": days - _first_day(months - months % 12) + 1,
        "hour": seconds % DAY // 3_600,
        "minute": seconds % 3_600 // 60,
        "second": seconds % 60,
    }


def _first_day(months: NDArray[Any]) -> NDArray[np.int64]:
    """Both are counted from 1970."""
    return months.astype(np.int64).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
