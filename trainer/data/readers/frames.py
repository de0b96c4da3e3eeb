"""Tables in memory, of pandas, Polars, Arrow or any other library that speaks Arrow's stream interface."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.data import cache
from trainer.errors import Refused

if TYPE_CHECKING:
    import pyarrow as pa


def is_frame(value: Any) -> bool:
    return hasattr(type(value), "__arrow_c_stream__")


def to_arrow(frame: Any) -> "pa.Table":
    """The frame as an Arrow table, which shares its memory wherever the types allow."""
    import pyarrow as pa

    try:
        try:
            table = pa.table(frame)
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
            table = pa.table(_mixed_columns_as_text(frame))
    except (pa.ArrowException, ValueError, TypeError, AttributeError) as error:
        raise Refused(f"Cannot read the {type(frame).__name__} as a table: {error}") from None
    # pandas adds its index. Row numbers that were left by a filter or a shuffle are no input, but times are.
    unnamed = [field for field in table.schema if field.name.startswith("__index_level_")]
    row_numbers = [field.name for field in unnamed if pa.types.is_integer(field.type)]
    table = table.drop_columns(row_numbers).replace_schema_metadata(None)
    return table.cast(pa.schema([field.with_type(_without_views(field.type)) for field in table.schema]))


def write_parquet(table: "pa.Table", path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    try:
        pyarrow.parquet.write_table(table, path)
    except pa.ArrowNotImplementedError as error:
        raise Refused(f"The table has a column of a type that cannot be stored: {error}") from None


@contextmanager
def as_file(content: "bytes | pa.Table", suffix: str, name: str) -> Iterator[Path]:
    """A temporary file, which leaves nothing in the cache and which refusals call by this name."""
    with tempfile.TemporaryDirectory(prefix="trainer-") as folder:
        path = Path(folder, f"input{suffix}")
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            write_parquet(content, path)
        try:
            with cache.bypassed():
                yield path
        except Refused as refusal:
            refusal.args = (str(refusal).replace(str(path), name).replace(path.name, name),)
            raise


def _mixed_columns_as_text(frame: Any) -> Any:
    """A pandas column may mix types, as in [1, "?"]. As text, it reads as the same column of a CSV file does."""
    import pyarrow as pa

    mixed = {}
    for name, column in frame.items():
        try:
            pa.array(column)
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
            mixed[name] = "string"
    return frame.astype(mixed)


def _without_views(arrow_type: "pa.DataType") -> "pa.DataType":
    """Polars gives its text as string views, which few of Arrow's functions take."""
    import pyarrow as pa

    if pa.types.is_dictionary(arrow_type):
        return pa.dictionary(pa.int32(), _without_views(arrow_type.value_type))
    return pa.large_string() if pa.types.is_string_view(arrow_type) else arrow_type
