"""What a report's page is made of."""

from dataclasses import dataclass, field
from typing import Any

from trainer.report.plots import Plots


@dataclass
class Card:
    """An image or a text, with some facts about it."""

    facts: dict[str, str]
    image_url: str = ""
    text: str = ""


@dataclass
class Section:
    """A heading and a text, above some figures, a table of `rows`, and cards."""

    heading: str
    text: str = ""
    rows: list[dict[str, Any]] = field(default_factory=list)
    plots: Plots = field(default_factory=Plots)
    cards: list[Card] = field(default_factory=list)
