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

from trainer import urls

FORMULA, NUMBER = r"^(\s*[=+@-]|[\t\r])", r"^[+-]?[\d.,]+([eE][+-]?\d+)?$"


def console() -> Console:
    """A console that sends escape codes to a terminal only, and reads nothing that is printed as markup."""
    is_terminal = sys.stdout.isatty()
    return Console(
        markup=False,
        emoji=False,
        highlight=False,
        force_terminal=is_terminal,
        force_jupyter=False,  # or each line would become an HTML block of its own
        width=None if is_terminal else 200,
    )


def in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def harmless(text: object) -> str:
    """The text with control characters spelt out, so that a file's content cannot drive the terminal."""
    text = urls.shown(text) if isinstance(text, Path) else str(text)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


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
    """Metrics as a table: a row for each split, such as `val` or `val/night`, and a last one for the baseline."""
    names = dict.fromkeys(key.rpartition("/")[2] for key in metrics)

    def row(label: str, split: str, values: dict[str, float]) -> dict[str, str]:
        return {" ": label} | {name: number(values.get(f"{split}/{name}")) for name in names}

    rows = [row(split, split, metrics) for split in dict.fromkeys(key.rpartition("/")[0] for key in metrics)]
    if baseline:
        rows.append(row(f"baseline: {baseline_name}", next(iter(baseline)).rpartition("/")[0], baseline))
    return rows


def number(value: float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, int) or abs(value) >= 10_000:
        return f"{value:,.0f}" if abs(value) < 1e12 else f"{value:.3g}"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 10 or value == 0 else f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def short(path: Path) -> str:
    """The path relative to the working directory, if it lies within that; or the URL that it stands for."""
    if urls.copy_of(path):
        return urls.shown(path)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else str(path)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def command(*words: str) -> str:
    return shlex.join(["trainer", *words])


def worth_a_line(count: int) -> bool:
    """Whether redirected output shows this event: the first sixteen, then four each time their number doubles."""
    return count <= 16 or count % 2 ** (count.bit_length() - 3) == 0


def value(setting: object) -> str:
    """A config value, briefly."""
    if isinstance(setting, float):
        return f"{setting:.4g}"
    return setting if isinstance(setting, str) else json.dumps(setting, default=str)
