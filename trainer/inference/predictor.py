"""A run's model with its preprocessing, ready to predict."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from trainer import urls
from trainer.config.imports import expose_user_code
from trainer.config.overrides import Override
from trainer.config.settings import Config
from trainer.data.batch import Batch, Padded, concatenate, floats_as, leaves, map_tensors
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.images import ImageEncoder
from trainer.data.load import load_data
from trainer.data.loading.gathered import GatheredSplit, arrange, present
from trainer.data.loading.samples import may_be_padded, named_inputs, with_mask
from trainer.data.readers import frames
from trainer.data.readers.files import expand
from trainer.data.seen_rows import unseen_test_rows
from trainer.data.source import Data, Inputs, Request, Source, Split
from trainer.data.streams import collate
from trainer.engine.evaluate import Evaluator
from trainer.engine.events import Observer
from trainer.engine.inference_loop import infer
from trainer.engine.loader import Loader
from trainer.engine.objective import LossTraits, Objective
from trainer.engine.setup.build_objective import build_objective
from trainer.engine.setup.prepare import open_source
from trainer.engine.shortcuts.convolutions import speed_up_convolutions
from trainer.engine.shortcuts.cpu_kernels import fast_cpu_kernels
from trainer.engine.state import load_scored
from trainer.errors import Refused, abridge
from trainer.inference.columns import Columns, as_table, flattened, with_inputs
from trainer.remote.copies import fetch
from trainer.runner.choices import choose
from trainer.runner.group import Group
from trainer.runner.host import keeping_generators
from trainer.runner.runner import Runner
from trainer.schema import Field, Schema
from trainer.store.checkpoints import Checkpoints
from trainer.store.folder import RunFolder, check_same_data
from trainer.tasks.task import Task

if TYPE_CHECKING:
    import pyarrow as pa

    from trainer.data.readers.table.columns import Column

_ROWS_AT_ONCE, _TEXTS_AT_ONCE = 512, 512


@dataclass
class Predictor:
    """Inputs are a file's path, a DataFrame, a Dataset, or arrays with a row for each sample.

    Several arrays come in a dict or a tuple. A run on documents also takes a list of texts.
    """

    config: Config
    schema: Schema
    encoder: Encoder | None
    objective: Objective
    step: int
    observer: Observer

    @property
    def model(self) -> nn.Module:
        """The bare module, in eval mode."""
        return self.objective.model

    @property
    def task(self) -> Task:
        return self.objective.task

    @property
    def runner(self) -> Runner:
        return self.objective.runner

    @property
    def encoders(self) -> list[Encoder]:
        """Those that feed the model. Only an ensemble may have several."""
        return [self.encoder] if self.encoder else []

    @property
    def input_columns(self) -> "list[Column]":
        """The columns that a run on a table reads. Other runs have none."""
        columns = [column for encoder in self.encoders for column in getattr(encoder, "input_columns", ())]
        return list({column.name: column for column in columns}.values())

    def __call__(self, inputs: Any) -> Any:
        """The model's output, on the CPU."""
        return concatenate([self.outputs(piece.batch.input) for piece in self._pieces(inputs)])

    def predict(self, inputs: Any) -> Any:
        """For each sample, its class label or its value."""
        predictions = self.task.predict(self(inputs))["prediction"]
        return self.encoder.regroup(predictions) if self.encoder else predictions

    def predict_table(self, inputs: Any, keep: Sequence[str] = ()) -> "pa.Table":
        """Every column that `trainer predict` would write. `keep` names input columns to carry over."""
        return as_table(self.predict_pieces(inputs, [keep] if isinstance(keep, str) else keep))

    def predict_pieces(self, inputs: Any, keep: Sequence[str] = ()) -> Iterator[Columns]:
        """The same columns, some rows at a time."""
        if keep and not self.source()[0].has_columns:
            raise Refused("keep= names columns to carry over, and this run was not trained with data=table.")
        for piece in self._pieces(inputs, keep):
            predicted = self.task.predict(self.outputs(piece.batch.input))
            if self.encoder and self.encoder.kind == "series":  # a row for each step ahead
                predicted = {name: self.encoder.regroup(values).flatten(0, 1) for name, values in predicted.items()}
            yield with_inputs(piece.beside, flattened(predicted, self.schema.target))

    def columns(self, inputs: Any) -> Columns:
        """The predictions for inputs that are already preprocessed."""
        return flattened(self.task.predict(self.outputs(inputs)), self.schema.target)

    def encode(self, raw: Any) -> Any:
        """The model's input for some samples, in the form that the run's encoder takes them."""
        assert self.encoder
        return self.encoder.encode(raw)

    def preprocess(self, inputs: Any) -> Any:
        """The inputs as the bare module takes them."""
        return concatenate([piece.batch.input for piece in self._pieces(inputs)])

    def _pieces(self, inputs: Any, keep: Sequence[str] = ()) -> Iterator[Inputs]:
        """Inputs of any kind, preprocessed a piece at a time."""
        if isinstance(inputs, str | os.PathLike):
            yield from self.read([fetch(urls.to_path(inputs))], keep)
        elif _is_list_of(Path, inputs):
            yield from self.read(inputs, keep)
        elif self.encoder and frames.is_frame(inputs):
            yield from self._read_table(frames.to_arrow(inputs), keep)
        elif isinstance(inputs, Dataset):
            source, request = self.source()
            yield from map(_piece, source.from_dataset(inputs, self.schema, request, self.runner.dtype))
        elif self.encoder and self.encoder.kind in ("documents", "terms") and _is_list_of(str, inputs):
            for start in range(0, len(inputs), _TEXTS_AT_ONCE):
                texts = inputs[start : start + _TEXTS_AT_ONCE]
                yield replace(_piece(self.encode([text.strip() for text in texts])), beside={"text": texts})
        else:
            yield _piece(self._from_arrays(inputs))

    def _read_table(self, table: "pa.Table", keep: Sequence[str]) -> Iterator[Inputs]:
        from trainer.data.readers.table.in_memory import InMemory

        if not len(table):
            raise Refused("The table has no rows.")
        if self.source()[0].has_columns:
            yield from self._unlabelled([InMemory(table)], keep)
        else:
            with frames.as_file(table, ".parquet", "the table") as path:
                yield from self.read([path], keep)

    def _from_arrays(self, inputs: Any) -> Any:
        if isinstance(self.encoder, ImageEncoder):
            inputs = self.encoder.rescale(inputs)
        elif self.encoder:
            raise Refused(f"A run on {self.encoder.kind} data reads files, not arrays. Give a path or a DataFrame.")
        given = named_inputs(inputs) if self.schema.call != "single" or isinstance(inputs, Mapping) else {"": inputs}
        if self.schema.call == "single":  # whatever it is called
            given["input"] = next((values for name, values in given.items() if not name.endswith("mask")), None)
        if missing := [name for name in self.schema.inputs if given.get(name) is None]:
            raise Refused(f"The model takes {self.schema.describe_inputs()}, and was not given {abridge(missing)}.")
        masks = {key: values for key, values in given.items() if key not in self.schema.inputs}
        masked = [
            with_mask(self._present(given[name], field), name, masks if field.has_mask else {})
            for name, field in self.schema.inputs.items()
        ]
        return arrange(masked, self.schema)

    def read(self, paths: Sequence[Path], keep: Sequence[str] = ()) -> Iterator[Inputs]:
        return self._unlabelled(expand([path.absolute() for path in paths], "predict"), keep)

    def _unlabelled(self, paths: Sequence[Any], keep: Sequence[str]) -> Iterator[Inputs]:
        source, request = self.source()
        return source.unlabelled(paths, self.schema, self.encoder, replace(request, keep=keep))

    def outputs(self, inputs: Any) -> Any:
        """From inputs that are already preprocessed."""
        fields = zip(self.schema.inputs.values(), named_inputs(inputs).values(), strict=False)
        if self.task.takes_mask and any(field.has_mask and may_be_padded(values) for field, values in fields):
            raise Refused("Some sequences end in zeros, which may be padding. Give a `mask` that is true elsewhere.")
        batch = Batch(floats_as(self.runner.dtype, inputs), None, len(next(leaves(inputs))))
        at_once = 4 * self.config.data.batch_size
        if self.encoder and self.encoder.kind == "table":  # whose batches are small to get more steps, not for memory
            at_once = max(at_once, _ROWS_AT_ONCE)
        (parts,) = infer(self.objective, [batch], self._output_on_cpu, at_once)
        return concatenate(parts) if parts else None

    def _output_on_cpu(self, batch: Batch) -> Any:
        return map_tensors(lambda tensor: tensor.detach().cpu(), self.objective.output(batch))

    @contextmanager
    def tuned(self) -> Iterator[None]:
        """Set the model and the process up for speed, as in training. The model keeps its new layout afterwards."""
        with self.runner.tuned(), fast_cpu_kernels(self.runner):
            self.speed_up()
            yield

    def speed_up(self) -> None:
        """Give convolutions the faster layout that they have in training, where a blank batch shows that it works."""
        fields = self.schema.inputs.values()
        has_convolutions = any(isinstance(module, nn.Conv2d) for module in self.model.modules())
        if has_convolutions and all(field.dtype == "float32" and field.numel for field in fields):
            blank = arrange([torch.zeros(2, *filter(None, field.shape)) for field in fields], self.schema)
            batch = self.runner.place(Batch(floats_as(self.runner.dtype, blank), None, 2))
            with suppress(TypeError, RuntimeError):  # not every model can be copied
                copy = deepcopy(self.model)
                speed_up_convolutions(self.model, copy, lambda: self.task.forward(copy, batch), self.config)

    def source(self) -> tuple[Source, Request]:
        return open_source(self.config, self.observer)

    def evaluator(self, data: Data) -> Evaluator:
        """One that scores this model on the data."""
        loader = Loader(replace(data, schema=self.schema), self.config.data, self.config.seed, self.runner)
        micro = self.config.train.micro_batch_size
        phases: list[str | None] = [*self.config.optim.phases] or [None]
        return Evaluator(self.objective, loader, phases, micro if isinstance(micro, int) else None)

    def labelled(self, paths: Sequence[Path]) -> Split:
        """Other files with targets, read as a test split is in training."""
        source, request = self.source()
        split = source.labelled(paths, self.schema, self.encoder, request)
        if request.earlier_rows and isinstance(split, GatheredSplit):
            split.keep(unseen_test_rows(request.earlier_rows, split.size, split.digests, request.notice))
        return split

    def training_data(self, check: bool = True) -> Data:
        """The data that the run was trained on, which must be unchanged for the splits to hold."""
        source, request = self.source()
        unweighted = replace(request.config, weights=None) if request.config.weights == "balanced" else request.config
        data = load_data(source, replace(request, config=unweighted, encoder=self.encoder, needs_classes=False))
        if check and self.config.run.dir:
            check_same_data(RunFolder(self.config.run.dir).record().fingerprints, data.fingerprints)
        return data

    def _present(self, values: Any, field: Field) -> Any:
        if isinstance(values, list):
            values = collate(values)
            values = Padded.whole(values) if field.has_mask and isinstance(values, Tensor) else values
        if isinstance(values, list):
            return values
        if isinstance(values, Padded):
            return Padded(self._present(values.values, field), values.mask)
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
        if field.divisor != 1 and tensor.is_floating_point():
            raise Refused(f"The model was trained on uint8 images, which it scales itself, but got {tensor.dtype}.")
        if not field.is_variable:
            wanted = [size for size in field.shape if size != 1]
            if tensor.ndim == 0 or [size for size in tensor.shape[1:] if size != 1] != wanted:
                raise Refused(f"The input has shape {list(tensor.shape)}, but the model takes {field}.")
            tensor = tensor.reshape(len(tensor), *field.shape)  # type: ignore[arg-type]
        return present(tensor, field, self.runner.dtype)


