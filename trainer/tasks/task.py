"""A task says what a batch's loss and metrics are, and what a prediction means."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trainer.config.component import is_our_class
from trainer.config.settings import TaskConfig
from trainer.data.batch import Batch, Padded, map_tensors
from trainer.data.encoders.targets import IGNORED
from trainer.data.loading.samples import named_inputs
from trainer.data.source import TargetKind
from trainer.errors import Refused
from trainer.schema import Members, Schema
from trainer.tasks import metrics as metric_tables
from trainer.tasks.losses import Loss
from trainer.tasks.metrics import Metric
from trainer.tasks.own_metrics import build_metrics, conform
from trainer.tasks.task_module import Context, TaskModule
from trainer.tasks.terms import LossValue, Term, as_terms, describe_value


class Task(TaskModule):
    """Override `loss`, or `compute_loss` to call the model yourself. The other methods have workable defaults.

    Parameters, buffers and modules that a task holds are moved, trained and saved with the model's.

    Beside `compute_loss`, a task may define `evaluate_batch(model, batch)`, which returns the loss and what `measure`
    would. That spares evaluation a second call of the model.
    """

    target_kind: ClassVar[TargetKind] = "raw"
    default_loss: ClassVar[str | None] = None
    known_metrics: Mapping[str, Metric] = metric_tables.FOR_CLASSES | metric_tables.FOR_VALUES
    trivial_name: str = ""  # what `trivial_output` answers
    # In 16 bits, `compute_loss` runs in fp32 between its calls of modules. This puts all of it under autocast.
    autocasts_loss: ClassVar[bool] = False

    schema: Schema
    criterion: Loss | None  # from `task.loss`
    metrics: dict[str, Metric]

    def compute_loss(self, model: Any, batch: Batch) -> LossValue:
        """The mean loss over the batch's samples, a (sum, count) pair, or a dict of either."""
        return self.loss_of_members(self.forward(model, batch), batch)

    def forward(self, model: Callable[..., Any], batch: Batch) -> Any:
        """Call the model: a tuple of inputs positionally, a dict by keyword."""
        if isinstance(batch.input, Tensor) and not self._masks:
            output = model(batch.input)
        else:
            inputs = named_inputs(batch.input)
            masks = {parameter: Padded.whole(inputs[name]).mask for parameter, name in self._masks.items()}
            values = {name: value.values if isinstance(value, Padded) else value for name, value in inputs.items()}
            output = model(**values, **masks) if self.schema.call == "keyword" else model(*values.values(), **masks)
        if self._output is not None:
            output = self._pick(output)
        # A model that ends in .squeeze() drops the batch dimension when there is one sample.
        squeezed = batch.size == 1 and isinstance(output, Tensor) and output.shape[:1] != (1,)
        return output[None] if squeezed else output

    def loss(self, output: Any, batch: Batch) -> LossValue:
        """The loss of the model's output, in any form that `compute_loss` may return."""
        if not isinstance(self.criterion, Loss):
            name = type(self).__name__
            raise Refused(f"task: {name} must define loss or compute_loss, or task.loss must be set.")
        return self.criterion(output, batch.target, batch.size, batch.weight)

    def compared(self, output: Any, batch: Batch) -> tuple[Any, Any]:
        """The output and the target, as metrics take them."""
        return output, batch.target

    def predict(self, output: Any) -> dict[str, Any]:
        """Columns with one entry for each sample, `prediction` first."""
        return {"prediction": output}

    def output_meaning(self) -> dict[str, Any]:
        """How a program that has only the exported model is to read its output."""
        return {}

    def trivial_output(self, batch: Batch) -> Any:
        """The output of a model that has learnt next to nothing, as a baseline."""

    def model_sizes(self, schema: Schema) -> dict[str, Any]:
        """The arguments that are offered to the model's constructor. Called before `bind`."""
        return schema.model_sizes()

    def default_metrics(self) -> tuple[str, ...]:
        return ()

    def check(self, output: Any, batch: Batch) -> None:
        """Refuse a model whose output on the trial batch cannot be right."""

    def describe(self) -> str:
        return type(self).__name__

    def bind(self, schema: Schema, config: TaskConfig, model: nn.Module) -> None:
        """Called once, before any other method but `model_sizes`."""
        chosen_loss = config.loss or self.default_loss
        for name in ("metrics", "criterion") if chosen_loss else ("metrics",):
            if hasattr(self, name):
                raise Refused(f"task: {type(self).__name__} sets self.{name}, which the config fills. Rename it.")
        self.schema = schema
        self.run_context = Context()
        self._output = config.output
        self._masks = _mask_parameters(model, schema)
        if not hasattr(self, "criterion"):
            self.criterion = Loss.named(chosen_loss) if chosen_loss else None
        if isinstance(self.criterion, Loss):
            if schema.target and schema.target.ignore_index != IGNORED:
                self.criterion.ignore(schema.target.ignore_index)
            if isinstance(self.criterion.function, nn.Module):
                self.loss_module = self.criterion.function.float()  # as a child, it is trained and saved
        wanted = self.default_metrics() if config.metrics is None else config.metrics
        self.metrics = build_metrics(wanted, self.known_metrics, self.describe())

    def loss_of_members(self, output: Any, batch: Batch) -> LossValue:
        """`loss`, which for an ensemble in training is the mean of each member's own."""
        if not isinstance(output, Members):
            return self.loss(output, batch)
        members = len(output.outputs)
        target, weight = map_tensors(
            lambda tensor: tensor.repeat(members, *[1] * (tensor.ndim - 1)), (batch.target, batch.weight)
        )
        repeated = Batch(batch.input, target, members * batch.size, weight)
        terms = as_terms(self.loss(output.outputs.flatten(0, 1), repeated), repeated.size)
        return {
            name: Term(term.total / members, term.count / members, term.counts_samples) for name, term in terms.items()
        }

    def measure(self, output: Any, batch: Batch) -> dict[str, Any]:
        """Each metric's rows for this batch."""
        compared = self.compared(output, batch) if self.metrics else ()
        return {name: metric.measure(*self.given_to(metric, output, compared)) for name, metric in self.metrics.items()}

    def clear_calibration(self) -> None:
        """Called before validation, so that its scores owe nothing to an earlier `calibrate`."""

    def calibrate(self, rows: dict[str, Any]) -> None:
        """Called after validation with all that `measure` gave, to set buffers that the checkpoint then holds."""

    def given_to(self, metric: Metric, output: Any, compared: tuple[Any, ...]) -> tuple[Any, ...]:
        """What one metric gets of the output and target that are `compared`."""
        if self.known_metrics is not Task.known_metrics:  # the class has metrics of its own, and knows what they take
            return compared
        return conform(metric, compared[0], compared[1], self.schema.target)

    def loss_is(self, *kinds: type) -> bool:
        return isinstance(self.criterion, Loss) and self.criterion.is_a(*kinds)

    @property
    def is_separable(self) -> bool:
        """Whether the loss is known to be a sum over samples. That of a user's task is put to the test."""
        return is_our_class(self)

    @property
    def takes_mask(self) -> bool:
        return bool(self._masks)

    def _pick(self, output: Any) -> Any:
        key: Any = self._output
        try:
            return getattr(output, key) if isinstance(key, str) and not isinstance(output, Mapping) else output[key]
        except (LookupError, AttributeError, TypeError):
            raise Refused(f"task.output={key}: the model returns {describe_value(output)}.") from None


def overrides(task: Task, method: str) -> bool:
    """Whether the task's class has its own version of one of `Task`'s methods."""
    return getattr(type(task), method) is not getattr(Task, method)


def wide(output: Any) -> Tensor:
    """The model's one output tensor, in fp32 or wider."""
    if not isinstance(output, Tensor):
        raise Refused(f"The model returns {describe_value(output)}. Set task.output to the key or position to use.")
    return output.float() if output.dtype in (torch.float16, torch.bfloat16) else output


def _mask_parameters(model: nn.Module, schema: Schema) -> dict[str, str]:
    """The parameters of `forward` that ask for a padding mask, each with the input that it is for."""
    parameters = inspect.signature(model.forward).parameters
    taken = list(schema.inputs) if schema.call == "keyword" else list(parameters)[: len(schema.inputs)]
    masks = {}
    for parameter_name, (name, described) in reversed(list(zip(taken, schema.inputs.items(), strict=False))):
        for wanted in ("mask", f"{parameter_name}_mask"):
            if wanted in parameters and wanted not in taken and described.has_mask:
                masks[wanted] = name
    return masks
