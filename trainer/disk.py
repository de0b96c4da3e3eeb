"""Writes that a kill or a full disk cannot leave half done."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainer.errors import Failed, Refused

FORMULA, NUMBER = r"^(\s*[=+@-]|[\t\r])", r"^[+-]?[\d.,]+([eE][+-]?\d+)?$"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file to write, which takes the place of `path` once it is whole and on disk."""
    temporary = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        sync(temporary)
        temporary.replace(path)
    except OSError as error:
        raise Failed(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        if os.path.exists(temporary):
            temporary.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refused(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def as_text_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula, marked as text. Numbers stay as they are."""
    return f"'{value}" if isinstance(value, str) and re.match(FORMULA, value) and not re.match(NUMBER, value) else value
