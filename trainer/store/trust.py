"""Tell this user's runs from other people's, by signing each config with a key that stays in the user's home."""

import hmac
import os
import tempfile
from contextlib import suppress

import platformdirs


def sign(text: str) -> str | None:
    """None if there is nowhere to keep a key, in which case the run will ask for `trust=true`."""
    folder = platformdirs.user_state_path("trainer")
    key = folder / "signing-key"
    try:
        if not key.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder) as file, suppress(FileExistsError):
                file.write(os.urandom(32))
                file.flush()
                os.link(file.name, key)  # whole or not at all, and of two first runs only one wins
        return hmac.digest(key.read_bytes(), text.encode(errors="surrogateescape"), "sha256").hex()
    except OSError:
        return None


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
