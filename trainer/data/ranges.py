"""Many ranges of numbers at once."""

import numpy as np
from numpy.typing import NDArray


def ranges(starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray[np.int64]:
    """The numbers from each start up to its stop, one range after another."""
    lengths = (stops - starts).clip(min=0)
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
