"""List the files below a folder, following links to other folders without reading any of them twice."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from trainer.data.readers import files
from trainer.errors import Refused


class Walker:
    """Walks some folders, and remembers where links have led so far."""

    def __init__(self, roots: Iterable[Path], follow_links: bool = True) -> None:
        self.follow_links = follow_links
        self.repeated_links: list[str] = []  # not followed, because they lead to files that are read anyway
        self._claimed: set[Path] = set()
        self._above_claimed: set[Path] = set()
        for root in roots:
            self._claim(root.resolve())

    def files(self, root: Path, order: Callable[[str], Any] = files.natural_order) -> Iterator[str]:
        """Every visible file: a folder's own first, then those of the folders within it."""
        for folder, children, names in os.walk(root, onerror=_refuse, followlinks=self.follow_links):
            visible = sorted(filter(files.is_visible, children), key=order)
            children[:] = [child for child in visible if self._enters(os.path.join(folder, child))]
            yield from (os.path.join(folder, name) for name in sorted(filter(files.is_visible, names), key=order))

    def _enters(self, folder: str) -> bool:
        if not self.follow_links or not os.path.islink(folder):
            return True
        target = Path(folder).resolve()
        if target in self._above_claimed or not self._claimed.isdisjoint([target, *target.parents]):
            self.repeated_links.append(folder)
            return False
        self._claim(target)
        return True

    def _claim(self, folder: Path) -> None:
        self._claimed.add(folder)
        self._above_claimed.update(folder.parents)


def subfolders(folder: Path) -> list[Path]:
    """The visible folders in a folder, but for links back to it or to one above it."""
    here = folder.resolve()
    return [path for path in files.visible(folder) if path.is_dir() and not here.is_relative_to(path.resolve())]


def refuse_broken_links(paths: Iterable[str | Path]) -> None:
    """Refuse a link that is named like a folder and leads nowhere, as when a disk is not mounted."""
    for path in paths:
        if not suffix(path) and os.path.islink(path) and not os.path.exists(path):
            raise Refused(f"{path} is a link to {os.readlink(path)}, which does not exist. Mend or remove it.")


def suffix(path: str | Path) -> str:
    return os.path.splitext(path)[1].lower()


def as_text(path: str) -> str:
    """A path that can be written to a table. Bytes of it that are not UTF-8 are spelt out."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _refuse(error: OSError) -> None:
    raise Refused(f"Cannot read {error.filename}: {error.strerror}.") from None
