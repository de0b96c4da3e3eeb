"""The validation metric that picks the best checkpoint, and its direction."""

from trainer.engine.dry_run.dry_run import DryRun
from trainer.errors import Refused, suggest
from trainer.store.result import higher_is_better
from trainer.tasks.task import Task


def monitor_direction(monitor: str, mode: str, where: str, task: Task, dry_run: DryRun, splits: list[str]) -> bool:
    """Whether higher is better for a monitored metric, which must be one that validation on `splits` gives."""
    directions: dict[str, bool | None] = {name: higher_is_better(name) for name in dry_run.logged_names}
    term_names = dry_run.term_names if splits else dry_run.training_names  # with no validation, it is never read
    directions |= dict.fromkeys(["loss", *term_names], False)
    for name, metric in task.metrics.items():
        directions[name] = higher_is_better(name) if metric.higher_is_better is None else metric.higher_is_better
    known = {f"{split}/{name}": direction for split in ("val", *splits) for name, direction in directions.items()}
    if monitor not in known:
        raise Refused(f"{where}: {monitor} is not among the validation metrics. {suggest(monitor, known)}")
    direction = known[monitor] if mode == "auto" else mode == "max"
    if direction is None:
        raise Refused(f"{where}: is a higher {monitor} better? Set train.monitor_mode to max or min.")
    return direction
