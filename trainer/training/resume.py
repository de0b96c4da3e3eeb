"""What may differ when a run goes on, and what may not."""

import json
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from trainer.config.saved import differences
from trainer.config.settings import Config
from trainer.errors import Refused
from trainer.optim.scheduler import takes_optimizer
from trainer.runs.folder import Record, check_same_data
from trainer.schema import Schema
from trainer.training.session import Session

_CHANGEABLE = (
    *(f"train.{name}" for name in ("epochs", "steps", "patience", "micro_batch_size", "clip_norm", "*_every")),
    *("checkpoint.*", "runner.*", "run.*", "loggers*", "data.workers", "data.memory_limit"),
    "data*path",  # files may move; their content is checked
)


def allowed_changes(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """Each changed key with its old and new value. Any other change would make it another run, and is refused."""
    changeable = _CHANGEABLE if takes_optimizer(new.schedule) else (*_CHANGEABLE, "optim.lr")
    changes = differences(old, new)
    refused = [
        f"{key} was {json.dumps(before, default=str)} and cannot become {json.dumps(after, default=str)} on resume."
        for key, (before, after) in changes.items()
        if not any(fnmatchcase(key, pattern) for pattern in changeable)
    ]
    if refused:
        raise Refused(
            "\n".join([*refused, f"To train afresh with that: trainer fit config={new.run.dir}/config.yaml ..."])
        )
    return changes


def check_same_inputs(old: Record, new: Record, notice: Callable[[str], None]) -> None:
    changed_modules = [name for name, digest in old.modules.items() if new.modules.get(name, digest) != digest]
    for name in changed_modules:
        notice(f"Your module {name} has changed since this run last trained.")
    check_same_data(old.fingerprints, new.fingerprints)
    before, now = (_outline(Schema.from_json(each.schema)) for each in (old, new))
    if before != now:
        raise Refused(f"The data no longer has the schema that the run began with: {before}, now {now}.")


def _outline(schema: Schema) -> str:
    """Without statistics, in whose last digits two machines may differ."""
    return f"{schema.describe_inputs()} to {schema.target}"


def check_length(session: Session, changes: dict[str, tuple[Any, Any]], notice: Callable[[str], None]) -> None:
    train, progress = session.config.train, session.progress
    key = "train.steps" if train.steps else "train.epochs"
    if key not in changes:
        return
    done = progress.step if train.steps else progress.epoch + bool(progress.position)
    if changes[key][1] < done:
        raise Refused(f"{key} was {changes[key][0]} and cannot become {changes[key][1]}: the run has reached {done}.")
    if session.scheduler.needs_length:
        notice(
            f"The schedule now spans {key}={changes[key][1]}. From step {progress.step} on, the learning rate is that "
            "of a run of this length, so it may jump."
        )
