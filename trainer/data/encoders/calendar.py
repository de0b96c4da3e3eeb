"""Where in the day, week, month and year a time falls, as numbers for a model."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from trainer.data.readers.series.times import DAY, Times

Features = NDArray[np.float32]
_YEAR = 365.2425 * DAY


def _waves(turns: Times, count: int) -> Features:
    angles = 2 * np.pi * (turns % 1)[:, None] * np.arange(1, count + 1)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1, dtype=np.float32)


def _one_hot(places: NDArray[np.int64], count: int) -> Features:
    return np.eye(count, dtype=np.float32)[places]


def _months(times: Times) -> NDArray[np.datetime64]:
    return times.astype("datetime64[s]").astype("datetime64[M]")


def _day_of_month(times: Times) -> Features:
    """The last day has a place of its own, whatever its number."""
    days = (times - _months(times).astype("datetime64[s]").astype(np.float64)) // DAY
    return _one_hot(np.where(_months(times + DAY) == _months(times), days, 30).astype(np.int64), 31)


_FEATURES: dict[str, Callable[[Times], Features]] = {
    "time_of_day": lambda times: _waves(times / DAY, 2),
    "day_of_week": lambda times: _one_hot((times // DAY % 7).astype(np.int64), 7),
    "day_of_month": _day_of_month,
    "month": lambda times: _one_hot(_months(times).astype(np.int64) % 12, 12),
    "time_of_year": lambda times: _waves(times / _YEAR, 4),
}


def features(times: Times, cycles: Sequence[str]) -> Features:
    """[*times.shape, features]."""
    distinct, places = np.unique(times, return_inverse=True)
    return np.concatenate([_FEATURES[cycle](distinct) for cycle in cycles], axis=1)[places]


def width(cycles: Sequence[str]) -> int:
    return sum(_FEATURES[cycle](np.zeros(1)).shape[1] for cycle in cycles)


def cycles_for(step: float | None, length: int) -> tuple[list[str], list[str]]:
    """The cycles to give for a forecast's first step, and those to give for every step.

    `step` is in seconds. A cycle counts only if `length` steps show it more than once, or it would pass for a trend.
    """
    if step is None:
        return [], []
    span = step * length
    at_first_step = {
        "time_of_day": step < DAY and span >= 3 * DAY,
        "day_of_week": step < 7 * DAY and span >= 21 * DAY,
        "month": 28 * DAY <= step < _YEAR / 1.5 and span >= 2 * _YEAR,
        "time_of_year": step < DAY and span >= 2 * _YEAR,
    }
    at_every_step = {
        "day_of_month": step == DAY and span >= _YEAR / 2,
        "time_of_year": DAY <= step < 28 * DAY and span >= 2 * _YEAR,
    }
    return (
        [name for name, counts in at_first_step.items() if counts],
        [name for name, counts in at_every_step.items() if counts],
    )
