"""The model and the task as one module, whose forward is a batch's loss. That is what a strategy wraps."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch
from torch import nn

from trainer.data.batch import Batch
from trainer.engine import outputs
from trainer.runner.precision import autocast_inside, in_fp32
from trainer.runner.runner import Runner
from trainer.tasks.task import Task, overrides
from trainer.tasks.terms import Term, Terms, as_terms
from trainer.torch_internals import plain_view


@dataclass
class LossTraits:
    """What the dry run found out about the loss. It holds for the whole run, and for whoever opens the run later."""

    whole_batch: bool = False  # it couples samples
    reads_input: bool = True  # or else a whole batch is gathered without its inputs
    output_axes: outputs.Axes | None = None  # None if the outputs of a batch's parts cannot be joined
    evaluation_axes: outputs.Axes | None = None  # the same in eval mode, where a model may return other things
    freezes_other_phases: bool = True  # or else a phase needs the graph through parameters that it does not train
    counts_first: bool = False  # it has several terms, whose counts a step must know before any backward pass
    ignores_weights: bool = False  # so it is called for each distinct weight
    needs_gradients: bool = False  # in evaluation too, as a gradient penalty does
    findings: dict[str, Any] = field(default_factory=dict)  # the task's own
    total_steps: int | None = None  # of the run, on which a loss may depend

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)


class Objective(nn.Module):
    def __init__(self, model: nn.Module, task: Task, runner: Runner, traits: LossTraits) -> None:
        super().__init__()
        self.model = model
        task.own_nothing_of(model)
        self.task_tensors = plain_view(task)  # a user's task may redefine `state_dict`, `train` or `training`
        self.runner = runner
        self.traits = traits
        self.context = task.run_context
        self.context.findings = traits.findings
        self.context.total_steps = traits.total_steps
        self.calls_model_itself = overrides(task, "compute_loss")
        self.evaluates_itself = hasattr(type(task), "evaluate_batch")
        self._stand_ins: dict[str, Callable[..., Any]] = {"train": model, "eval": model}
        # Wraps passes with no backward pass. A strategy that has sharded the model puts its own here.
        self.inference: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.task: Task
        vars(self)["task"] = task  # not as a child, which would hold the same parameters twice

    @property
    def called(self) -> Callable[..., Any]:
        """The model, or a compiled or shortened stand-in for it."""
        return self._stand_ins["train" if self.context.training else "eval"]

    def call_instead(self, stand_in: Callable[..., Any]) -> None:
        self._stand_ins = {"train": stand_in, "eval": stand_in}

    def compile_training(self) -> None:
        """Evaluation stays eager, since its other mode and batch size would each be compiled anew."""
        self._stand_ins["train"] = torch.compile(self._stand_ins["train"])

    def train(self, mode: bool = True) -> Self:
        self.context.training = mode
        return super().train(mode)

    def forward(self, batch: Batch) -> Terms:
        if not self.calls_model_itself:
            return self.loss(self.output(batch), batch)
        with self._mixed_precision():
            return as_terms(self.task.compute_loss(self.called, batch), batch.size)

    def evaluate(self, batch: Batch) -> tuple[Terms, dict[str, Any]]:
        """The loss, and each metric's rows."""
        task = self.task
        if self.evaluates_itself:
            with self._mixed_precision():
                loss, rows = task.evaluate_batch(self.called, batch)
            return as_terms(loss, batch.size), rows
        if self.calls_model_itself:
            return self(batch), task.measure(self.output(batch), batch) if task.metrics else {}
        output = self.output(batch)
        return self.loss(output, batch), task.measure(output, batch)

    def output(self, batch: Batch) -> Any:
        """The model's output, in fp32 or wider."""
        if not self.runner.half_type:
            return self.task.forward(self.called, batch)
        with self.runner.autocast():
            return in_fp32(self.task.forward(self.called, batch))

    def loss(self, output: Any, batch: Batch) -> Terms:
        """The loss of that output."""
        if batch.weight is not None and self.traits.ignores_weights:
            return self._weighted_loss(output, batch)
        return as_terms(self.task.loss_of_members(output, batch), batch.size)

    def _mixed_precision(self) -> AbstractContextManager[Any]:
        """Wraps the task's code where that both calls the model and computes the loss."""
        runner = self.runner
        if runner.half_type and not self.task.autocasts_loss:
            return autocast_inside(self.model, runner.device, runner.half_type)
        return runner.autocast()

    def _weighted_loss(self, output: Any, batch: Batch) -> Terms:
        """For a loss that knows nothing of weights: call it for the samples of each weight, and weight the results."""
        assert batch.weight is not None and self.traits.output_axes is not None
        weighted: Terms = {}
        distinct, sizes = batch.weight.unique(return_counts=True)  # in rising order
        for weight, rows in zip(distinct, batch.weight.argsort(stable=True).split(sizes.tolist()), strict=True):
            part = outputs.pick_samples(batch, rows)
            loss = self.task.loss_of_members(outputs.pick(output, self.traits.output_axes, rows), part)
            for name, term in as_terms(loss, part.size).items():
                total, count = weighted[name][:2] if name in weighted else (0, 0)
                weighted[name] = Term(total + weight * term.total, count + weight * term.count)
        return weighted