def load(
    path: Path, checkpoint: int | str = "best", overrides: Sequence[Override] = (), observer: Observer | None = None
) -> Predictor:
    folder, checkpoints = RunFolder(path), Checkpoints(path)
    # The hardware that trained it may not be here.
    here = {"runner.device": "cpu", "runner.replicas": 1, "runner.compile": False}
    config = folder.open_config([*(Override(key, value) for key, value in here.items()), *overrides])
    if config.runner.precision != "fp64" and not any(override.key == "runner.precision" for override in overrides):
        config = replace(config, runner=replace(config.runner, precision="fp32"))  # 16 bits would round
    expose_user_code(config)
    schema, runner = Schema.from_json(folder.record().schema), Runner(choose(config.runner), Group())
    step = _pick_step(checkpoints, checkpoint)
    parts = checkpoints.load_refit(step) if checkpoint == "final" else checkpoints.load_scored(step)
    with keeping_generators():
        objective = build_objective(config, schema, runner, LossTraits(**parts.get("traits", {})), pin=parts.get("pin"))
        load_scored(objective, parts)
    objective.context.step = step
    return Predictor(config, schema, folder.encoder(), objective.eval(), step, observer or Observer())


def _piece(inputs: Any) -> Inputs:
    return Inputs(Batch(inputs, None, len(next(leaves(inputs)))), {})


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _pick_step(checkpoints: Checkpoints, which: int | str) -> int:
    best, steps = checkpoints.best_step(), checkpoints.steps()
    step = {"final": best, "best": best, "last": steps[-1]}.get(str(which), which)
    if step not in steps:
        raise Refused(f"checkpoint={which}: expected final, best, last or one of the steps kept: {abridge(steps)}.")
    return int(step)
