"""Decide which values of a config may be secrets, and what a run stores in their place."""

import re
from dataclasses import dataclass
from typing import Any

from trainer import concealment
from trainer.concealment import HIDDEN
from trainer.config.fields import setting_names
from trainer.config.overrides import escape
from trainer.config.paths import is_local_path, names_existing_path
from trainer.config.secret import Secret
from trainer.config.settings import SECTIONS

_NAMED_LIKE_A_SECRET = re.compile(r"[._](token|password|secret|api_?key)$")


@dataclass(frozen=True)
class FromEnvironment:
    """What an interpolation that read the environment resolves to, until `find_secrets` has judged it."""

    value: Any
    template: str
    variables: dict[str, str | None]


def find_secrets(values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Secret]]:
    """The plain values, and the secrets among them by key.

    An argument whose value is not at hand stays a `Secret`, which is refused only if its class is built: predicting
    needs no token for the training data.
    """
    secrets: dict[str, Secret] = {}

    def visit(value: Any, key: str, is_ours: bool) -> Any:
        if isinstance(value, list):
            return [visit(child, f"{key}.{index}", is_ours) for index, child in enumerate(value)]
        if isinstance(value, dict):
            settings = setting_names(SECTIONS[key]) if key in SECTIONS else ()
            target = value.get("_target_")
            is_ours = str(getattr(target, "value", target)).startswith(("trainer.", "torch.")) if target else is_ours
            is_ours = is_ours or "/" in str(target)
            return {
                name: visit(child, f"{key}.{name}", is_ours or name in settings or name == "_target_")
                for name, child in value.items()
            }
        is_ours = is_ours and not _NAMED_LIKE_A_SECRET.search(key)
        if (secret := _as_secret(value, key, is_ours)) is None:
            return value.value if isinstance(value, FromEnvironment) else value
        if is_ours and not secret.variables and HIDDEN in secret.value:
            return concealment.without_hidden_parts(secret.value)  # its content is checked, so it is worth a try
        secrets[key] = secret
        return secret if secret.lack(key) and secret.is_argument else secret.value

    return {name: visit(value, name, True) for name, value in values.items()}, secrets


def _as_secret(given: Any, key: str, is_ours: bool) -> Secret | None:
    value = given.value if isinstance(given, FromEnvironment) else given
    # A sentence with a link in it is no address to connect to.
    is_address = isinstance(value, str) and not re.search(r"\s", value)
    has_credentials = is_address and (HIDDEN in value or bool(concealment.url_secrets(value)))
    if isinstance(given, FromEnvironment):
        if has_credentials or None in given.variables.values() or not _is_harmless(given, key, is_ours):
            return Secret(value, concealment.conceal_urls(given.template), given.variables, not is_ours)
    elif has_credentials:
        return Secret(value, escape(concealment.conceal_urls(value)), {}, not is_ours)
    return None


def _is_harmless(given: FromEnvironment, key: str, is_ours: bool) -> bool:
    """Whether the value sets one of our own keys, is a number for the optimizer or its schedule, or is a local path."""
    if is_ours or (key.startswith(("optim.", "schedule.")) and isinstance(given.value, int | float)):
        return True
    if isinstance(given.value, str) and names_existing_path(given.value, key):
        return True
    return all(is_local_path(str(value)) for value in given.variables.values())
