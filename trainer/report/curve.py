"""A line chart in Braille characters, each of which is two dots wide and four high."""

import math
from collections.abc import Sequence

_DOTS = ((0x40, 0x04, 0x02, 0x01), (0x80, 0x20, 0x10, 0x08))  # by column, from the bottom up


def curve(values: Sequence[float], width: int, height: int) -> list[str]:
    """The rows of a chart of at least two values, labelled on the left, on a log scale if all are positive."""
    columns = []
    for column in range(2 * width):
        place = column * (len(values) - 1) / (2 * width - 1)
        left, right = values[math.floor(place)], values[math.ceil(place)]
        columns.append(left + (right - left) * (place % 1))
    scaled = [math.log(value) for value in columns] if min(columns) > 0 else columns
    low, span = min(scaled), max(scaled) - min(scaled) or 1
    cells = [[0x2800] * width for _ in range(height)]
    for column, value in enumerate(scaled):
        level = round((value - low) / span * (4 * height - 1))
        cells[height - 1 - level // 4][column // 2] |= _DOTS[column % 2][level % 4]
    labels = {0: f"{max(columns):.3g}", height - 1: f"{min(columns):.3g}"}
    return [f"{labels.get(row, ''):>9} │{''.join(map(chr, cells[row]))}" for row in range(height)]
