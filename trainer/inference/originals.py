"""Samples of a split as the user gave them: a table's rows, the paths of images, or texts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainer.data.encoders.table import TableEncoder
from trainer.data.loading.order import Rows
from trainer.data.readers import files, text_files
from trainer.data.readers.table.cells import as_texts
from trainer.data.readers.table.reading import survey_like
from trainer.data.readers.table.shards import list_files
from trainer.data.readers.table.store import Store, stores_in_passing
from trainer.data.source import Data, Request
from trainer.data.sources.documents import Documents
from trainer.data.sources.labelled import LabelledSource
from trainer.data.sources.table import Table
from trainer.inference.predictor import Predictor

_CHARACTERS_OF_A_FILE = 2_000


def originals(trained: Predictor, data: Data, split: str, places: Sequence[int]) -> pa.Table | None:
    """A row for each of these places in the split. None for data that has no form but its tensors."""
    source, request = trained.source()
    if not isinstance(source, Table | LabelledSource):
        return None
    rows = data.splits[split].rows[list(places)]  # type: ignore[attr-defined]
    if isinstance(source, Table):
        assert isinstance(trained.encoder, TableEncoder)
        paths = files.split_paths(request.config)
        return _table_rows(source, paths.get(split, paths["train"]), rows, trained.encoder, request)
    paths = source.split_paths(request)
    own_paths = paths.get(split, paths["train"])
    found = source.with_column(getattr(trained.encoder, "column", None), own_paths).find(own_paths, request)
    items = [found.items[row] for row in rows]
    if not isinstance(source, Documents):
        return pa.table({"path": items})
    if found.is_in_table:
        return pa.table({"text": items})
    texts = [text_files.beginning(Path(item), source.encoding, _CHARACTERS_OF_A_FILE).strip() for item in items]
    return pa.table({"path": items, "text": texts})


def _table_rows(source: Table, paths: list[Path], rows: Rows, encoder: TableEncoder, request: Request) -> pa.Table:
    """Every cell of some rows, which are numbered among those that have a target."""
    table = source.open_like(list_files(paths), encoder.target_columns, encoder.headerless, request)
    table.carried = names = table.names
    wanted, pieces, first = np.sort(rows), [], 0
    for store in stores_in_passing(survey_like(table, encoder.target_columns)):
        labelled = np.flatnonzero(np.all([_is_filled(store, name) for name in encoder.target.columns], axis=0))
        chosen = labelled[wanted[(wanted >= first) & (wanted < first + len(labelled))] - first]
        pieces.append([column.take(chosen) for column in store.carried.values()])
        first += len(labelled)
    columns = [_joined(parts) for parts in zip(*pieces, strict=True)]
    return pa.Table.from_arrays(columns, names=names).take(np.searchsorted(wanted, rows))


def _is_filled(store: Store, name: str) -> np.ndarray:
    if name in store.vocabularies:
        return np.array([bool(spelling) for spelling in store.vocabularies[name]])[store.values(name)]
    return ~np.isnan(store.values(name))


def _joined(parts: Sequence[pa.Array]) -> pa.Array:
    """Shards may store one column in different types."""
    is_one_type = len({part.type for part in parts}) == 1
    return pa.concat_arrays(list(parts) if is_one_type else list(map(as_texts, parts)))
