"""An ensemble as a `Predictor`.

Its folder holds `ensemble.json` with the weights, a copy of each member under `members/`, and the first member's config
and encoder, by which it is listed and learnt from like any run.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from trainer import disk
from trainer.config.overrides import Override
from trainer.data.batch import Batch, concatenate
from trainer.data.encoders.encoder import Encoder
from trainer.data.loading.rows import RowSplit
from trainer.data.loading.samples import named_inputs
from trainer.data.readers import frames
from trainer.data.source import Data, Epoch, Inputs, Split, Step
from trainer.engine.events import Observer
from trainer.engine.objective import LossTraits, Objective
from trainer.errors import Refused
from trainer.inference import averaging
from trainer.inference.predictor import Predictor, load
from trainer.schema import Schema
from trainer.store.folder import ENSEMBLE_FILE, check_format


@dataclass
class Ensemble(Predictor):
    """Members that were fitted on other rows, as folds are, encode differently. The input then has a part for each."""

    members: list[Predictor]
    readers: list[Predictor]  # one member for each way of encoding

    @classmethod
    def of(cls, members: Sequence[Predictor], weights: Sequence[float]) -> "Ensemble":
        first, encodings = members[0], list(map(encoding_of, members))
        readers = [member for index, member in enumerate(members) if encodings.index(encodings[index]) == index]
        offsets = [0, *accumulate(len(reader.schema.inputs) for reader in readers)]
        distinct = list(map(encoding_of, readers))
        starts = [offsets[distinct.index(encoding)] for encoding in encodings]

        assert first.schema.target
        schema = first.schema
        if len(readers) > 1:
            fields = [field for reader in readers for field in reader.schema.inputs.values()]
            schema = Schema({f"input{index}": field for index, field in enumerate(fields)}, schema.target, "positional")
        model = averaging.Average([member.objective for member in members], weights, starts, first.schema.target)
        task = averaging.task_for([member.task for member in members], schema, first.config.task, model)
        objective = Objective(model, task, first.runner, LossTraits()).to(first.runner.device).eval()
        config = replace(first.config, optim=replace(first.config.optim, phases={}))
        return cls(config, schema, first.encoder, objective, first.step, first.observer, list(members), readers)

    @property
    def encoders(self) -> list[Encoder]:
        return [reader.encoder for reader in self.readers if reader.encoder]

    def pieces(self, inputs: Any, keep: Sequence[str] = ()) -> Iterator[Inputs]:
        first, *others = self.readers
        if others and frames.is_frame(inputs):  # once, and some frames are streams that can be read only once
            inputs = frames.to_arrow(inputs)
        streams = [_Rows(reader.pieces(inputs)) for reader in others]
        for piece in first.pieces(inputs, keep):
            parts = [piece.batch.input, *(stream.take(piece.batch.size) for stream in streams)]
            yield replace(piece, batch=replace(piece.batch, input=_joined(parts)))

    def encode(self, raw: Any) -> Any:
        return _joined([reader.encode(raw) for reader in self.readers])

    def labelled(self, paths: Sequence[Path]) -> Split:
        """Without the rows that any member's starting weights were trained on."""
        splits = [reader.labelled(paths) for reader in self.readers]
        of_warm_starts = [member.labelled(paths) for member in self.members if member.config.model.weights]
        if unseen := [split.rows for split in of_warm_starts if isinstance(split, RowSplit)]:
            rows = reduce(np.intersect1d, unseen)
            splits = [split.part(rows) for split in splits if isinstance(split, RowSplit)]
        return self._zipped(splits)

    def training_data(self, check: bool = True) -> Data:
        """With folds there is no validation split, since each of its rows trained some member."""
        every = [reader.training_data(check) for reader in self.readers]
        has_folds = any(member.config.data.fold for member in self.members)
        names = [name for name in every[0].splits if name != "train" and not (has_folds and name == "val")]
        splits = {name: self._zipped([data.splits[name] for data in every]) for name in names}
        return replace(every[0], schema=self.schema, splits=splits)

    def _zipped(self, splits: list[Split]) -> Split:
        return splits[0] if len(splits) == 1 else _ZippedSplit(splits, [reader.schema for reader in self.readers])


def load_ensemble(
    path: Path, checkpoint: int | str, overrides: Sequence[Override], observer: Observer | None
) -> Ensemble:
    """Each member is opened as a run is, under the same rules of trust."""
    if checkpoint not in ("best", "final"):
        raise Refused(f"checkpoint={checkpoint}: an ensemble keeps only the best checkpoint of each member.")
    saved = disk.read_json(path / ENSEMBLE_FILE)
    try:
        check_format(saved["format"], path)
        weights = [float(member["weight"]) for member in saved["members"]]
    except (LookupError, TypeError, ValueError):
        weights = []
    if not weights:
        raise Refused(f"{path / ENSEMBLE_FILE} is damaged.")
    # The others read the same files, and would say the same of them.
    members = [
        load(member_folder(path, index), checkpoint, overrides, None if index else observer)
        for index in range(len(weights))
    ]
    return Ensemble.of(members, weights)


def member_folder(ensemble: Path, index: int) -> Path:
    return ensemble / "members" / f"{index:03d}"


def encoding_of(run: Predictor) -> Any:
    """Equal for runs that turn the same file into the same input."""
    if run.encoder is None:
        return run.schema.inputs, run.config.data.component.target, run.config.data.component.args
    return run.encoder.to_json() | {"target": None}


def _joined(inputs: Sequence[Any]) -> Any:
    if len(inputs) == 1:
        return inputs[0]
    return tuple(field for own in inputs for field in named_inputs(own).values())


class _Rows:
    """A stream of pieces, cut again into those of other sizes."""

    def __init__(self, pieces: Iterator[Inputs]) -> None:
        self.pieces, self.left = pieces, Batch(None, None, 0)

    def take(self, count: int) -> Any:
        parts = []
        while count:
            batch = self.left if self.left.size else next(self.pieces).batch
            taken = batch.rows(0, count)
            self.left, count = batch.rows(taken.size, batch.size), count - taken.size
            parts.append(taken.input)
        return concatenate(parts)


class _ZippedSplit(Split):
    """The same samples, as each encoder gives them."""

    def __init__(self, splits: list[Split], schemas: list[Schema]) -> None:
        self.splits, self.schemas = splits, schemas
        self.size, self.rows = splits[0].size, getattr(splits[0], "rows", None)

    def steps(self, epoch: Epoch) -> Generator[Step, None, None]:
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(split.steps(replace(epoch, schema=schema))))
                for split, schema in zip(self.splits, self.schemas, strict=True)
            ]
            for steps in zip(*streams, strict=True):
                inputs = _joined([step.batch.input for step in steps])
                yield replace(steps[0], batch=replace(steps[0].batch, input=inputs))
