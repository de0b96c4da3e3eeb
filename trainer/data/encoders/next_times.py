"""The times that a forecast is for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_DAY = 86_400


def times_after(times: NDArray[np.float64], count: int, are_dates: bool) -> list[Any]:
    """The next times at the series' usual spacing, by the calendar if that is months or working days."""
    step, ahead = float(np.median(np.diff(times))) if len(times) > 1 else 1.0, np.arange(1, count + 1)
    if not are_dates:
        return [int(each) if each.is_integer() else each for each in (times[-1] + step * ahead).tolist()]
    days = (times // _DAY).astype("datetime64[D]")
    if step >= 28 * _DAY and len(set(np.diff(times))) > 1:
        month = days[-1].astype("datetime64[M]")
        months = month + round(step / (30.44 * _DAY)) * ahead
        ends = (months + 1).astype("datetime64[D]") - 1
        at_month_end = (days[-1] + 1).astype("datetime64[M]") != month
        same_day = months.astype("datetime64[D]") + (days[-1] - month.astype("datetime64[D]"))
        later = ends if at_month_end else np.minimum(same_day, ends)
    elif step == _DAY and len(days) > 7 and np.is_busday(days).all():
        later = np.busday_offset(days[-1], ahead)
    else:
        unit = "ms" if step % 1 else "s" if (times % _DAY).any() else "D"
        later = ((times[-1] + step * ahead) * 1000).round().astype("datetime64[ms]").astype(f"datetime64[{unit}]")
    return [str(each).replace("T", " ") for each in later]
