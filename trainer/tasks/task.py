"""A task says what a batch's loss and metrics are, and what a prediction means."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trainer.config.component import Component
from trainer.config.settings import TaskConfig
from trainer.data.batch import Batch, Padded, map_tensors
from trainer.data.loading.samples import named_inputs
from trainer.data.source import TargetKind
from trainer.errors import Refused, suggest
from trainer.schema import Members, Schema
from trainer.tasks import metrics as metric_tables
from trainer.tasks.losses import Count, Loss
from trainer.tasks.metrics import Metric


class Task:
    """Subclass this and override `loss`; the other methods have workable defaults."""

    target_kind: ClassVar[TargetKind] = "raw"
    default_loss: ClassVar[str | None] = None
    known_metrics: ClassVar[Mapping[str, Metric]] = metric_tables.FOR_CLASSES | metric_tables.FOR_VALUES

    trivial_name: ClassVar[str] = ""  # what `trivial_output` answers

    schema: Schema
    criterion: Loss | None  # from `task.loss`
    metrics: dict[str, Metric]

    def forward(self, model: Callable[..., Any], batch: Batch) -> Any:
        """Call the model: a tuple of inputs positionally, a dict by keyword."""
        if isinstance(batch.input, Tensor) and not self._masks:
            output = model(batch.input)
        else:
            inputs = named_inputs(batch.input)
            masks = {parameter: Padded.whole(inputs[name]).mask for parameter, name in self._masks.items()}
            values = {name: value.values if isinstance(value, Padded) else value for name, value in inputs.items()}
            output = model(**values, **masks) if self.schema.call == "keyword" else model(*values.values(), **masks)
        output = output if self._output is None else self._pick(output)
        # A model that ends in .squeeze() drops the batch dimension when there is one sample.
        squeezed = batch.size == 1 and isinstance(output, Tensor) and output.shape[:1] != (1,)
        return output[None] if squeezed else output

    def loss(self, output: Any, batch: Batch) -> tuple[Tensor, Count]:
        """The loss summed over the batch, and the number of samples or tokens that it is summed over."""
        if self.criterion is None:
            raise Refused(f"task: {type(self).__name__} must define loss(output, batch), or task.loss must be set.")
        return self.criterion(output, batch.target, batch.size)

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
        """Called once, before any other method."""
        self.schema = schema
        self._output = config.output
        self._masks = _mask_parameters(model, schema)
        chosen = config.loss or self.default_loss
        self.criterion = Loss.named(chosen) if chosen else None
        wanted = self.default_metrics() if config.metrics is None else config.metrics
        self.metrics = dict(self._metric(each) for each in wanted if each != "loss")

    def training_loss(self, output: Any, batch: Batch) -> tuple[Tensor, Count]:
        if not isinstance(output, Members):
            return self.loss(output, batch)
        members = len(output.outputs)
        repeated = map_tensors(lambda target: target.repeat(members, *[1] * (target.ndim - 1)), batch.target)
        total, count = self.loss(output.outputs.flatten(0, 1), Batch(batch.input, repeated, members * batch.size))
        return total / members, count / members

    def measure(self, output: Any, batch: Batch) -> dict[str, Any]:
        compared = self.compared(output, batch) if self.metrics else ()
        return {name: each.measure(*self.given_to(each, output, compared)) for name, each in self.metrics.items()}

    def given_to(self, metric: Metric, output: Any, compared: tuple[Any, ...]) -> tuple[Any, ...]:
        """What one metric gets of the output and target that are `compared`."""
        return compared

    def loss_is(self, *kinds: type) -> bool:
        return self.criterion is not None and self.criterion.is_a(*kinds)

    @property
    def takes_mask(self) -> bool:
        return bool(self._masks)

    def _metric(self, chosen: str | Component) -> tuple[str, Metric]:
        if isinstance(chosen, str) and "." not in chosen:
            if chosen not in self.known_metrics:
                hint = suggest(chosen, self.known_metrics)
                raise Refused(f"task.metrics: {self.describe()} has no metric {chosen!r}. {hint}")
            return chosen, self.known_metrics[chosen]
        component = Component(chosen, key="task.metrics") if isinstance(chosen, str) else chosen
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", component.name).lower(), metric_tables.own_metric(component)

    def _pick(self, output: Any) -> Any:
        key: Any = self._output
        try:
            return getattr(output, key) if isinstance(key, str) and not isinstance(output, Mapping) else output[key]
        except (LookupError, AttributeError, TypeError):
            raise Refused(f"task.output={key}: the model returns {describe_value(output)}.") from None


def describe_value(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name}: {describe_value(child)}" for name, child in value.items()) + "}"
    if isinstance(value, tuple | list) and len(value) <= 8:
        return "(" + ", ".join(map(describe_value, value)) + ")"
    return type(value).__name__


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
    for parameter_name, (name, field) in reversed(list(zip(taken, schema.inputs.items(), strict=False))):
        for wanted in ("mask", f"{parameter_name}_mask"):
            if wanted in parameters and wanted not in taken and field.has_mask:
                masks[wanted] = name
    return masks
