"""Read the columns that give each row's time as one number, and spell later times the same way.

Dates are seconds since 1970. A time that is a plain number, such as a step count, stays that number.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.readers.table.spellings import MONTH_NAMES, SERIAL_OF_1970
from trainer.data.readers.table.store import Store

Times = NDArray[np.float64]
Roles = Mapping[str, str]  # for each column, what it says of the time: "date", "yyyymmdd", "month" and so on

DAY = 86_400
SECONDS_IN = {"hour": 3_600, "minute": 60, "second": 1}
# The parts of a time that is split over columns: the names that each goes by, and its least and greatest value.
PARTS = {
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
DIGITS = {"yyyymm": 6, "yyyymmdd": 8, "yyyymmddhh": 10, "yyyymmddhhmm": 12, "yyyymmddhhmmss": 14}
UNIX_TICKS = {"unix": 1, "unix_ms": 1_000}  # in a second
_PERIOD = re.compile(r"(?P<year>\d{4})\W?(?P<unit>[qmw])(?P<number>\d\d?)")
_PERIOD_FIRST = re.compile(r"(?P<unit>[qmw])(?P<number>\d\d?)\W(?P<year>\d{4})")


def are_dates(roles: Roles) -> bool:
    return bool(roles) and "number" not in roles.values()


def read_times(store: Store, roles: Roles) -> Times:
    """Each row's time, or NaN where it has none. With no column of time, the rows are counted."""
    if not roles:
        return np.arange(len(store), dtype=np.float64)
    parts = {role: as_numbers(store, name, role) for name, role in roles.items()}
    first = next(iter(parts))  # the role that gives the date; the others may add a time of day
    if first == "year":
        times = _from_parts(parts)
    elif first in DIGITS:
        times = from_digits(parts[first], DIGITS[first])
    elif first in UNIX_TICKS:
        times = parts[first] / UNIX_TICKS[first]
    elif first == "serial":  # the fraction of a day is rounded in the file
        times = np.rint((parts[first] - SERIAL_OF_1970) * DAY)
    else:
        times = parts[first]
    for role, seconds in (SECONDS_IN | {"clock": 1}).items():
        if role in parts and role != first:
            times = times + seconds * parts[role]
    return times


def spell_times(times: Times, roles: Roles) -> dict[str, list[Any]]:
    """The times as columns of a forecast: numbers in the form that the file had them, and anything else as dates."""
    name, role = next(iter(roles.items()))
    if role == "number":
        return {name: [int(time) if time.is_integer() else time for time in times.round(9).tolist()]}
    if role in UNIX_TICKS:
        return {name: (times * UNIX_TICKS[role]).round().astype(np.int64).tolist()}
    if role == "year":
        parts = _to_parts(times, by_week="week" in roles.values())
        return {name: parts[role].tolist() for name, role in roles.items() if role in parts}
    if role in DIGITS and len(roles) == 1:
        stamps = times.round().astype("datetime64[s]").astype(str)
        return {name: [int(re.sub(r"\D", "", stamp)[: DIGITS[role]]) for stamp in stamps]}
    unit = "ms" if (times % 1).any() else "s" if (times % DAY).any() else "D"
    stamps = (times * 1_000).round().astype("datetime64[ms]").astype(f"datetime64[{unit}]")
    return {name: [str(stamp).replace("T", " ") for stamp in stamps]}


def as_numbers(store: Store, name: str, role: str, every: int = 1) -> Times:
    """A column's values. Words are read as its role calls for, and are NaN if they do not read that way."""
    values = store.values(name)[::every]
    if name not in store.vocabularies:
        return np.array(values)
    read = period_start if role == "period" else _word_as_number
    return np.array([read(spelling) for spelling in store.vocabularies[name]])[values]


def _word_as_number(word: str) -> float:
    """`7`, `Q3` or `March`."""
    if word[:3].lower() in MONTH_NAMES:
        return MONTH_NAMES.index(word[:3].lower()) + 1
    found = re.fullmatch(r"[qwm]?(\d{1,15})", word.lower())
    return float(found[1]) if found else np.nan


def period_start(word: str) -> float:
    """When `2024Q3`, `Q3 2024`, `2024M07` or `2024-W27` begins."""
    found = _PERIOD.fullmatch(word.lower()) or _PERIOD_FIRST.fullmatch(word.lower())
    if not found:
        return np.nan
    part = {"q": "quarter", "m": "month", "w": "week"}[found["unit"]]
    if not 1 <= int(found["number"]) <= PARTS[part][2]:
        return np.nan
    return float(_from_parts({"year": np.array([float(found["year"])]), part: np.array([float(found["number"])])})[0])


def from_digits(values: Times, digits: int) -> Times:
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
