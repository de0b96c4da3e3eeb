"""Tell this user's runs from other people's, by signing each config with a key that stays in the user's home."""

import hmac
import os
import secrets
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
                file.write(secrets.token_bytes(32))
                file.flush()
                os.link(file.name, key)  # whole or not at all, and of two first runs only one wins
        return hmac.digest(key.read_bytes(), text.encode(), "sha256").hex()
    except OSError:
        return None
