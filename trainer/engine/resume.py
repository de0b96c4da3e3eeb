"""Take up a run from its folder: what may differ from last time, and what may not."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from trainer.config.saved import differences, read_saved, with_values
from trainer.config.settings import Config
from trainer.data.encoders.encoder import Encoder
from trainer.engine.build import wants_range_test
from trainer.engine.recipes import left_to_us
from trainer.engine.state import Session
from trainer.errors import Refused
from trainer.optim.scheduler import takes_optimizer
from trainer.schema import Schema
from trainer.store.checkpoints import Checkpoints, Parts
from trainer.store.folder import Record, RunFolder, check_same_data, locked, refuse_if_taken

Changes = dict[str, tuple[Any, Any]]  # each key with its old and new value
Notice = Callable[[str], None]

_CHANGEABLE = (
    *(f"train.{name}" for name in ("epochs", "steps", "patience", "micro_batch_size", "clip_norm", "*_every")),
    *("checkpoint.*", "runner.*", "run.*", "loggers*", "data.workers", "data.memory_limit"),
    "data*path",  # files may move; their content is checked
)


@dataclass
class Earlier:
    """What the folder of a run that is being continued holds."""

    config: Config  # as it goes on
    encoder: Encoder | None
    record: Record
    changes: Changes
    parts: Parts | None


def open_earlier(config: Config, held: ExitStack, notice: Notice) -> Earlier | None:
    """None for a new run. The folder of an earlier one is locked for as long as `held` is."""
    if config.run.dir is None:
        return None
    folder = RunFolder(config.run.dir)
    if not (config.run.resume and folder.holds_run()):
        refuse_if_taken(folder.path)
        return None
    held.enter_context(locked(folder.path))
    saved, record = read_saved(folder.config_file), folder.record()
    # The command that began the run may be given again, and what it left open has been settled since.
    if config.recipe:
        config = with_values(replace(config, recipe=None), left_to_us(config, record.derived))
    if wants_range_test(config):
        config = with_values(config, {"optim.lr": saved.optim.component.args.get("lr")})
    changes = _allowed_changes(saved, config)
    return Earlier(config, folder.encoder(), record, changes, Checkpoints(folder.path).load_newest(notice))


def go_on(session: Session, record: Record, earlier: Earlier, notice: Notice) -> None:
    """Restore the session, and carry the run's history over into its new record."""
    _check_same_inputs(earlier.record, record, notice)
    session.restore(earlier.parts or {})
    _check_length(session, earlier.changes, notice)
    record.signatures, record.overrides = earlier.record.signatures, list(earlier.record.overrides)
    record.derived = earlier.record.derived
    for key, (before, after) in earlier.changes.items():
        record.overrides.append({"step": session.progress.step, "key": key, "from": before, "to": after})
        notice(f"{key} changes from {before} to {after}.")


def _allowed_changes(old: Config, new: Config) -> Changes:
    """Any other change would make it another run, and is refused."""
    changeable = _CHANGEABLE if takes_optimizer(new.schedule) else (*_CHANGEABLE, "optim.lr")
    changes = differences(old, new)
    refused = [
        f"{key} was {json.dumps(before, default=str)} and cannot become {json.dumps(after, default=str)} on resume."
        for key, (before, after) in changes.items()
        if not any(fnmatchcase(key, pattern) for pattern in changeable)
    ]
    if refused:
        advice = f"To train afresh with that: trainer fit config={new.run.dir}/config.yaml ..."
        raise Refused("\n".join([*refused, advice]))
    return changes


def _check_same_inputs(old: Record, new: Record, notice: Notice) -> None:
    changed_modules = [name for name, digest in old.modules.items() if new.modules.get(name, digest) != digest]
    for name in changed_modules:
        notice(f"Your module {name} has changed since this run last trained.")
    check_same_data(old.fingerprints, new.fingerprints)
    before, now = (Schema.from_json(each.schema) for each in (old, new))
    # Statistics are left aside, since two machines may differ in their last digits.
    pairs = zip(before.inputs.values(), now.inputs.values(), strict=False)
    fits = all(field.dtype == then.dtype and field.admits(then.shape) for then, field in pairs)
    fits = fits and (list(before.inputs), str(before.target)) == (list(now.inputs), str(now.target))
    if not fits:
        began, has = (f"{each.describe_inputs()} to {each.target}" for each in (before, now))
        raise Refused(f"The data no longer has the schema that the run began with: {began}, now {has}.")


def _check_length(session: Session, changes: Changes, notice: Notice) -> None:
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
