"""Top-level keys of the user's own, which are there to be interpolated, and how they are told from mistakes."""

import difflib
import re
from collections.abc import Collection
from typing import Any

from trainer.config.fields import setting_names
from trainer.config.settings import SECTIONS, TOP_LEVEL_KEYS
from trainer.errors import abridge

_ELSEWHERE = {  # what other trainers and training scripts call our keys
    "data": "dataset datamodule",
    "data.target": "target",
    "data.workers": "num_workers",
    "optim": "optimizer optimiser",
    "optim.lr": "lr learning_rate",
    "optim.momentum": "momentum",
    "optim.weight_decay": "weight_decay",
    "train": "training",
    "train.epochs": "max_epochs num_epochs n_epochs",
    "train.steps": "max_steps",
}
_HYDRA_KEYS_READ = ("run", "sweep", "job_logging", "hydra_logging")


def intended_key(name: str) -> str | None:
    """The key of ours that a name stands for: a setting put in the wrong section, or another tool's word for one."""
    for section, kind in SECTIONS.items():
        if name in setting_names(kind):
            return f"{section}.{name}"
    return next((key for key, words in _ELSEWHERE.items() if name in words.split()), None)


def accepted(values: dict[str, Any], declared: Collection[str]) -> list[str]:
    """The declared keys that are no mistake: those that are interpolated, are null, or resemble none of ours."""
    own = [name for name in values if name in declared]
    return [name for name in own if values[name] is None or _is_used(name, values) or not _is_like_ours(name)]


def notices(values: dict[str, Any], declared: Collection[str]) -> list[str]:
    """Name the keys that have no effect."""
    unused = [name for name in accepted(values, declared) if name != "hydra" and not _is_used(name, values)]
    if isinstance(hydra := values.get("hydra"), dict):
        unused += [f"hydra.{name}" for name in hydra if name not in _HYDRA_KEYS_READ]
    return [f"Nothing reads {abridge(unused)}: trainer has no such key, and no ${{...}} uses it."] if unused else []


def _is_used(name: str, values: dict[str, Any]) -> bool:
    others = repr({key: value for key, value in values.items() if key != name})
    return bool(re.search(rf"\$\{{\s*(oc\.[\w.]+:\s*['\"]?)?\.*{re.escape(name)}(?![\w:-])", others))


def _is_like_ours(name: str) -> bool:
    return bool(intended_key(name)) or any(_is_near(name.lower(), ours) for ours in TOP_LEVEL_KEYS)


def _is_near(name: str, ours: str) -> bool:
    """Whether the name looks like a misspelling of ours."""
    # Short words need exact rules, since a ratio puts `tags` as near to `task` as `tesk` is.
    if sorted(name) == sorted(ours):
        return True  # letters swapped
    if len(name) == len(ours) and sum(letter != other for letter, other in zip(name, ours, strict=True)) == 1:
        return True
    return difflib.SequenceMatcher(None, name, ours).ratio() >= 0.8
