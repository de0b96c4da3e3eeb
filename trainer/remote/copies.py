"""The local copy of what is at a URL: fetch it before reading, and publish it after writing."""

import fcntl
import functools
import glob
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from trainer import disk, urls
from trainer.errors import Refused
from trainer.remote import lease

if TYPE_CHECKING:
    from trainer.remote.filesystem import Remote, RemoteFile

CHECKPOINT_FILE = re.compile(r"((?:.*/)?checkpoints/)(step-\d+)/.+")
MANIFEST = "manifest.json"  # uploaded last, so a checkpoint without one is not whole
_ATTEMPTS = 3


def fetch(path: Path, wanted: Callable[[str], bool] = lambda name: True, missing_ok: bool = False) -> Path:
    """Bring a path up to date if it stands for a URL, and return it. `wanted` picks files by their names."""
    if urls.copy_of(path):
        copy = LocalCopy(path)
        with disk.writing(copy.folder, "TRAINER_CACHE moves the cache."):
            exists = copy.refresh(wanted)
        if not exists and not missing_ok:
            hint = " If it needs a password or a query, which no run stores, give the whole URL again."
            raise Refused(f"There is nothing at {urls.public(copy.url)}.{hint if copy.url.startswith('http') else ''}")
    return path


@contextmanager
def local_copies(inputs: Sequence[Path], outputs: Sequence[Path], with_weights: bool = True) -> Iterator[None]:
    """Fetch those inputs that stand for URLs and, if all goes well, publish such outputs."""
    for path in inputs:
        fetch(path, lambda name: with_weights or is_not_weights(name))
    yield
    for path in outputs:
        publish(path)


def is_not_weights(name: str) -> bool:
    return "/checkpoints/" not in name and not name.endswith(".safetensors")


def publish(path: Path) -> None:
    """If the path stands for a URL, upload that folder, or that file and those beside it that share its stem."""
    if urls.copy_of(path) and path.exists():
        copy = LocalCopy(path)
        remote = copy.connect()
        found = path.rglob("*") if path.is_dir() else {path, *path.parent.glob(f"{glob.escape(path.stem)}.*")}
        files = [file for file in found if file.is_file()]
        remote.transfer_all(lambda file: remote.upload(file, os.path.relpath(file, copy.path)), files)


