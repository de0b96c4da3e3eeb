"""What a request's rows and files mean. There is a handler for each kind of run."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import pyarrow as pa

from trainer.data.encoders.images import ImageEncoder
from trainer.data.loading.gathered import arrange
from trainer.data.readers.frames import as_file
from trainer.data.readers.table.columns import Column
from trainer.errors import Refused
from trainer.inference.columns import with_inputs
from trainer.inference.json_rows import as_rows
from trainer.inference.predictor import Predictor
from trainer.inference.serving import uploads, values
from trainer.inference.serving.batching import Body
from trainer.inference.serving.limits import BadRequest, Limits

Rows = list[dict[str, Any]]


@dataclass(slots=True)
class Samples:
    """One request's rows, checked."""

    values: list[Any]
    echoed: Rows | None = None  # for each row, the fields that come back with its prediction
    can_share_batch: bool = True  # False if other requests beside it could change its answer

    def answered(self, predictions: Iterator[dict[str, Any]]) -> Rows:
        """This request's rows, taken from the front of its batch's."""
        own = list(islice(predictions, len(self.values)))
        return [with_inputs(*pair) for pair in zip(self.echoed, own, strict=True)] if self.echoed else own


class Handler(ABC):
    batch_size: ClassVar[int] = 128  # requests
    reads_ahead: ClassVar[bool] = False  # on a thread of its own, since reading is slow and never calls the model

    def __init__(self, trained: Predictor, limits: Limits) -> None:
        self.trained, self.limits = trained, limits

    @abstractmethod
    def fields(self) -> Rows:
        """What a row holds, for `GET /schema`."""

    @abstractmethod
    def read(self, rows: list[Any]) -> Samples | Rows:
        """Samples for `predict`, or else the finished answer. A bad row is refused with its field's name."""

    def read_file(self, body: Body) -> Samples | Rows:
        return self.predict_file(body.content, uploads.checked_suffix(body, self.limits))

    def predict(self, samples: list[Any]) -> Rows:
        """A row for each of the samples, which may come from several requests."""
        return as_rows(self.trained.columns(self.encode(samples)))

    def encode(self, samples: list[Any]) -> Any:
        return self.trained.encode(samples)

    def predict_file(self, content: "bytes | pa.Table", suffix: str) -> Rows:
        rows: Rows = []
        with as_file(content, suffix, "the body") as path:
            for columns in self.trained.predict_pieces([path]):
                self.limits.check_rows(len(rows) + len(next(iter(columns.values()))))
                rows += as_rows(columns)
        return rows

    @property
    def ignores_padding(self) -> bool:
        """Whether a sample's prediction is the same beside longer ones."""
        inputs = self.trained.schema.inputs.values()
        return self.trained.task.takes_mask or not any(field.is_variable for field in inputs)


class TableHandler(Handler):
    def __init__(self, trained: Predictor, limits: Limits, columns: list[Column], identifiers: list[str]) -> None:
        super().__init__(trained, limits)
        self.columns, self.identifiers = columns, identifiers
        self.names = [column.name for column in columns]

    def fields(self) -> Rows:
        inputs: Rows = [{"name": column.name, "kind": column.kind} for column in self.columns]
        return inputs + [{"name": name, "kind": "identifier", "optional": True} for name in self.identifiers]

    def read(self, rows: list[Any]) -> Samples:
        samples, echoed = [], []
        for number, given in enumerate(rows, start=1):
            row = values.with_fields(given, self.names, self.identifiers, number)
            samples.append([values.cell(row[column.name], column, number) for column in self.columns])
            echoed.append({name: row[name] for name in self.identifiers if name in row})
        is_doubtful = any(any(map(values.is_open_to_doubt, cells, self.columns)) for cells in samples)
        return Samples(samples, echoed, can_share_batch=not is_doubtful)

    def encode(self, samples: list[Any]) -> Any:
        arrays = list(map(values.column_of, zip(*samples, strict=True), self.columns))
        return self.trained.encode(pa.Table.from_arrays(arrays, names=self.names))


