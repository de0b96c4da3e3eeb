"""What `result.json` holds, and what `trainer.fit` returns."""

import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from trainer import disk

Status = Literal["running", "paused", "finished", "stopped_early", "pruned", "failed"]
UNFINISHED = ("running", "paused", "failed")


@dataclass
class Result:
    dir: Path
    status: Status = "running"
    steps: int = 0
    seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)  # the best checkpoint's
    baseline: dict[str, float] = field(default_factory=dict)  # the same metrics for a trivial answer
    baseline_name: str = ""
    best_step: int | None = None
    refitted: bool = False  # predictions come from weights that were then trained on the held-out rows too
    time: dict[str, float] = field(default_factory=dict)  # seconds, by what they were spent on
    error: str | None = None
    signal: int | None = None  # the one that paused the run
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)

    def write(self) -> None:
        values = asdict(self) | {"metrics": finite_or_null(self.metrics), "baseline": finite_or_null(self.baseline)}
        del values["dir"]
        disk.write_json(self.dir / "result.json", values)

    @classmethod
    def read(cls, folder: Path) -> "Result":
        saved = disk.read_json(folder / "result.json") if (folder / "result.json").exists() else {}
        stored = {attribute.name for attribute in fields(cls)} - {"dir"}
        result = cls(folder, **{name: value for name, value in saved.items() if name in stored})
        result.metrics = {name: math.nan if value is None else value for name, value in result.metrics.items()}
        return result


def finite_or_null(values: dict[str, float]) -> dict[str, float | None]:
    """The values with None for NaN and infinity, which JSON lacks."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def higher_is_better(name: str) -> bool | None:
    """The direction of a metric, where its name tells."""
    words = set(name.lower().replace("/", "_").split("_"))
    if words & {"loss", "rmse", "mae", "mase", "pinball", "mse", "perplexity", "error", "cer"}:
        return False
    return True if words & {"accuracy", "auroc", "f1", "r2", "precision", "recall"} else None
