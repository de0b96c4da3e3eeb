"""URLs where paths are expected. Each stands for a path in the cache, where its local copy is kept.

So the rest of the package deals in paths alone, and only what fetches, uploads or prints a path asks for its URL.
"""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from trainer.concealment import conceal_urls, without_hidden_parts

# In the environment, so that child processes and Slurm jobs know the URLs too and no file holds their secrets.
_VARIABLE = "TRAINER_URL_{}"


class Copy(NamedTuple):
    url: str
    path: Path  # the file or folder that stands for the URL
    folder: Path  # the folder in the cache that holds it


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", text))


def is_glob(name: str) -> bool:
    return bool(re.search(r"[*?\[]", name))


def begin_command() -> None:
    """Mark this process and its children as one command, which looks at each URL only once."""
    os.environ["TRAINER_COMMAND"] = os.urandom(8).hex()


def command_id() -> str | None:
    return os.environ.get("TRAINER_COMMAND")


def copies_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("TRAINER_CACHE") or platformdirs.user_cache_dir("trainer")).absolute() / "remote"


def to_path(location: str | os.PathLike[str]) -> Path:
    """The path that was given or, for a URL, that of its local copy."""
    return local_path(str(location)) if is_url(location) else Path(location)


def local_path(url: str) -> Path:
    """Where the copy of a URL belongs. It keeps the URL's last name, or all of a glob. Nothing is fetched."""
    url = re.sub(r"^([^?]*[^/:?])/+$", r"\1", url)  # a folder is the same with and without a last slash
    key = hashlib.sha256(url.encode()).hexdigest()[:24]
    os.environ[_VARIABLE.format(key)] = url
    return copies_folder().joinpath(key, *_last_names(url))


def copy_of(path: Path) -> Copy | None:
    """The copy of a URL that is or holds this path. None for an ordinary path."""
    for folder in path.parents:
        if folder.parent.name == "remote" and (url := os.environ.get(_VARIABLE.format(folder.name))):
            return Copy(url, folder.joinpath(*_last_names(url)), folder)
    return None


def shown(path: Path) -> str:
    """The path as it is printed and saved: by its URL if it has one, without the password and the query."""
    if not (found := copy_of(path)):
        return str(path)
    url, copy, folder = found
    if path.is_relative_to(copy):
        return "/".join([public(url), *path.relative_to(copy).parts])
    return public(url).removesuffix(str(copy.relative_to(folder))) + str(path.relative_to(folder))  # a glob's match


def with_urls(text: str) -> str:
    """A message that names URLs in place of their local copies."""
    return re.sub(re.escape(str(copies_folder())) + r"/\w+/[^\s:,]*[^\s:,.]", lambda path: shown(Path(path[0])), text)


def public(url: str) -> str:
    """The URL without its password and its query."""
    return without_hidden_parts(conceal_urls(url))


def _last_names(url: str) -> list[str]:
    first = next(link for link in public(url).split("::") if "://" in link)
    names = [name for name in first.partition("://")[2].split("/") if name not in ("", ".", "..")] or ["root"]
    patterns = (index for index, name in enumerate(names) if is_glob(name))
    return names[next(patterns, -1) :]
