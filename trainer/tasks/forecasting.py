"""The next stretch of a series, from the stretch before it."""

from typing import Any

from torch import Tensor

from trainer.data.batch import Batch
from trainer.tasks.regression import Regression


class Forecasting(Regression):
    """`mse` is on standardised values, as papers report it, so that no column outweighs the rest."""

    trivial_name = "the last value"

    def describe(self) -> str:
        return "forecasting"

    def default_metrics(self) -> tuple[str, ...]:
        return ("mse", "rmse", "mae")

    def measure(self, output: Any, batch: Batch) -> dict[str, Any]:
        rows = super().measure(output, batch)
        if "mse" in rows:
            rows["mse"] = self.metrics["mse"].measure(*self._aligned(output, batch, standard=True))
        return rows

    def trivial_output(self, batch: Batch) -> Tensor | None:
        past, future = self.schema.input, self.schema.target
        if not (future and future.columns and self._is_scaled):
            return None
        columns = [past.columns.index(name) for name in future.columns]
        return batch.input[:, -1:, columns].expand(-1, future.shape[0], -1)
