"""Open a text file, gzipped or not, in whatever encoding it was saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from trainer.errors import Refused

_SAMPLE_BYTES = 1 << 20
# Given every code page, the library takes short Western text for Czech or Urdu. Others are named in data.encoding.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def encoding_of(path: Path) -> str:
    with reading(path, "utf-8"), open_bytes(path) as file:
        return _detect(file, path)


@contextmanager
def open_text(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[TextIO]:
    with reading(path, "utf-8"), open_bytes(path) as file:
        encoding = encoding or _detect(file, path)
        file.seek(0)
        with reading(path, encoding):
            yield io.TextIOWrapper(file, "utf-8-sig" if is_utf8(encoding) else encoding, newline=newline)


@contextmanager
def open_utf8(path: Path, encoding: str) -> Iterator[BinaryIO]:
    """The text as bytes in UTF-8. A file that is in UTF-8 already is not checked, and keeps its byte-order mark."""
    with reading(path, encoding), open_bytes(path) as file:
        yield file if is_utf8(encoding) else codecs.EncodedFile(file, "utf-8", encoding)


def _detect(file: BinaryIO, path: Path) -> str:
    """The encoding of a sample: the first part of the file that is more than ASCII, up to the end of a line."""
    import charset_normalizer  # here, since every run imports this module and few read text

    sample = next((piece for piece in iter(lambda: file.read(1 << 16), b"") if not piece.isascii()), b"")
    if sample:
        sample = sample[:4096] if b"\0" in sample else sample + file.read(_SAMPLE_BYTES) + file.readline()
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1.0)
    # The library ranks by how tidy the text looks, but no other encoding is valid UTF-8 by chance.
    match = next((match for match in matches if match.encoding == "utf_8"), matches.best())
    if match is None:
        raise Refused(f"{path} is not in UTF-8, UTF-16 or Windows-1252. If it is text, set data.encoding.")
    return match.encoding


def notice(path: Path, guessed: str | None) -> str | None:
    """What to tell the user of an encoding that was detected, unless it is UTF-8."""
    if not guessed or is_utf8(guessed):
        return None
    if guessed != "cp1252":
        return f"Read {path.name} as {guessed.upper().replace('_', '-')}."
    return f"Read {path.name} as Windows-1252 (cp1252). If its accents look wrong, set data.encoding, as in cp1250."


def is_utf8(encoding: str) -> bool:
    return encoding.lower().replace("_", "").replace("-", "") in ("utf8", "utf8sig", "ascii")


@contextmanager
def reading(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except LookupError as error:
        if type(error) is not LookupError:
            raise
        raise Refused(f"data.encoding: {error}.") from None
    except UnicodeError:
        raise Refused(f"{path} is not text in {encoding} throughout. Set data.encoding, as in cp1252.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise Refused(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