class LocalCopy:
    """A folder in the cache, with a lock and notes beside it.

    The notes hold the `size` and the `versions` of the files that it has. While a run is written here, and until
    all of it is uploaded, they hold its `lease` and what has been `uploaded`.
    """

    def __init__(self, path: Path) -> None:
        from filelock import FileLock

        copy = urls.copy_of(path)
        assert copy
        self.url, self.path, self.folder = copy
        self.lock = FileLock(self.folder.with_suffix(".lock"))
        self._notes_file = self.folder.with_suffix(".json")

    def connect(self) -> "Remote":
        from trainer.remote.filesystem import Remote

        return Remote(self.url)

    def notes(self) -> dict[str, Any]:
        return disk.read_json(self._notes_file) if self._notes_file.exists() else {}

    def write_notes(self, **notes: Any) -> None:
        disk.write_json(self._notes_file, notes | {"url": urls.public(self.url)})

    def identity(self) -> str:
        """A name that tells this copy from those on other machines. The caller must hold the lock."""
        file = self.folder.with_suffix(".id")
        if not file.exists():
            disk.write_text(file, uuid.uuid4().hex)
        return file.read_text()

    def keep_in_cache(self) -> None:
        """Until this process ends."""
        self.folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        _hold(self.folder.with_suffix(".used"))
        self.folder.with_suffix(".used").touch()

    def refresh(self, wanted: Callable[[str], bool]) -> bool:
        """Download what has changed. Returns whether there is anything at the URL."""
        self.keep_in_cache()
        while not self._try_to_lock():
            if "lease" in self.notes():  # a job on this machine is writing it, so nothing is newer
                return True
        try:
            # One look for each command: its replicas and trials all get the same data, through an outage too.
            if urls.command_id() and self.notes().get("command") == urls.command_id():
                return True
            remote = self.connect()
            return self.is_ahead(remote) or self.pull(remote, wanted)
        finally:
            self.lock.release()

    def is_ahead(self, remote: "Remote") -> bool:
        """Whether a run was written here that may not be all uploaded, and nobody has written the URL since."""
        name = self.notes().get("lease")
        return name is not None and self.path.exists() and name in lease.holders(remote)

    def pull(self, remote: "Remote", wanted: Callable[[str], bool]) -> bool:
        """Make the copy the same as the store. Returns whether that holds anything."""
        from trainer.remote.filesystem import StoreError

        self._keep_unsent_work()
        for attempts_left in reversed(range(_ATTEMPTS)):
            files = self._listing(remote)
            try:
                self._download(remote, files, set(filter(wanted, files)))
                break
            except StoreError:  # a running job may have dropped a checkpoint since the listing
                if not attempts_left:
                    raise
        if files and all(map(wanted, files)):
            self.write_notes(**self.notes(), command=urls.command_id())
        return bool(files)

    def note_all_uploaded(self, remote: "Remote") -> None:
        files = self._listing(remote)
        size = sum(file.size or 0 for file in files.values())
        self.write_notes(versions={name: file.version for name, file in files.items()}, size=size)

    def _try_to_lock(self) -> bool:
        with suppress(TimeoutError):
            self.lock.acquire(timeout=0.2)
        return self.lock.is_locked

    def _listing(self, remote: "Remote") -> dict[str, "RemoteFile"]:
        """The remote files that count, by their names within this copy's folder."""
        own_name = self.path.relative_to(self.folder)
        files = {str(own_name / name): file for name, file in remote.files().items()}
        if not files and urls.is_glob(str(own_name)):
            files = remote.glob(depth=len(own_name.parts))

        def counts(name: str) -> bool:
            if match := CHECKPOINT_FILE.fullmatch(name):
                return f"{match[1]}{match[2]}/{MANIFEST}" in files
            return f"/{lease.FOLDER}/" not in name

        return {name: file for name, file in files.items() if counts(name)}

    def _download(self, remote: "Remote", files: dict[str, "RemoteFile"], wanted: set[str]) -> None:
        known = self.notes().get("versions", {})
        unchanged = {name for name, file in files.items() if file.version and file.version == known.get(name)}
        # What is to be replaced stays until then, for another command that may be reading it.
        sizes = _prune(self.folder, keep=unchanged | wanted)
        versions = {name: known[name] for name in unchanged if sizes.get(name, -1) == files[name].size}

        def download(name: str) -> None:
            remote.download(files[name], self.folder / name)
            versions[name] = files[name].version or ""

        missing = sorted(wanted - versions.keys())
        if (size := sum(files[name].size or 0 for name in missing)) > 100e6:
            print(f"Downloading {size / 1e6:,.0f} MB from {remote.name}", file=sys.stderr)
        try:
            remote.transfer_all(download, missing)
        finally:
            self.write_notes(versions=dict(versions), size=sum(files[name].size or 0 for name in {*sizes, *missing}))

    def _keep_unsent_work(self) -> None:
        if "lease" in self.notes() and self.path.exists():
            aside = self.path.rename(self.folder.with_name(f"unsent-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"))
            url = urls.public(self.url)
            print(f"{url} has changed since this machine last wrote it. Its own copy is now {aside}", file=sys.stderr)
            self.write_notes()


@dataclass(frozen=True)
class CachedCopy:
    """A copy of which the store has everything, so that the cache may let it go."""

    folder: Path
    url: str
    size: int
    last_use: int  # in nanoseconds

    def remove_if_idle(self) -> bool:
        with suppress(OSError), self.folder.with_suffix(".used").open("r+b") as used:
            fcntl.flock(used, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if "lease" not in disk.read_json(self.folder.with_suffix(".json")):
                self.folder.with_suffix(".json").unlink()
                shutil.rmtree(self.folder)
                return True
        return False


def cached_copies() -> list[CachedCopy]:
    copies = []
    for file in urls.copies_folder().glob("[!.]*.json"):
        with suppress(OSError, Refused):  # another process has just removed it
            if (notes := disk.read_json(file)).get("size"):
                last_use = file.with_suffix(".used").stat().st_mtime_ns
                copies.append(CachedCopy(file.with_suffix(""), notes["url"], notes["size"], last_use))
    return copies


@functools.cache
def _hold(path: Path) -> IO[bytes]:
    file = path.open("a+b")
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


def _prune(folder: Path, keep: set[str]) -> dict[str, int]:
    """Remove the other files and every empty folder. Returns the size of each file that is left."""
    sizes = {}
    for parent, _, names in os.walk(folder, topdown=False):
        for path in (Path(parent, name) for name in names):
            if (name := str(path.relative_to(folder))) in keep:
                sizes[name] = path.stat().st_size
            else:
                path.unlink()
        with suppress(OSError):
            os.rmdir(parent)
    return sizes
