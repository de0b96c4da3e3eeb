"""Take up a run from its folder: what may differ from last time, and what may not."""

import json
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from trainer.config.fields import Trait
from trainer.config.imports import user_module_digests
from trainer.config.saved import differences, with_values
from trainer.config.secret import named_values
from trainer.config.settings import Config, ScheduleConfig, has_trait
from trainer.data.encoders.encoder import Encoder
from trainer.data.source import Data
from trainer.engine.recipes.origins import left_to_us
from trainer.engine.setup.prepare import wants_range_test
from trainer.engine.state import TrainState
from trainer.errors import Refused
from trainer.optim.scheduler import takes_optimizer
from trainer.schema import Schema
from trainer.store import trust
from trainer.store.checkpoints import Checkpoints, Stored
from trainer.store.folder import Record, RunFolder, check_same_data, locked, refuse_if_taken

Changes = dict[str, tuple[Any, Any]]  # each key with its old and new value
Notice = Callable[[str], None]


@dataclass
class Earlier:
    """What the folder of a run that is being continued holds."""

    config: Config  # as it goes on
    encoder: Encoder | None
    record: Record
    changes: Changes
    checkpoint: Stored | None


def open_earlier(config: Config, held: ExitStack, notice: Notice) -> Earlier | None:
    """None for a new run. The folder of an earlier one is locked for as long as `held` is."""
    if config.run.dir is None:
        return None
    folder = RunFolder(config.run.dir)
    if not (config.run.resume and folder.holds_run()):
        refuse_if_taken(folder.path)
        return None
    held.enter_context(locked(folder.path))
    saved, record, migrated = folder.saved_config(), folder.record(), folder.stored_config()
    # The command that began the run may be given again, and what it left open has been settled since.
    config = with_values(config, left_to_us(config, migrated.changed))
    if config.recipe:
        config = with_values(replace(config, recipe=None), left_to_us(config, record.derived))
    if wants_range_test(config):
        config = with_values(config, {"optim.lr": saved.optim.component.args.get("lr")})
    changes = _allowed_changes(saved, config)
    _check_secrets(config, record, notice)
    for text in migrated.notices:
        notice(text)
    return Earlier(config, folder.encoder(), record, changes, Checkpoints(folder.path).load_newest(notice))


def same_data(record: Record, data: Data, config: Config, notice: Notice) -> Data:
    """The data as the run has read it so far. Data that has changed is refused, and a module that has is named."""
    modules = user_module_digests(config.run.code)
    for name, digest in record.modules.items():
        if modules.get(name, digest) != digest:
            notice(f"Your module {name} has changed since this run last trained.")
    check_same_data(record.fingerprints, data.fingerprints)
    began_with = Schema.from_json(record.schema)
    for schema in filter(None, (data.schema, data.other_reading)):
        if _has_same_shapes(began_with, schema):
            return replace(data, schema=schema, other_reading=None)
    began, has = (f"{schema.describe_inputs()} to {schema.target}" for schema in (began_with, data.schema))
    raise Refused(f"The data no longer has the schema that the run began with: {began}, now {has}.")


def go_on(state: TrainState, record: Record, earlier: Earlier, notice: Notice) -> None:
    """Carry the run's history over into its new record, with this resume's changes."""
    _check_length(state, earlier.changes, notice)
    record.signatures, record.overrides = earlier.record.signatures, list(earlier.record.overrides)
    record.derived = earlier.record.derived
    for key, (before, after) in earlier.changes.items():
        record.overrides.append({"step": state.progress.step, "key": key, "from": before, "to": after})
        notice(f"{key} changes from {before} to {after}.")


def _check_secrets(config: Config, record: Record, notice: Notice) -> None:
    """One that is not at hand is refused. One that has changed is only named, since tokens are renewed."""
    for key, secret in config.secrets.items():
        if lack := secret.lack(key):
            raise Refused(lack)
    for name in trust.changed_secrets(record.secrets, named_values(config.secrets)):
        notice(f"{name} has changed since this run last trained.")


def _allowed_changes(old: Config, new: Config) -> Changes:
    """Any other change would make it another run, and is refused."""
    changes = differences(old, new)
    refused = [
        f"{key} was {json.dumps(before, default=str)} and cannot become {json.dumps(after, default=str)} on resume."
        for key, (before, after) in changes.items()
        if not _may_change(key, new.schedule)
    ]
    if refused:
        advice = f"To train afresh with that: trainer fit config={new.run.dir}/config.yaml ..."
        raise Refused("\n".join([*refused, advice]))
    return changes


def _may_change(key: str, schedule: ScheduleConfig) -> bool:
    if re.fullmatch(r"optim\.(phases\.[^.]+\.)?lr", key):
        return not takes_optimizer(schedule)  # a torch scheduler keeps the rate in its own state
    return has_trait(key, Trait.CHANGEABLE)


def _has_same_shapes(before: Schema, now: Schema) -> bool:
    """Statistics are left aside, since two machines may differ in their last digits."""
    pairs = zip(before.inputs.values(), now.inputs.values(), strict=False)
    inputs_fit = all(field.dtype == then.dtype and field.admits(then.shape) for then, field in pairs)
    target_fits = now.target is None or str(before.target) == str(now.target)  # one that is not used is not read
    return inputs_fit and target_fits and list(before.inputs) == list(now.inputs)


def _check_length(state: TrainState, changes: Changes, notice: Notice) -> None:
    train, progress = state.config.train, state.progress
    key = "train.steps" if train.steps else "train.epochs"
    if key not in changes:
        return
    progress.stop_requested = False  # a new length outranks a callback's earlier stop
    done = progress.step if train.steps else progress.epoch + bool(progress.position)
    if changes[key][1] < done:
        raise Refused(f"{key} was {changes[key][0]} and cannot become {changes[key][1]}: the run has reached {done}.")
    if state.phases[0].scheduler.needs_length:
        notice(
            f"The schedule now spans {key}={changes[key][1]}. From step {progress.step} on, the learning rate is that "
            "of a run of this length, so it may jump."
        )
