"""A file that comes as a request's body: what format it has, and whether it is small enough once unpacked."""

import io
import zipfile

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from trainer.errors import Refused
from trainer.inference.serving.batching import Body
from trainer.inference.serving.limits import Limits

_SUFFIX_BY_START = {b"PAR1": ".parquet", b"\x93NUMPY": ".npy", b"\xd0\xcf\x11\xe0": ".xls", b"PK\x03\x04": ".zip"}


def checked_suffix(body: Body, limits: Limits) -> str:
    """The ending that such a file would have. Clients seldom say, so its first bytes decide where they can."""
    content = body.content
    suffix = next((suffix for start, suffix in _SUFFIX_BY_START.items() if content.startswith(start)), None)
    if suffix is None:
        return ".jsonl" if content.lstrip().startswith(b"{") else ".csv"
    try:
        if suffix == ".zip":
            members = zipfile.ZipFile(io.BytesIO(content)).infolist()
            limits.check_unpacked(sum(member.file_size for member in members))
            names = {member.filename for member in members}
            return ".ods" if "mimetype" in names else ".xlsx" if "[Content_Types].xml" in names else ".npz"
        if suffix == ".parquet":
            metadata = ParquetFile(io.BytesIO(content)).metadata
            limits.check_rows(metadata.num_rows)
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            limits.check_unpacked(sum(group.total_byte_size for group in groups))
    except (zipfile.BadZipFile, pa.ArrowException, OSError) as error:
        raise Refused(f"Cannot read the body: {error}") from None
    return suffix


def says_table(body: Body) -> bool:
    return body.media_type in ("text/csv", "text/tab-separated-values")


def as_text(body: Body) -> str:
    try:
        return body.content.decode("utf-8-sig")
    except UnicodeError:
        raise Refused("The body is not text in UTF-8.") from None
