"""Tables that were handed to `trainer.fit` in memory. A copy in the run's folder lets it resume like any other."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from trainer import disk
from trainer.data.readers import files, frames
from trainer.store.folder import RunFolder


@contextmanager
def stored_tables(tables: Mapping[int, Any], run: Path) -> Iterator[dict[int, Path]]:
    """The Parquet file of each table, under the same key. If no run comes to use a new file, it is removed again."""
    folder = run / "data"
    before = set(folder.glob("table-*"))
    new_folders = [path for path in (folder, run) if not path.exists()]
    paths: dict[int, Path] = {}
    try:
        for key, table in tables.items():
            paths[key] = _store(table, folder)
        yield paths
    finally:
        config_file = RunFolder(run).config_file
        config = config_file.read_text(encoding="utf-8") if config_file.is_file() else ""
        for path in set(paths.values()) - before:
            if path.name not in config:
                path.unlink(missing_ok=True)
        for path in new_folders:
            with suppress(OSError):
                path.rmdir()


def _store(table: Any, folder: Path) -> Path:
    """Named by its content, so that another table can never replace the one that a run was trained on."""
    partial = folder / f".{uuid4().hex}"
    with disk.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            frames.write_parquet(frames.to_arrow(table), partial)
            disk.sync(partial)
            path = folder / f"table-{files.digest([partial])[:12]}.parquet"
            if not path.exists():
                partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)
    return path
