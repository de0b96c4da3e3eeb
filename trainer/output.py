"""Standard output and error that outlive their reader."""

import io
import sys
from typing import Any


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def survive_closed_output() -> None:
    """Drop what can no longer be printed, by us or by the user's code. A closed pipe or terminal must not end a run."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None or stream is not getattr(sys, f"__{name}__"):
            continue
        stream.flush()
        file = _LossyFile(stream.fileno(), "w", closefd=False)
        buffer: Any = file if stream.write_through else io.BufferedWriter(file)
        options = {"line_buffering": stream.line_buffering, "write_through": stream.write_through}
        setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, stream.errors, **options))
