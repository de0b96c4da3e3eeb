"""Find text files, and read them a piece at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from trainer.data.readers import decoding
from trainer.data.readers.labelled_files import below
from trainer.errors import Refused, abridge

SUFFIXES = (".txt", ".text", ".md", ".rst")
_PIECE = 1 << 18  # characters


def find(paths: Sequence[Path], follow_links: bool) -> list[Path]:
    found = [Path(name) for path in paths for name in below(path, SUFFIXES, follow_links=follow_links)]
    if not found:
        raise Refused(f"{abridge(paths)} holds no files that end in {', '.join(SUFFIXES)}. A glob can name others.")
    return found


def beginning(path: Path, encoding: str | None, characters: int) -> str:
    """The first characters of a file; with -1, all of them."""
    with decoding.open_text(path, encoding) as file:
        return file.read(characters)


def pieces(paths: Sequence[Path], encoding: str | None, start: int = 0, stop: int | None = None) -> Iterator[str]:
    """The characters from `start` to `stop` of the files in turn, in pieces that end with a line where they can."""
    position = 0
    for path in paths:
        with decoding.open_text(path, encoding) as file:
            while (stop is None or position < stop) and (piece := file.read(_PIECE) + file.readline(_PIECE)):
                if part := piece[max(0, start - position) : None if stop is None else stop - position]:
                    yield part
                position += len(piece)
