"""Open the Optuna storage of a sweep: a file in its folder, or a database that several machines share."""

import functools
import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from trainer.errors import Refused

if TYPE_CHECKING:
    from optuna.storages import BaseStorage

PASSWORD_VARIABLE = "TRAINER_STORAGE_PASSWORD"
_PASSWORDS = (re.compile(r"(://[^:/@]*):(.*)(?=@)"), re.compile(r"([?&](?:ssl)?(?:password|passwd|pwd)=)([^&]*)", re.I))


def without_password(url: str) -> str:
    url = _PASSWORDS[0].sub(r"\1", url)
    return _PASSWORDS[1].sub(lambda match: match[1][0], url).rstrip("?&")


def scrubbed(text: str, url: str | None) -> str:
    """A library's message without the password that it may quote."""
    secrets = [match[2] for pattern in _PASSWORDS if (match := pattern.search(url or ""))]
    for secret in filter(None, [*secrets, *map(unquote, secrets), os.environ.get(PASSWORD_VARIABLE)]):
        text = text.replace(secret, "***")
    return text


def open_journal(folder: Path) -> "BaseStorage":
    from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage

    # The caller holds the folder, so a lock file or half a line was left by a kill or a full disk.
    journal = str(folder / "study.log")
    Path(f"{journal}.lock").unlink(missing_ok=True)
    with open(journal, "a+b") as file:
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)
    return JournalStorage(JournalFileBackend(journal, JournalFileOpenLock(journal)))


def open_database(url: str) -> "BaseStorage":
    import optuna
    import sqlalchemy

    try:
        address = sqlalchemy.make_url(url)
        if address.password is None and PASSWORD_VARIABLE in os.environ:
            address = address.set(password=os.environ[PASSWORD_VARIABLE])
        if address.drivername == "postgres":
            address = address.set(drivername="postgresql")
        connect = functools.partial(optuna.storages.RDBStorage, address.render_as_string(hide_password=False))
        try:
            return connect(engine_kwargs={"pool_pre_ping": True})
        except (sqlalchemy.exc.IntegrityError, sqlalchemy.exc.ProgrammingError):
            time.sleep(2)  # another machine is creating the tables at this moment
            return connect(engine_kwargs={"pool_pre_ping": True})
    except ImportError as error:
        raise Refused(
            f"sweep.storage needs a database driver: {error.__cause__ or error}. "
            "For PostgreSQL: pip install 'psycopg[binary]'"
        ) from None
    except Exception as error:
        reason = scrubbed(str(error).partition("\n")[0], url)
        hint = f" A password can be given in {PASSWORD_VARIABLE}." if "password" in reason else ""
        raise Refused(f"sweep.storage: cannot open {without_password(url)}: {reason}{hint}") from None
