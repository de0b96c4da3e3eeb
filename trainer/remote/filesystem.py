"""The files at a URL, through fsspec."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import fsspec  # type: ignore[import-untyped]

from trainer import concealment, urls
from trainer.errors import Refused

T = TypeVar("T")
_TRANSFERS_AT_ONCE = 16
# What to install for the usual kinds of URL.
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs", "http": "aiohttp requests", "https": "aiohttp requests"}
# What the various stores call the things that change when a file does.
_VERSION_KEYS = "ETag etag Content-MD5 md5Hash generation blob_id sha mtime LastModified Last-Modified modify".split()


class StoreError(Refused):
    """The store is out of reach, or turned a request down."""


@dataclass(frozen=True)
class RemoteFile:
    path: str
    size: int | None
    version: str | None  # None if the store gives no way to tell that the file has changed

    @classmethod
    def of(cls, path: str, info: dict[str, Any]) -> "RemoteFile":
        return cls(path, info.get("size"), " ".join(str(info[key]) for key in _VERSION_KEYS if info.get(key)) or None)


class Remote:
    """A file or folder at a URL. Names are relative to it, and every failure is a `StoreError`."""

    def __init__(self, url: str) -> None:
        self.url, self.name = url, urls.public(url)
        for secret in concealment.url_secrets(url):
            concealment.remember(secret)
        if re.search(r"(^|::)reference(://|::)", url):  # its templates could run the code of a stranger's run
            raise Refused(f"{self.name}: reference:// is not supported.")
        with self._asking("open"):
            filesystem, self.root = fsspec.url_to_fs(url)
        # Object stores are asynchronous. They have no folders, and show an upload only once it is whole.
        self.is_object_store: bool = filesystem.async_impl

    @property
    def filesystem(self) -> Any:
        """fsspec keeps the instances, with a connection for each thread where one cannot be shared."""
        return fsspec.url_to_fs(self.url)[0]

    def files(self, folder: str = "") -> dict[str, RemoteFile]:
        """Every file at any depth. If the URL names a file, that has the empty name."""
        path = self._path(folder)
        with self._asking("read"):
            self.filesystem.invalidate_cache()
            try:
                info = {"type": "directory"} if folder else self.filesystem.info(path)
            except FileNotFoundError as error:
                if isinstance(error.__cause__, OSError):  # over HTTP, no connection passes for no file
                    raise error.__cause__ from None
                return {}
            if info["type"] != "directory":
                return {"": RemoteFile.of(path, info)}
            return _relative(self.filesystem.find(path, detail=True), path)

    def glob(self, depth: int) -> dict[str, RemoteFile]:
        """The files that the URL matches, or that lie in folders which it matches, by their last `depth` names."""
        with self._asking("read"):
            found = self.filesystem.glob(self.root, detail=True)
            for path in [path for path, info in found.items() if info["type"] == "directory"]:
                found |= self.filesystem.find(path, detail=True)
        return _relative(found, "/".join(self.root.split("/")[:-depth]))

    def download(self, file: RemoteFile, target: Path) -> None:
        partial = target.with_name(f".{os.getpid()}.{target.name}")
        with self._asking("download"):
            target.parent.mkdir(parents=True, exist_ok=True)
            self.filesystem.get_file(file.path, str(partial))
            partial.replace(target)

    def upload(self, source: Path, name: str) -> None:
        """Readers see the file whole or not at all."""
        path = self._path(name)
        with self._asking("write to"):
            if self.is_object_store:
                self.filesystem.put_file(str(source), path)
                return
            folder, _, last_name = path.rpartition("/")
            self.filesystem.makedirs(folder, exist_ok=True)
            self.filesystem.put_file(str(source), f"{folder}/.{last_name}.partial")
            self.filesystem.mv(f"{folder}/.{last_name}.partial", path)

    def read(self, name: str) -> bytes | None:
        with self._asking("read"), suppress(FileNotFoundError):
            return self.filesystem.cat_file(self._path(name))
        return None

    def write(self, name: str, content: bytes) -> None:
        path = self._path(name)
        with self._asking("write to"):
            if not self.is_object_store:
                self.filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
            self.filesystem.pipe_file(path, content)

    def remove(self, name: str) -> None:
        path = self._path(name)
        with self._asking("write to"), suppress(FileNotFoundError):
            self.filesystem.rm_file(path)
            if not self.is_object_store and not self.filesystem.ls(folder := path.rpartition("/")[0]):
                self.filesystem.rmdir(folder)

    def transfer_all(self, transfer: Callable[[T], None], items: Iterable[T]) -> None:
        """Call `transfer` on each item, several at a time where the store gains from that."""
        pool = ThreadPoolExecutor(_TRANSFERS_AT_ONCE if self.is_object_store else 1)
        try:
            list(pool.map(transfer, items))
        except Exception:
            pool.shutdown(cancel_futures=True)
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # a signal waits for no transfer

    def _path(self, name: str) -> str:
        if name.startswith("../"):
            return self.root.rpartition("/")[0] + name.removeprefix("..")
        return self.root if name in ("", ".") else f"{self.root.rstrip('/')}/{name}"

    @contextmanager
    def _asking(self, action: str) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            packages = _PACKAGES.get(self.url.partition("://")[0])
            advice = f"Add it with: pip install {packages}" if packages else str(error)
            raise Refused(f"{self.name} needs more than is installed. {advice}") from None
        except Exception as error:  # each store's library has errors of its own
            with suppress(Exception):
                if not self.is_object_store:
                    self.filesystem.clear_instance_cache()  # so that the next attempt connects anew
            reason = concealment.conceal(str(error).partition("\n")[0] or type(error).__name__).rstrip(".")
            raise StoreError(f"Cannot {action} {self.name}: {reason}.") from None


def _relative(found: dict[str, dict[str, Any]], folder: str) -> dict[str, RemoteFile]:
    files = {}
    for path, info in found.items():
        name = path.removeprefix(folder).removeprefix("/")
        # An object's key can be anything: a marker for a folder, or a way out of the local copy.
        if info["type"] != "directory" and not {"", ".", ".."} & set(name.split("/")):
            files[name] = RemoteFile.of(path, info)
    return files
