"""Which columns a model relies on: how much worse it does when each is shuffled among the rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.data.batch import Batch
from trainer.data.readers.table.layout import name_key
from trainer.inference.diagnosis import errors
from trainer.inference.predictor import Predictor
from trainer.tasks.regression import Regression

MOST_COLUMNS = 300  # each is a pass over the rows
_MOST_ROWS, _LEAST_ROWS, _CELLS = 2_000, 200, 60_000
_MOST_SHUFFLES = 5
_VALUES_AT_ONCE = 1 << 24  # in the vectors that are made together


def places_to_shuffle(samples: int, columns: int) -> list[int]:
    """A fixed random part of a split, smaller for a wide table."""
    count = min(samples, _MOST_ROWS, max(_LEAST_ROWS, _CELLS // columns))
    return sorted(np.random.default_rng(0).choice(samples, count, replace=False).tolist())


def column_importance(trained: Predictor, rows: pa.Table, actual: Tensor, columns: Sequence[str]) -> dict[str, float]:
    """For each column, the rise in log loss or RMSE. The largest comes first."""

    generator = np.random.default_rng(0)
    shuffles = int(np.clip(_CELLS // (len(rows) * len(columns)), 1, _MOST_SHUFFLES))
    orders = [generator.permutation(len(rows)) for _ in range(shuffles)]
    place_of = {name_key(name): place for place, name in enumerate(rows.column_names)}
    rows = rows.select([place_of[name_key(name)] for name in columns]).rename_columns(columns)
    shuffled = [
        rows.set_column(place, name, rows.column(place).take(order))
        for place, name in enumerate(columns)
        for order in orders
    ]
    unshuffled, *losses = _losses(trained, [rows, *shuffled], actual)
    rises = np.reshape(losses, (len(columns), shuffles)).mean(1) - unshuffled
    return dict(sorted(zip(columns, rises.tolist(), strict=True), key=lambda item: -item[1]))


def _losses(trained: Predictor, tables: list[pa.Table], actual: Tensor) -> Iterator[float]:
    """The log loss or RMSE on each table. Many are encoded together, since each column has a fixed cost."""
    width = sum(field.numel or 1 for field in trained.schema.inputs.values())
    at_once = max(1, _VALUES_AT_ONCE // (len(actual) * width))
    for start in range(0, len(tables), at_once):
        group = tables[start : start + at_once]
        inputs, targets = trained.encode(pa.concat_tables(group)), torch.cat([actual] * len(group))
        predicted, _ = trained.task.compared(trained.outputs(inputs), Batch(inputs, targets, len(targets)))
        means = errors(trained.task, predicted, targets).double().view(len(group), -1).mean(1)
        yield from (means.sqrt() if isinstance(trained.task, Regression) else means).tolist()
