"""Text for people: numbers, durations, commands, and users' own text kept harmless."""

import json
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

FORMULA, NUMBER = r"^(\s*[=+@-]|[\t\r])", r"^[+-]?[\d.,]+([eE][+-]?\d+)?$"


def console() -> Console:
    """Escape codes go to a terminal only, and nothing that is printed is read as markup."""
    live = sys.stdout.isatty()
    return Console(markup=False, emoji=False, highlight=False, force_terminal=live, width=None if live else 200)


def harmless(text: object) -> str:
    """With control characters spelt out, so that a file's content cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], str(text))


def as_text_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula, marked as text. Numbers stay as they are."""
    return f"'{value}" if isinstance(value, str) and re.match(FORMULA, value) and not re.match(NUMBER, value) else value


def plain(text: object, style: str = "") -> Text:
    return Text(harmless(text), style)


def table(*headings: str, right: int = 0) -> Table:
    """A table without lines, whose last `right` columns hold numbers."""
    result = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headings))
    for index, heading in enumerate(headings):
        side: Any = "right" if index >= len(headings) - right else "left"
        result.add_column(plain(heading), justify=side, overflow="fold")
    return result


def rows_table(rows: Sequence[Mapping[str, object]], right: int = 0) -> Table:
    result = table(*rows[0], right=right)
    for row in rows:
        result.add_row(*map(plain, row.values()))
    return result


def by_split(metrics: dict[str, float], baseline: dict[str, float], baseline_name: str) -> list[dict[str, str]]:
    """A row for each split and for the baseline, and a column for each metric."""
    names = dict.fromkeys(key.partition("/")[2] for key in metrics)
    rows = [(split, split, metrics) for split in dict.fromkeys(key.partition("/")[0] for key in metrics)]
    rows += [(f"baseline: {baseline_name}", key.partition("/")[0], baseline) for key in list(baseline)[:1]]
    return [
        {" ": label, **{name: number(values.get(f"{split}/{name}")) for name in names}} for label, split, values in rows
    ]


def number(value: float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, int) or abs(value) >= 10_000:
        return f"{value:,.0f}" if abs(value) < 1e12 else f"{value:.3g}"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 10 else f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def short(path: Path) -> str:
    """Relative to the working directory, where it lies within."""
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else str(path)


def command(*words: str) -> str:
    return shlex.join(["trainer", *words])


def worth_a_line(count: int) -> bool:
    """In redirected output: the first sixteen of anything, and then four each time their number doubles."""
    return count <= 16 or count % 2 ** (count.bit_length() - 3) == 0


def value(setting: object) -> str:
    """A config value, briefly."""
    if isinstance(setting, float):
        return f"{setting:.4g}"
    return setting if isinstance(setting, str) else json.dumps(setting, default=str)
