"""What a run reports as it goes. The terminal, outside loggers and sweeps are all observers."""

from dataclasses import dataclass
from pathlib import Path

from trainer.config.settings import Config
from trainer.runs.metrics_log import Row
from trainer.runs.result import Result


@dataclass(frozen=True)
class Overview:
    dir: Path
    config: Config
    facts: dict[str, str]  # what is being trained on what, by heading
    step: int  # above zero on resume
    steps: int | None
    epochs: int | None
    validates: bool


class Observer:
    def notice(self, text: str) -> None:
        pass

    def started(self, overview: Overview) -> None:
        pass

    def advanced(self, step: int, epoch: int, samples_per_second: float) -> None:
        """Called a few times a second, not at every step."""

    def logged(self, row: Row) -> None:
        pass

    def should_prune(self, row: Row) -> bool:
        """Asked after each evaluation."""
        return False

    def ended(self, result: Result) -> None:
        pass
