"""A table that lists texts or the paths of files, each with its label."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.readers.labelled_files import Labelled
from trainer.data.readers.table import labels
from trainer.data.readers.table.cells import as_texts
from trainer.data.readers.table.columns import infer
from trainer.data.readers.table.layout import Format
from trainer.data.readers.table.shards import Shards, list_files
from trainer.errors import Refused, abridge


class Listing:
    def __init__(
        self,
        paths: Sequence[Path],
        options: Format,
        column: int | str | None,
        target: int | str | None,
        fits: Callable[[list[str]], float],
    ) -> None:
        """`fits` scores a column's first cells, to find the items when no column is named."""
        self.paths, self.column, self.target, self.fits = paths, column, target, fits
        self.table = Shards.open(list_files(paths), options, [name for name in (column, target) if name is not None])

    def items(self) -> list[str]:
        return self._cells(self._column_of_items(None))

    def labelled(self, notice: Callable[[str], None]) -> Labelled:
        table, file = self.table, self.paths[0].name
        target = None if self.target is None else table.find(self.target, "data.target")
        column = self._column_of_items(target)
        others = [name for name in table.names if name != column]
        if target is None and len(others) > 1:  # a separator at the end of each line makes an empty column
            others = [name for name in others if any(map(str.strip, self._cells(name)))]
        if target is None and len(others) != 1:
            raise Refused(f"data.target needs a value: the column to predict. {file} has {abridge(table.names)}.")
        targets, kept = self._labels(target or others[0])
        if not kept.any():
            raise Refused(f"No row of {file} has a target.")
        if not kept.all():
            notice(f"Left out {(~kept).sum():,} of {len(kept):,} rows in {file}, which have no target.")
        for text in table.notices():
            notice(text)
        heading = column if table.shards[0].layout.has_header else None
        return Labelled(self.paths, self._cells(column), targets, heading).only(kept)

    def _column_of_items(self, target: str | None) -> str:
        names = [name for name in self.table.names if name != target]
        if not names or (first := next(self.table.chunks(names), None)) is None:
            raise Refused(f"{self.paths[0]} has no rows, or no column but the target.")
        if self.column is not None:
            return self.table.find(self.column, "data.column")
        scores = [self.fits(list(map(str, cells[:200].to_pylist()))) for cells in first]
        return names[scores.index(max(scores))]

    def _cells(self, name: str) -> list[str]:
        chunks = self.table.chunks([name])
        return [cell for (cells,) in chunks for cell in as_texts(cells).to_pylist()]

    def _labels(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The label of each row, and which rows have one."""
        (column,) = infer(self.table, [name], {})
        if column.holds_numbers:
            pieces = self.table.pieces([name], [name] if column.reader == "point" else [])
            values = np.concatenate([piece.values(name, str(column.reader)) for piece in pieces])
            return values, ~np.isnan(values)
        chunks = (piece.distinct[name] for piece in self.table.pieces([name]))
        values = np.concatenate([np.array(chunk.text().to_pylist())[chunk.places] for chunk in chunks])
        return values, values != ""


def in_one_spelling(spelt: np.ndarray, known: Sequence[Any]) -> np.ndarray:
    """Each row's label, with the spellings of one class made one."""
    distinct, first_rows, places = np.unique(spelt, return_index=True, return_inverse=True)
    order = np.argsort(first_rows)
    names = np.array(labels.in_one_spelling(distinct[order].tolist(), known))
    return names[np.argsort(order)][places]
