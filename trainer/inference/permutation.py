"""Which columns a model relies on: how much worse it does when each is shuffled among the rows."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from torch import Tensor

from trainer.data.batch import Batch
from trainer.data.readers.table.layout import name_key
from trainer.inference.diagnosis import errors
from trainer.inference.predictor import Predictor
from trainer.tasks.regression import Regression

MOST_COLUMNS = 300  # each is a pass over the rows, with every column encoded anew
_MOST_ROWS, _LEAST_ROWS, _CELLS = 2_000, 200, 60_000
_MOST_SHUFFLES = 5


def places_to_shuffle(samples: int, columns: int) -> list[int]:
    """A fixed random part of a split, smaller for a wide table."""
    count = min(samples, _MOST_ROWS, max(_LEAST_ROWS, _CELLS // columns))
    return sorted(np.random.default_rng(0).choice(samples, count, replace=False).tolist())


def column_importance(trained: Predictor, rows: pa.Table, actual: Tensor, columns: Sequence[str]) -> dict[str, float]:
    """For each column, the rise in log loss or RMSE. The largest comes first."""

    def loss(table: pa.Table) -> float:
        inputs = trained.encode(table)
        predicted, _ = trained.task.compared(trained.outputs(inputs), Batch(inputs, actual, len(actual)))
        mean = errors(trained.task, predicted, actual).double().mean().item()
        return math.sqrt(mean) if isinstance(trained.task, Regression) else mean

    generator, unshuffled = np.random.default_rng(0), loss(rows)
    shuffles = int(np.clip(_CELLS // (len(rows) * len(columns)), 1, _MOST_SHUFFLES))
    orders = [generator.permutation(len(rows)) for _ in range(shuffles)]
    place_of = {name_key(name): place for place, name in enumerate(rows.column_names)}
    rises = {}
    for name in columns:
        place = place_of[name_key(name)]
        losses = [loss(rows.set_column(place, name, rows.column(place).take(order))) for order in orders]
        rises[name] = float(np.mean(losses)) - unshuffled
    return dict(sorted(rises.items(), key=lambda item: -item[1]))
