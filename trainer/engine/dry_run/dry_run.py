"""Try a batch on a throwaway copy of the model and the task, so that what cannot work is refused before training."""

import itertools
import math
import sys
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer.config.settings import Config
from trainer.data.batch import Batch
from trainer.engine.dry_run import probes
from trainer.engine.dry_run.call_pattern import CallPattern
from trainer.engine.dry_run.own_parts import try_metrics, try_own_optimizer
from trainer.engine.dry_run.tracing import MISFITS, Layer, traced
from trainer.engine.loader import DROP_LAST_ADVICE, Loader
from trainer.engine.means import qualified
from trainer.engine.modes import Modes
from trainer.engine.objective import Objective
from trainer.errors import Refused, abridge, explain, user_frames
from trainer.optim.groups import NamedParameters
from trainer.optim.phases import PhasePlan, plan_phases, temporarily_frozen
from trainer.runner.norms import tolerating_one_sample
from trainer.schema import Members
from trainer.tasks.language_model import refuse_unshifted_labels
from trainer.tasks.losses import Loss
from trainer.tasks.task import overrides
from trainer.tasks.task_module import refuse_taken_name
from trainer.tasks.terms import UNNAMED, Terms, describe_value

_TRIAL_SAMPLES = 5  # more than one and unlike most layer sizes, so that a confusion of dimensions shows
_CHECKED_TARGETS = 64


@dataclass
class DryRun:
    """What was seen, besides the traits of the loss."""

    batch: Batch  # the training batch that was tried
    layers: list[Layer] = field(default_factory=list)  # in the order they ran
    training_names: list[str] = field(default_factory=list)  # of the losses and numbers that a step logs
    term_names: list[str] = field(default_factory=list)  # of the losses that validation gives
    logged_names: list[str] = field(default_factory=list)  # of the numbers that the task logs in validation
    notices: list[str] = field(default_factory=list)
    has_sparse_gradients: bool = False
    calls: CallPattern = field(default_factory=CallPattern)  # looked for only if replicas must keep in step


