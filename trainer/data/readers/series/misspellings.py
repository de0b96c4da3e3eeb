"""Point out the values of an id column that may be misspelt, since each would make a series of its own."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from trainer.errors import abridge

_FAR_FEWER = 20  # times as few rows as is usual


def doubts_about(column: str, values: Sequence[Any], row_counts: Sequence[int]) -> Iterator[str]:
    """Notices for the user, given the column's value in each series and how many rows that series has."""
    rows: Counter[str] = Counter()
    for value, count in zip(values, row_counts, strict=True):
        rows[str(value)] += count

    spellings = defaultdict(list)
    for value in rows:
        spellings[_letters_and_numbers(value)].append(value)
    if alike := [" and ".join(map(repr, group)) for group in spellings.values() if len(group) > 1]:
        yield f"These values of {column} look alike, but are taken as different series: {abridge(alike, 3)}."

    usual = sum(count**2 for count in rows.values()) / rows.total()  # over rows, so that many slips cannot sway it
    if rare := [f"{value!r} ({count:,})" for value, count in rows.items() if count * _FAR_FEWER < usual]:
        yield (
            f"Some values of {column} have very few rows: {abridge(rare, 3)}. Each is taken as a series of its own, "
            "so correct any that is misspelt."
        )


def _letters_and_numbers(value: str) -> tuple[str, ...]:
    """`Café 07`, `cafe-7` and `CAFE7` give the same."""
    parts = re.findall(r"\d+|[^\W\d_]", unicodedata.normalize("NFKD", value).casefold())
    return tuple(part.lstrip("0") for part in parts)
