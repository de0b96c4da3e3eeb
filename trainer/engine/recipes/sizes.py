"""What the recipes share: rounding for batch sizes and lengths."""

import math
from typing import Any

Values = dict[str, Any]  # by dotted config key


def power_of_two(near: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(near))))


def epochs_to_see(budget: int, samples: int, least: int, most: int) -> int:
    """As many epochs as it takes to see about `budget` samples."""
    return min(most, max(least, round(budget / samples)))