class DryRunner:
    """`objective` is the throwaway copy. It shares its traits with the real one, and this fills them in."""

    def __init__(self, objective: Objective, config: Config, loader: Loader, at_full_size: bool = False) -> None:
        self.objective, self.task, self.traits = objective, objective.task, objective.traits
        self.config = config
        self.modes = Modes(objective)
        self.phases = plan_phases(config.optim, NamedParameters(objective.model, objective.task_tensors))
        self.loader = loader
        self.samples = loader.first_batch("train", _CHECKED_TARGETS if config.task.loss else probes.SAMPLES)
        self.batches = {split: self._trial_batch(split, at_full_size) for split in loader.data.splits}
        self.result = DryRun(self.batches["train"])
        self._has_named_terms = False

    def _trial_batch(self, split: str, at_full_size: bool) -> Batch:
        """A few samples or, at full size, as many as one pass of a real step has."""
        batch_size, micro = self.config.data.batch_size, self.config.train.micro_batch_size
        if at_full_size:
            batch = self.loader.first_batch(split, sys.maxsize if self.loader.has_ready_batches else batch_size)
            whole = batch.size if self.loader.has_ready_batches else batch_size
            batch = batch.head(math.ceil(whole / self.objective.runner.choices.replicas))
        else:
            batch = self.loader.first_batch(split, min(_TRIAL_SAMPLES, batch_size))
        return batch.head(micro) if isinstance(micro, int) else batch

    def run(self) -> DryRun:
        """Try every part, and settle the traits of the loss."""
        criterion = self.task.criterion
        if self.config.task.loss and isinstance(criterion, Loss) and self.task.target_kind in ("classes", "values"):
            criterion.check_target(self.samples.target)
        refuse_unshifted_labels(self.objective.model, self.task, self.samples)
        self.try_batches()
        if unsaved := self.task.late_tensors(self.objective.model):
            self.result.notices.append(
                f"The task makes {abridge(unsaved)} only as it runs, so that is neither trained nor saved. "
                "If it should be, make it in __init__, or in bind(schema, config, model)."
            )
        for phase in self.phases:
            try_own_optimizer(phase, self.objective)
        self.result.notices += probes.settle_traits(self.objective, self.modes, self.config, self.samples)
        if self.traits.ignores_weights:  # every term is then divided by the sum of the weights
            self.traits.counts_first |= self._has_named_terms
        return self.result

    def try_short_batch(self) -> None:
        """Refuse a model that takes only full batches now, and not at the end of the first epoch."""
        full, size = self.batches["train"], self.loader.short_batch_size
        full_steps = (self.loader.data.splits["train"].size or 0) // self.config.data.batch_size
        is_reached = (self.objective.context.total_steps or math.inf) > full_steps
        if not (size and is_reached and full.size == self.config.data.batch_size):
            return
        self.batches["train"] = full.head(size)
        try:
            self._try_training()
        except Exception as error:
            advice = f"An epoch's last batch has {size} samples, and fails. {DROP_LAST_ADVICE}"
            raise Refused(f"{advice}\n{explain(error)}") from None
        finally:
            self.batches["train"] = full

    def try_batches(self) -> None:
        """Forward, loss and backward on a training batch; forward, loss and metrics on one of each other split."""
        context = self.objective.context
        for phase in self.phases:
            context.phase = phase.name
            terms = self._try_phase(phase)
            logged = [name for name, _ in context.take_logged()]
            for name in logged:
                refuse_taken_name("self.log", name, terms)
            self.result.training_names += [qualified(phase.name, name) for name in (UNNAMED, *terms, *logged)]
            if UNNAMED not in terms:
                self._has_named_terms = True
                self.traits.counts_first |= not all(term.counts_samples for term in terms.values())
        self.try_evaluations()

    def try_evaluations(self) -> None:
        context = self.objective.context
        self.objective.eval()
        for phase, (split, batch) in itertools.product(self.phases, self.batches.items()):
            if split != "train":
                context.phase = phase.name
                context.logged.clear()
                terms = self._try_evaluation(batch)
                self.result.term_names += [qualified(phase.name, name) for name in (UNNAMED, *terms)]
                self.result.logged_names += [qualified(phase.name, name) for name, _ in context.take_logged()]

    def _try_phase(self, phase: PhasePlan) -> Terms:
        """The phase's loss, which must reach a parameter that the phase trains."""
        context = self.objective.context
        others = [parameter for parameter in self.objective.parameters() if parameter not in phase.parameters]
        try:
            with temporarily_frozen(others if self.traits.freezes_other_phases else []):
                terms, reached = self._try_training()
        except Refused:
            if not (others and self.traits.freezes_other_phases):
                raise
            self.traits.freezes_other_phases = False  # a gradient penalty on another network's output needs its graph
            terms, reached = self._try_training()
        if not reached & phase.parameters and context.total_steps:  # its loss may begin after a warm-up
            context.step = context.total_steps - 1
            reached = self._try_training()[1]
            context.step = 0
        if not reached & phase.parameters:
            trained = f"that the phase {phase.name} trains" if phase.name else "that trains"
            raise Refused(f"The loss does not depend on any parameter {trained}. Is the output detached, or an argmax?")
        return terms

    def _try_training(self) -> tuple[Terms, set[Tensor]]:
        """The loss, and the parameters that its gradient reaches."""
        self.modes.train()
        self.objective.zero_grad()
        self.objective.context.logged.clear()
        batch = self.batches["train"].map(Tensor.clone)
        reached: set[Tensor] = set()

        def note_gradient(parameter: Tensor) -> None:
            if parameter.grad is not None:
                reached.add(parameter)
                self.result.has_sparse_gradients |= parameter.grad.is_sparse
            parameter.grad = None  # at once, since there may be no room for all of a model that is to be sharded

        with tolerating_one_sample(self.objective) if batch.size == 1 else nullcontext(), ExitStack() as hooks:
            for parameter in self.objective.parameters():
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(note_gradient))
            terms, _ = self._try_loss(batch, self.result.layers if not self.result.layers else [])
            loss = torch.stack([term.total for term in terms.values() if term.total.requires_grad] or [torch.zeros(())])
            if loss.requires_grad:
                loss.sum().backward()
        reached |= {parameter for parameter in self.objective.parameters() if parameter.grad is not None}
        self.objective.zero_grad()
        return terms, reached

    def _try_evaluation(self, batch: Batch) -> Terms:
        try:
            with torch.set_grad_enabled(self.traits.needs_gradients):
                if self.objective.evaluates_itself:
                    with traced(self.objective.model, batch, []):
                        return self.objective.evaluate(batch.map(Tensor.clone))[0]
                terms, output = self._try_loss(batch.map(Tensor.clone), [])
                try_metrics(self.task, output, batch)
                return terms
        except Refused as refusal:
            if self.traits.needs_gradients or "does not require grad" not in str(refusal):
                raise
            self.traits.needs_gradients = True
            return self._try_evaluation(batch)

    def _try_loss(self, batch: Batch, layers: list[Layer]) -> tuple[Terms, Any]:
        """The loss, and the model's output if the task has any use for one."""
        objective, task, output = self.objective, self.task, None
        measures_output = task.metrics and not objective.evaluates_itself
        if not objective.calls_model_itself or measures_output or overrides(task, "check"):
            with traced(objective.model, batch, layers):
                output = objective.output(batch)
            task.check(output.outputs[0] if isinstance(output, Members) else output, batch)
        if objective.calls_model_itself:
            with traced(objective.model, batch, [] if layers else layers):
                return objective(batch), output
        try:
            return objective.loss(output, batch), output
        except MISFITS as error:
            name = task.criterion.name if isinstance(task.criterion, Loss) else f"{type(task).__name__}.loss"
            shapes = f"the output {describe_value(output)} and the target {describe_value(batch.target)}"
            raise Refused(f"task.loss: {name} does not fit {shapes}: {error}\n{user_frames(error)}".strip()) from None
