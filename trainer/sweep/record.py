"""`sweep.json`: a sweep's plan and identity as they are stored, without secrets."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainer import disk
from trainer.concealment import conceal_urls, url_secrets
from trainer.config.draft import Draft
from trainer.config.fields import Trait, keys_with
from trainer.config.files import map_text
from trainer.config.overrides import Override, escape
from trainer.config.project import Project
from trainer.config.settings import Config, has_trait
from trainer.errors import Refused
from trainer.store import migrate, trust
from trainer.store.folder import FORMAT, SWEEP_FILE, check_format
from trainer.sweep.plan import Plan
from trainer.sweep.space import Dimension
from trainer.sweep.storage import without_secrets

# What may change on a run's resume may not on a sweep's, where it would set the later trials apart.
_CHANGEABLE = [*(key for key in keys_with(Config, Trait.CHANGEABLE) if key.startswith("sweep.")), "run.code", "trust"]


def save_plan(plan: Plan, folder: Path, identity: dict[str, Any], study: str) -> None:
    """`study` names the sweep in its storage, for good: the identity is taken again at each start."""
    fixed = [override for override in plan.fixed if override.key.partition(".")[0] != "sweep"]
    lasting = [asdict(override) for override in fixed if not has_trait(override.key, Trait.TRANSIENT)]
    start = plan.start and {"values": plan.start.values, "origins": plan.start.origins}
    saved = {
        "format": FORMAT,
        "config_format": plan.config_format,
        "identity": identity,
        "study": study,
        "metric": plan.metric,
        "keys": [dimension.key for dimension in plan.space],
        "project": plan.project.to_json(conceal_urls),
        "start": map_text(start, conceal_urls),
        "fixed": [*map_text(lasting, conceal_urls), *map(asdict, _own_options(plan))],
        "space": [asdict(dimension) for dimension in plan.space],
        "seeds": plan.seeds,
    }
    disk.write_json(folder / SWEEP_FILE, trust.with_signature(saved))


def load_plan(folder: Path, overrides: Sequence[Override]) -> Plan:
    saved = read_sweep(folder)
    if not (trust.is_granted(overrides) or trust.has_own_signature(disk.read_json(folder / SWEEP_FILE))):
        raise Refused(f"{folder} was not made by this user on this machine. If you trust its code, add trust=true.")
    for override in overrides:
        # A URL may be given again for the sake of its password, and the identity shows whether it is the same.
        if override.key not in _CHANGEABLE and not url_secrets(repr(override.value)):
            raise Refused(f"{override.key} cannot change when a sweep resumes. These can: {', '.join(_CHANGEABLE)}.")
    given = {override.key for override in overrides}
    fixed = [Override(**override) for override in saved["fixed"] if override["key"] not in given]
    here = [Override("run.dir", escape(str(folder.absolute()))), Override("run.resume", True)]
    here += [Override("train.stop_at", None), Override("train.time_limit", None)]  # a config file may set them
    return Plan(
        Project.from_json(saved["project"]),
        [*fixed, *map(_from_here, overrides), *here],
        [Dimension(**dimension) for dimension in saved["space"]],
        saved["seeds"],
        start=saved["start"] and Draft(**saved["start"]),
        config_format=saved["config_format"],
        is_stored=True,
    )


def read_sweep(folder: Path) -> dict[str, Any]:
    """In today's format."""
    saved: dict[str, Any] = disk.read_json(folder / SWEEP_FILE)
    try:
        check_format(saved["format"], folder)
        return migrate.sweep(saved, saved["format"])
    except (LookupError, TypeError):
        raise Refused(f"{folder / SWEEP_FILE} is damaged.") from None


def _from_here(override: Override) -> Override:
    """A path given on resume starts at this working directory, and not at the one where the sweep began."""
    is_path = override.key == "run.code" and isinstance(override.value, str)
    return replace(override, value=os.path.abspath(override.value)) if is_path else override


def _own_options(plan: Plan) -> list[Override]:
    options = {name: value for name, value in asdict(plan.options).items() if name != "space"}
    secret = plan.first.secrets.get("sweep.storage")
    if secret and secret.variables:
        options["storage"] = secret.template
    elif plan.options.storage:
        options["storage"] = without_secrets(plan.options.storage)
    return [Override(f"sweep.{name}", value) for name, value in options.items()]
