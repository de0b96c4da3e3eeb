"""Tell this user's runs from other people's, by signing each config with a key that stays in the user's home."""

import hmac
import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import platformdirs

from trainer.config.overrides import Override


def sign(text: str) -> str | None:
    """This user's signature of the text. None if there is nowhere to keep a key: runs then ask for `trust=true`."""
    folder = platformdirs.user_state_path("trainer")
    key = folder / "signing-key"
    try:
        if not key.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder) as file, suppress(FileExistsError):
                file.write(os.urandom(32))
                file.flush()
                os.fsync(file.fileno())
                os.link(file.name, key)  # whole or not at all, and of two first runs only one wins
        return hmac.digest(key.read_bytes(), text.encode(errors="surrogateescape"), "sha256").hex()
    except OSError:
        return None


def with_signature(values: dict[str, Any]) -> dict[str, Any]:
    return values | {"signature": sign(json.dumps(values))}


def has_own_signature(signed: dict[str, Any]) -> bool:
    """Whether this user's `with_signature` gave exactly these values."""
    values = {name: value for name, value in signed.items() if name != "signature"}
    return signed.get("signature") is not None and with_signature(values) == signed


def is_granted(overrides: Sequence[Override]) -> bool:
    """Whether the command says `trust=true`. A stored file cannot say that for the user."""
    given = {override.key: override.value for override in overrides}
    return given.get("trust") is True


def secret_digests(secrets: dict[str, str]) -> dict[str, str]:
    """Digests that show this user whether a secret has changed, and show nobody else anything.

    Each starts with a mark of the key. No config holds a zero byte, so none can pass for a config's signature.
    """
    mark = sign("\0") if secrets else None
    if mark is None:
        return {}
    signed = {name: sign(f"\0{name}\0{value}") for name, value in secrets.items()}
    return {name: f"{mark[:8]}:{digest}" for name, digest in signed.items()}


def changed_secrets(digests: dict[str, str], secrets: dict[str, str]) -> list[str]:
    """The names of those whose value is not what it was. A digest made with another key tells nothing."""
    now = secret_digests(secrets)
    comparable = [name for name in now if digests.get(name, "").partition(":")[0] == now[name].partition(":")[0]]
    return [name for name in comparable if digests[name] != now[name]]
