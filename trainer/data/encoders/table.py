"""A table's rows as vectors."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.table_features import Feature
from trainer.data.encoders.table_vectors import Vectorizer, Vectors
from trainer.data.readers.table.columns import NUMERIC, Column, infer
from trainer.data.readers.table.in_memory import InMemory
from trainer.data.readers.table.layout import Format, Headerless
from trainer.data.readers.table.shards import Shards
from trainer.data.readers.table.store import Selection, stores_in_passing
from trainer.schema import Schema


@dataclass(frozen=True, kw_only=True)
class TableEncoder(Encoder):
    kind = "table"

    features: list[Feature]
    target_columns: list[Column]
    identifiers: list[str] = field(default_factory=list)  # columns that are written beside the predictions
    headerless: Headerless | None = None
    missing: list[float | str] = field(default_factory=list)  # as `data.missing` gave them

    @property
    def schema(self) -> Schema:
        return Schema({"input": self.vectorizer.field()}, self.target)

    @cached_property
    def vectorizer(self) -> Vectorizer:
        return Vectorizer(self.features)

    @cached_property
    def input_columns(self) -> list[Column]:
        """The columns that another table needs, each with the kind and spelling that training found."""
        last = {feature.name: feature for feature in self.features}  # a column of lists has one for each item
        return [
            Column(name, last[name].kind, last[name].reader, unit=last[name].unit, width=last[name].item + 1)
            for name in last
        ]

    def encode(self, raw: pa.Table) -> Tensor:
        """A vector for each row. Columns are matched by name, and may be typed or spelt as in a file."""
        if not len(raw):
            return torch.empty(0, self.vectorizer.width)
        cells = InMemory(raw)
        table = Shards([cells], Format(missing=self.missing))
        # Only numbers and dates that come as text have a spelling to work out, which is most of the time for one row.
        spelt = {
            column.name: column
            for column in self.input_columns
            if column.kind in NUMERIC and not cells.stores_as(column.name, column.kind)
        }
        surveyed = {column.name: column for column in infer(table, list(spelt), spelt)} if spelt else {}
        columns = [
            surveyed.get(column.name) or replace(column, reader="dmy" if column.kind == "date" else "point")
            for column in self.input_columns
        ]
        stores = stores_in_passing(Selection(table, columns, required=[]))
        vectors = [Vectors(self.vectorizer, store)(np.arange(len(store))) for store in stores]
        return torch.from_numpy(np.concatenate(vectors))
