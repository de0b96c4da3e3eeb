"""Open the Optuna storage of a sweep: a file in its folder, or a database that several machines share."""

import functools
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.concealment import conceal_urls, remember, without_hidden_parts
from trainer.errors import Refused

if TYPE_CHECKING:
    from optuna.storages import BaseStorage

PASSWORD_VARIABLE = "TRAINER_STORAGE_PASSWORD"
# Parts of a URL's query that say where and how to connect, and that a resumed sweep cannot do without.
_CONNECTION_OPTIONS = "host port user dbname sslmode sslrootcert sslcert sslkey connect_timeout unix_socket".split()


def without_secrets(url: str) -> str:
    """The URL as a sweep stores and prints it: no password, and of its query only the connection's options."""
    address = without_hidden_parts(conceal_urls(url))
    options = [
        option for option in url.rpartition("?")[2].split("&") if option.partition("=")[0] in _CONNECTION_OPTIONS
    ]
    return f"{address}?{'&'.join(options)}" if options else address


def open_journal(folder: Path, is_shared: bool = False) -> "BaseStorage":
    from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage

    journal = str(folder / "study.log")
    lock = JournalFileOpenLock(journal)
    if not is_shared:  # the caller holds the folder, so a lock file was left by a kill
        Path(f"{journal}.lock").unlink(missing_ok=True)
    lock.acquire()
    try:
        with open(journal, "a+b") as file:  # half a line was left by a kill or a full disk
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
    finally:
        lock.release()
    return JournalStorage(JournalFileBackend(journal, lock))


def open_database(url: str) -> "BaseStorage":
    import optuna
    import sqlalchemy

    try:
        address = sqlalchemy.make_url(url)
        if address.password is None and PASSWORD_VARIABLE in os.environ:
            address = address.set(password=os.environ[PASSWORD_VARIABLE])
            remember(os.environ[PASSWORD_VARIABLE])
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
        reason = str(error).partition("\n")[0]
        hint = f" A password can be given in {PASSWORD_VARIABLE}." if "password" in reason else ""
        raise Refused(f"sweep.storage: cannot open {without_secrets(url)}: {reason}{hint}") from None
