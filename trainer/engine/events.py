"""What a run reports as it goes. The terminal, outside loggers and sweeps are all observers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.settings import Config
from trainer.store.metrics_log import Row
from trainer.store.result import Result


@dataclass(frozen=True)
class Overview:
    dir: Path
    config: Config
    facts: dict[str, str]  # what is being trained on what, by heading
    details: list[dict[str, str]]  # a table's columns
    step: int  # above zero on resume
    steps: int | None
    epochs: int | None
    validates: bool


class Observer:
    """Override the events that matter. The others go to `pass_on`, which drops them."""

    def notice(self, text: str) -> None:
        self.pass_on("notice", text)

    def preparing(self, what: str, done: int, total: int | None) -> None:
        self.pass_on("preparing", what, done, total)

    def started(self, overview: Overview) -> None:
        self.pass_on("started", overview)

    def advanced(self, step: int, epoch: int, samples_per_second: float) -> None:
        """Called a few times a second, not at every step."""
        self.pass_on("advanced", step, epoch, samples_per_second)

    def logged(self, row: Row) -> None:
        self.pass_on("logged", row)

    def should_prune(self, row: Row) -> bool:
        """Asked after each evaluation."""
        return bool(self.pass_on("should_prune", row))

    def ended(self, result: Result) -> None:
        self.pass_on("ended", result)

    def pass_on(self, event: str, *arguments: Any) -> Any:
        return None
