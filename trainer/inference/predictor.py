"""A run's model with its preprocessing, ready to predict."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from trainer.config.imports import expose_user_code
from trainer.config.overrides import Override
from trainer.config.settings import Config
from trainer.data.batch import Batch, concatenate, floats_as, leaves, map_tensors
from trainer.data.encoders.arrays import may_be_padded
from trainer.data.encoders.encoder import Encoder
from trainer.data.load import load_data
from trainer.data.loading.gathered import GatheredSplit
from trainer.data.loading.samples import named_inputs
from trainer.data.seen_rows import unseen_test_rows
from trainer.data.source import Data, Inputs, Request, Source, Split
from trainer.engine.evaluate import Evaluator
from trainer.engine.events import Observer
from trainer.engine.inference_loop import infer
from trainer.engine.loader import Loader
from trainer.engine.objective import LossTraits, Objective
from trainer.engine.setup.build_objective import build_objective
from trainer.engine.setup.prepare import open_source
from trainer.engine.shortcuts.cpu_kernels import fast_cpu_kernels
from trainer.engine.state import load_scored
from trainer.errors import Refused, abridge
from trainer.inference import channels_last
from trainer.inference.columns import Columns, as_table, flattened, with_inputs
from trainer.inference.inputs import InputReader
from trainer.inference.lengths import predict_by_length
from trainer.runner.choices import choose
from trainer.runner.group import Group
from trainer.runner.host import keeping_generators
from trainer.runner.runner import Runner
from trainer.schema import Schema
from trainer.store.checkpoints import Checkpoints
from trainer.store.folder import RunFolder, check_same_data
from trainer.tasks.ctc import Ctc
from trainer.tasks.task import Task

if TYPE_CHECKING:
    import pyarrow as pa

    from trainer.data.readers.table.columns import Column

_LEAST_ROWS_AT_ONCE = 512


@dataclass
class Predictor:
    """An opened run. Its inputs are paths, a DataFrame, a Dataset, or arrays with a row for each sample.

    Several arrays come in a dict or a tuple. To a run on documents, a list of strings is a list of texts.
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

    @property
    def micro_batch_size(self) -> int | None:
        micro = self.config.train.micro_batch_size
        return micro if isinstance(micro, int) else None

    @property
    def batch_size(self) -> int:
        """The samples that go through the model at once: more than in training, since no activations are kept."""
        is_table = self.encoder and self.encoder.kind == "table"  # its batches are small for more steps, not for memory
        return max(4 * (self.micro_batch_size or self.config.data.batch_size), _LEAST_ROWS_AT_ONCE if is_table else 1)

    def __call__(self, inputs: Any) -> Any:
        """The model's output, on the CPU."""
        if self._predicts_sequences:  # whose outputs can be joined only if they are padded alike
            return self.outputs(self.preprocess(inputs))
        return concatenate([self.outputs(piece.batch.input) for piece in self.pieces(inputs)])

    def predict(self, inputs: Any) -> Any:
        """For each sample, its class label or its value."""
        if self._predicts_sequences:
            return concatenate([self._predicted(piece.batch.input)["prediction"] for piece in self.pieces(inputs)])
        predictions = self.task.predict(self(inputs))["prediction"]
        return self.encoder.regroup(predictions) if self.encoder else predictions

    def predict_table(self, inputs: Any, keep: Sequence[str] = ()) -> "pa.Table":
        """Every column that `trainer predict` would write. `keep` names input columns to carry over."""
        return as_table(self.predict_pieces(inputs, [keep] if isinstance(keep, str) else keep))

    def predict_pieces(self, inputs: Any, keep: Sequence[str] = ()) -> Iterator[Columns]:
        """The same columns, some rows at a time."""
        for piece in self.pieces(inputs, keep):
            yield with_inputs(piece.beside, self.columns(piece.batch.input))

    def preprocess(self, inputs: Any) -> Any:
        """The inputs as the bare module takes them."""
        return concatenate([piece.batch.input for piece in self.pieces(inputs)])

    def pieces(self, inputs: Any, keep: Sequence[str] = ()) -> Iterator[Inputs]:
        """Inputs of any kind, preprocessed a piece at a time."""
        source, request = self.source()
        if keep and not source.has_columns:
            raise Refused("keep= names columns to carry over, and this run was not trained with data=table.")
        request = replace(request, keep=keep)
        return InputReader(source, request, self.schema, self.encoder, self.runner.dtype).pieces(inputs)

    def encode(self, raw: Any) -> Any:
        """The model's input for some samples, in the form that the run's encoder takes them."""
        assert self.encoder
        return self.encoder.encode(raw)

    def columns(self, inputs: Any) -> Columns:
        """The predictions for inputs that are already preprocessed."""
        predicted = self._predicted(inputs)
        if self.encoder and self.encoder.kind == "series":  # a row for each step ahead
            predicted = {name: self.encoder.regroup(values).flatten(0, 1) for name, values in predicted.items()}
        return flattened(predicted, self.schema.target)

    def outputs(self, inputs: Any) -> Any:
        """The model's output for inputs that are already preprocessed."""
        fields = zip(self.schema.inputs.values(), named_inputs(inputs).values(), strict=False)
        if self.task.takes_mask and any(field.has_mask and may_be_padded(values) for field, values in fields):
            raise Refused("Some sequences end in zeros, which may be padding. Give a `mask` that is true elsewhere.")
        batch = Batch(floats_as(self.runner.dtype, inputs), None, len(next(leaves(inputs))))
        is_cut = batch.size > self.batch_size and batch.has_rows()  # a batch of graphs has none
        (parts,) = infer(self.objective, [batch], self._output_on_cpu, self.batch_size if is_cut else None)
        return concatenate(parts) if parts else None

    @contextmanager
    def tuned(self) -> Iterator[None]:
        """Set the model and the process up for speed, as in training. The model keeps its new layout afterwards."""
        with self.runner.tuned():
            channels_last.convert_weights(self.objective, self.config)
            with fast_cpu_kernels(self.runner, self.model):
                yield

    def source(self) -> tuple[Source, Request]:
        """The run's kind of data, and how it is to be read."""
        return self._source

    def evaluator(self, data: Data) -> Evaluator:
        """One that scores this model on the data."""
        loader = Loader(replace(data, schema=self.schema), self.config.data, self.config.seed, self.runner)
        phases: list[str | None] = [*self.config.optim.phases] or [None]
        return Evaluator(self.objective, loader, phases, self.micro_batch_size)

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

    @cached_property
    def _source(self) -> tuple[Source, Request]:
        return open_source(self.config, self.observer)

    @cached_property
    def _output(self) -> Callable[[Batch], Any]:
        return channels_last.converting_images(self.objective)

    @property
    def _predicts_sequences(self) -> bool:
        target = self.schema.target
        return isinstance(self.task, Ctc) or (target is not None and target.is_variable)

    def _predicted(self, inputs: Any) -> dict[str, Any]:
        def predict(inputs: Any) -> dict[str, Any]:
            return self.task.predict(self.outputs(inputs))

        return predict_by_length(predict, inputs, self.schema) if self._predicts_sequences else predict(inputs)

    def _output_on_cpu(self, batch: Batch) -> Any:
        return map_tensors(lambda tensor: tensor.detach().cpu(), self._output(batch))


def load(
    path: Path, checkpoint: int | str = "best", overrides: Sequence[Override] = (), observer: Observer | None = None
) -> Predictor:
    """One run, which is no ensemble. `open_run` takes either."""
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


def _pick_step(checkpoints: Checkpoints, which: int | str) -> int:
    best, steps = checkpoints.best_step(), checkpoints.steps()
    step = {"final": best, "best": best, "last": steps[-1]}.get(str(which), which)
    if step not in steps:
        raise Refused(f"checkpoint={which}: expected final, best, last or one of the steps kept: {abridge(steps)}.")
    return int(step)
