"""The spacing of a series' steps: found from its times or given in `data.frequency`, and counted along."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.readers.series.times import DAY, Times
from trainer.errors import Refused

_MONTH = 30.44 * DAY
# Each unit's spellings, and what it is in the units of `Frequency`.
_SPELLINGS = {
    "s|sec|seconds?": ("seconds", 1),
    "t|min|minutes?": ("seconds", 60),
    "h|hours?|hourly": ("seconds", 3_600),
    "d|days?|daily": ("seconds", DAY),
    "w|weeks?|weekly": ("seconds", 7 * DAY),
    "b|weekdays?|business": ("weekdays", 1),
    "m|ms|me|months?|monthly": ("months", 1),
    "q|qs|qe|quarters?|quarterly": ("months", 3),
    "y|ys|ye|a|years?|yearly|annual": ("months", 12),
}
_NAMED_SIZES = {
    "seconds": {"week": 7 * DAY, "day": DAY, "hour": 3_600, "minute": 60},
    "months": {"year": 12, "quarter": 3},
}
_SIXTIETHS = np.array([1, 2, 5, 10, 15, 20, 30])
# The steps that a clock which wavers a little is taken to be aiming at.
_ROUND_SECONDS = np.concatenate([_SIXTIETHS, 60 * _SIXTIETHS, 3_600 * np.array([1, 2, 3, 4, 6, 8, 12, 24, 168, 336])])
_LONGEST_NATURAL_SEASON = 288


@dataclass(frozen=True)
class Frequency:
    """A step is `count` of `unit`: seconds, weekdays, months, `number` for plain numbers, or `rows` for no grid."""

    unit: str = "rows"
    count: float = 1

    @classmethod
    def parse(cls, text: float | str, are_dates: bool) -> "Frequency":
        if text == "rows":
            return cls()
        found = re.fullmatch(r"(\d+\.?\d*)? ?([a-z]*)", str(text).lower())
        count, word = (float(found[1] or 1), found[2]) if found else (0, "")
        if count > 0 and not are_dates and not word:
            return cls("number", count)
        for spellings, (unit, size) in _SPELLINGS.items():
            if count > 0 and are_dates and re.fullmatch(spellings, word) and (unit == "seconds" or count % 1 == 0):
                return cls(unit, count * size)
        expected = "a step such as 15min, hour, day, weekday, week, month, quarter or year" if are_dates else "a number"
        raise Refused(f"data.frequency={text}: for these times, expected {expected}, or `rows` to space them evenly.")

    @classmethod
    def of(cls, times: Times, intervals: Times, are_dates: bool) -> "Frequency":
        """The usual step, from the `intervals` between the successive times of each series."""
        intervals = intervals[intervals > 0]
        if not len(intervals):
            return cls("seconds", DAY) if are_dates else cls("number")
        step, is_exact = _usual_interval(intervals)
        if not are_dates:
            return cls("number", step)
        months = round(step / _MONTH)
        if months and abs(step - months * _MONTH) < 3 * DAY:
            is_fixed = (intervals % step == 0).mean() > 0.9 and len(intervals) > 3  # every 28 or 30 days, say
            if not is_fixed:
                return cls("months", months)
        nearest = float(_ROUND_SECONDS[np.abs(np.log(_ROUND_SECONDS / step)).argmin()])
        if not is_exact and abs(step / nearest - 1) < 0.35:
            step = nearest
        if step == DAY and len(times) > 7 and np.is_busday(_days(times)).all():
            return cls("weekdays")
        return cls("seconds", step)

    @property
    def seconds(self) -> float | None:
        """About how long a step is; None where the times are no dates."""
        size = {"seconds": 1, "weekdays": DAY, "months": _MONTH}.get(self.unit)
        return size and size * self.count

    def steps_between(self, start: Times, stop: Times) -> NDArray[np.int64]:
        """To the nearest step."""
        if self.unit == "weekdays":
            units = np.busday_count(_days(start), _days(stop)).astype(np.float64)
        elif self.unit == "months":
            units = (_days(stop).astype("datetime64[M]") - _days(start).astype("datetime64[M]")).astype(np.float64)
        else:
            units = stop - start
        return np.rint(units / self.count).astype(np.int64)

    def floor(self, times: Times) -> Times:
        """The start of the step that each time falls in. Weeks start on Monday."""
        if self.unit == "months":
            months = _days(times).astype("datetime64[M]").astype(np.int64) // int(self.count) * int(self.count)
            return months.astype("datetime64[M]").astype("datetime64[s]").astype(np.float64)
        step = self.seconds or self.count
        offset = 4 * DAY if step % (7 * DAY) == 0 else 0  # 1970 began on a Thursday
        return (times - offset) // step * step + offset

    def shift(self, times: Times, steps: NDArray[Any]) -> Times:
        """The times so many steps later, or earlier if negative. The last day of a month leads to another's last."""
        if self.unit not in ("weekdays", "months"):
            return times + self.count * steps
        days, count = _days(times), int(self.count) * steps
        if self.unit == "weekdays":
            later = np.busday_offset(days, count, roll="backward")
        else:
            month = days.astype("datetime64[M]")
            later_month = month + count.astype("timedelta64[M]")
            same_days = later_month.astype("datetime64[D]") + (days - month.astype("datetime64[D]"))
            last_days = _last_day(later_month)
            later = np.where(days == _last_day(month), last_days, np.minimum(same_days, last_days))
        return later.astype(np.float64) * DAY + times % DAY

    def natural_season(self) -> int | None:
        """The steps in an hour, day, week or year, whichever such data usually repeats by; None if there is none."""
        if self.unit == "months":
            return int(12 // self.count) if self.count < 12 and 12 % self.count == 0 else None
        if self.unit == "weekdays":
            return 5 if self.count == 1 else None
        if self.unit != "seconds":
            return None
        for cycle in (DAY, 3_600, 7 * DAY, 364 * DAY):
            if cycle % self.count == 0 and 1 < cycle / self.count <= _LONGEST_NATURAL_SEASON:
                return int(cycle / self.count)
        return None

    def __str__(self) -> str:
        if self.unit == "number":
            return f"{self.count:g}"
        sizes = _NAMED_SIZES.get(self.unit, {})
        name = next((name for name, size in sizes.items() if self.count % size == 0), self.unit.removesuffix("s"))
        count = self.count / sizes.get(name, 1)
        return f"{count:g} {name}" if count == 1 else f"{count:g} {name}s"


def _usual_interval(intervals: Times) -> tuple[float, bool]:
    """The interval of one step, and whether most steps are exactly that long. Absent rows only lengthen intervals."""
    intervals = intervals[:: 1 + len(intervals) // 200_000]
    short = np.quantile(intervals, 0.15, method="lower")
    single = intervals[(intervals > 0.6 * short) & (intervals < 1.6 * short)]
    values, counts = np.unique(single, return_counts=True)
    commonest = float(values[counts.argmax()])
    is_exact = counts.max() > 0.5 * len(single)
    # Fractions such as twelfths are rounded in the file, and their mean is the truer step.
    step = commonest if is_exact and commonest.is_integer() else float(single.mean())
    is_regular = (np.abs(intervals / step - np.rint(intervals / step).clip(min=1)) < 0.25).mean() > 0.7
    return (step, bool(is_exact)) if is_regular else (float(np.median(intervals)), False)


def _days(times: Times) -> NDArray[np.datetime64]:
    return (times // DAY).astype(np.int64).astype("datetime64[D]")


def _last_day(months: NDArray[np.datetime64]) -> NDArray[np.datetime64]:
    return (months + np.timedelta64(1, "M")).astype("datetime64[D]") - np.timedelta64(1, "D")