class SeriesHandler(Handler):
    """The rows of a request are the history of its series, and the answer is their forecast."""

    batch_size = 1

    def __init__(self, trained: Predictor, limits: Limits, columns: list[Column]) -> None:
        super().__init__(trained, limits)
        self.columns = columns

    def fields(self) -> Rows:
        return [{"name": column.name, "kind": column.kind} for column in self.columns]

    def read(self, rows: list[Any]) -> Rows:
        names = [column.name for column in self.columns]
        rows = [values.with_fields(row, names, [], number) for number, row in enumerate(rows, start=1)]
        arrays = [
            values.column_of([values.cell(row[column.name], column, n) for n, row in enumerate(rows, start=1)], column)
            for column in self.columns
        ]
        return self.predict_file(pa.Table.from_arrays(arrays, names=names), ".parquet")


class ImageHandler(Handler):
    reads_ahead = True

    def __init__(self, trained: Predictor, limits: Limits) -> None:
        super().__init__(trained, limits)
        self.encoders = [encoder for encoder in trained.encoders if isinstance(encoder, ImageEncoder)]

    def fields(self) -> Rows:
        return [{"name": "image", "kind": "the content of an image file, in base64"}]

    def read(self, rows: list[Any]) -> Samples:
        pixels = sum(field.numel or 0 for field in self.trained.schema.inputs.values())
        self.limits.check_unpacked(4 * pixels * len(rows))
        contents = []
        for number, row in enumerate(rows, start=1):
            text = values.text(row, ["image"], number)
            try:
                contents.append(base64.b64decode(text.rpartition(";base64,")[2], validate=True))
            except ValueError:
                raise Refused(f"Row {number}: image must be a file's content in base64, not a path or URL.") from None
        return self._decoded(contents)

    def read_file(self, body: Body) -> Samples:
        """Only ever an image, since a table would name paths."""
        return self._decoded([body.content])

    def encode(self, samples: list[Any]) -> Any:
        by_encoder = zip(self.encoders, zip(*samples, strict=True), strict=True)
        return arrange([encoder.stack(images) for encoder, images in by_encoder], self.trained.schema)

    def _decoded(self, contents: list[bytes]) -> Samples:
        """Decoding comes before batching, since nothing else shows that a file is damaged."""
        samples = [
            [encoder.pixels(content, f"image {number}") for encoder in self.encoders]
            for number, content in enumerate(contents, start=1)
        ]
        return Samples(samples)


class DocumentHandler(Handler):
    def __init__(self, trained: Predictor, limits: Limits, column: str | None) -> None:
        super().__init__(trained, limits)
        self.names = [column or "text", "text"]

    def fields(self) -> Rows:
        return [{"name": self.names[0], "kind": "text"}]

    def read(self, rows: list[Any]) -> Samples:
        texts = [values.text(row, self.names, number).strip() for number, row in enumerate(rows, start=1)]
        return Samples(texts, [{"text": text} for text in texts], self.ignores_padding)

    def read_file(self, body: Body) -> Samples | Rows:
        suffix = uploads.checked_suffix(body, self.limits)
        if suffix == ".csv" and not uploads.says_table(body):
            return self.read([uploads.as_text(body)])
        return self.predict_file(body.content, suffix)


class ArrayHandler(Handler):
    """For runs on arrays and on the user's own datasets, which have no encoder."""

    def fields(self) -> Rows:
        return [
            {"name": name, "kind": "uint8" if field.divisor != 1 else field.dtype, "shape": field.shape}
            for name, field in self.trained.schema.inputs.items()
        ]

    def read(self, rows: list[Any]) -> Samples:
        inputs, samples = self.trained.schema.inputs, []
        for number, given in enumerate(rows, start=1):
            named = given if isinstance(given, dict) else {next(iter(inputs)): given}
            row = values.with_fields(named, list(inputs), [], number)
            samples.append([values.array(row[name], field, f"Row {number}: {name}") for name, field in inputs.items()])
        return Samples(samples, can_share_batch=self.ignores_padding)

    def read_file(self, body: Body) -> Rows:
        suffix = uploads.checked_suffix(body, self.limits)
        if suffix not in (".npy", ".npz"):
            raise BadRequest("This run takes a JSON list of samples, or a .npy or .npz file.", 415)
        return self.predict_file(body.content, suffix)

    def encode(self, samples: list[Any]) -> Any:
        by_input = map(list, zip(*samples, strict=True))
        return self.trained.preprocess(dict(zip(self.trained.schema.inputs, by_input, strict=True)))
