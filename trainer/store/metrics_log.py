"""`metrics.jsonl`: one object for each step that was logged or evaluated."""

import json
from pathlib import Path

from trainer import disk
from trainer.store.result import finite_or_null

Row = dict[str, float]


class MetricsLog:
    def __init__(self, run: Path) -> None:
        self.path = run / "metrics.jsonl"

    def append(self, row: Row) -> None:
        with disk.writing(self.path), self.path.open("a") as file:
            file.write(json.dumps(finite_or_null(row)) + "\n")

    def sync(self) -> int:
        """Put the log on disk and return its length, for a checkpoint to remember."""
        with disk.writing(self.path):
            disk.sync(self.path)
        return self.path.stat().st_size

    def rewind(self, length: int) -> None:
        """Drop what was logged after a checkpoint, since those steps are about to be taken again."""
        with disk.writing(self.path), self.path.open("a") as file:
            file.truncate(min(length, file.tell()))

    def rows(self) -> list[Row]:
        """Every whole row, without its null values."""
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [{name: value for name, value in json.loads(line).items() if value is not None} for line in lines]
