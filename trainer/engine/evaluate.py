"""The loss and the metrics over one split, with each sample counted once at any number of replicas."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer.config.component import is_our_class
from trainer.data.batch import Batch, concatenate, map_tensors
from trainer.data.loading.streamed import unaware_of_ranks
from trainer.data.source import Step
from trainer.engine import whole_batch
from trainer.engine.inference_loop import infer
from trainer.engine.loader import Loader
from trainer.engine.means import RunningMeans, qualified
from trainer.engine.objective import Objective
from trainer.errors import Failed
from trainer.runner.group import Group
from trainer.seeding import derive, seed_everything
from trainer.tasks.task import Task
from trainer.tasks.terms import Terms

# With no activations to keep for a backward pass, a larger batch fits in the same memory, and runs faster. That is not
# so where the scores over a large vocabulary take most of the memory.
_LARGER, _LARGE_VOCABULARY = 4, 1_000
_JOINED_AT_ONCE = 8

Scores = dict[str, float]  # by keys such as `val/loss`, `val/accuracy` and `val/count`


@dataclass
class _Measured:
    """What one micro-batch adds to the scores."""

    batch: Batch
    baseline_rows: dict[str, Any]
    rows: dict[str, Any] = field(default_factory=dict)  # of each metric
    terms: dict[str | None, Terms] = field(default_factory=dict)  # of each phase
    logged: list[tuple[str, Tensor | float]] = field(default_factory=list)
    output: Any = None  # kept only for a loss that couples samples


@dataclass
class Evaluator:
    """Scoring leaves the model in eval mode. Every replica must take part."""

    objective: Objective
    loader: Loader
    phases: Sequence[str | None]
    micro_batch_size: int | None = None
    watch: Callable[[Iterator[Step]], Iterator[Step]] = iter  # passes the steps on, and may raise to break off

    def validate(self) -> Scores:
        """The scores on every validation set. Several sets also get their mean, under the plain names."""
        splits = self.loader.validation_splits
        self.objective.task.clear_calibration()
        measured: list[dict[str, Any]] = []
        by_split = [self._score(split, baseline=False, measured=measured)[1] for split in splits]
        self.objective.task.calibrate(concatenate(measured))
        scores = {
            f"{split}/{name}": value
            for split, found in zip(splits, by_split, strict=True)
            for name, value in found.items()
        }
        if "val" not in splits:
            scores |= {f"val/{name}": sum(found[name] for found in by_split) / len(splits) for name in by_split[0]}
            scores["val/count"] = sum(found["count"] for found in by_split)
        return scores

    def score_beside_baseline(self, split: str) -> tuple[Scores, Scores]:
        """The baseline's scores and the model's, from one pass."""
        baseline, scores = self._score(split, baseline=_has_baseline(self.objective.task))
        return _prefixed(split, baseline), _prefixed(split, scores)

    def score_baseline(self, split: str) -> Scores:
        if not _has_baseline(self.objective.task):
            return {}
        return _prefixed(split, self._score(split, baseline=True, model=False)[0])

    def _score(
        self, split: str, baseline: bool, model: bool = True, measured: list[Any] | None = None
    ) -> tuple[Scores, Scores]:
        """The baseline's scores and the model's. The rows that the model's come from are added to `measured`."""
        task, group = self.objective.task, self.loader.runner.group
        accumulators = {
            name: metric.accumulator
            for name, metric in task.metrics.items()
            if metric.accumulator is not None and model
        }
        for accumulator in accumulators.values():
            accumulator.reset()
        losses, samples = _Losses(group), 0
        rows: list[Any] = []
        joined = 0
        with closing(self.loader.steps(split, batch_size=self._batch_size())) as steps:
            batches = self._seeded(split, self.watch(steps))
            for parts in infer(
                self.objective, batches, lambda batch: self._measure(batch, baseline, model), self.micro_batch_size
            ):
                if model and self._gathers_outputs:
                    self._add_whole_batch_loss(parts, losses)
                if accumulators:
                    self._accumulate(accumulators, parts)
                for part in parts:
                    samples += part.batch.size
                    losses.add(part.terms, part.logged, part.batch.size)
                    rows.append((part.baseline_rows, part.rows))
                # Many small tensors that outlive their batches would pin the freed heap around them, and it would grow.
                if len(rows) - joined >= _JOINED_AT_ONCE:
                    rows[joined:] = [concatenate(rows[joined:])]
                    joined += 1
        whole = group.gather((torch.tensor([samples]), *concatenate(rows)) if rows else None)
        if whole is None:
            raise Failed(f"data.{split} gave no samples. Its __iter__ must start afresh.")
        counts, baseline_rows, model_rows = whole
        baseline_scores = {name: task.metrics[name].compute(found) for name, found in baseline_rows.items()}
        if not model:
            return baseline_scores, {}
        if measured is not None:
            measured.append(model_rows)
        scores = losses.scores(self.phases)
        with unaware_of_ranks():  # every replica has seen every row, so a metric must not add them up again
            metrics = {name: metric.compute(model_rows.get(name)) for name, metric in task.metrics.items()}
        return baseline_scores, scores | metrics | {"count": int(counts.sum())}

    @property
    def _gathers_outputs(self) -> bool:
        return self.objective.traits.whole_batch and self.objective.traits.evaluation_axes is not None

    def _batch_size(self) -> int:
        target, traits = self.loader.data.schema.target, self.objective.traits
        has_large_scores = target is not None and (target.vocab_size or 0) > _LARGE_VOCABULARY
        keeps_size = has_large_scores or traits.whole_batch or traits.needs_gradients
        return self.loader.config.batch_size * (1 if keeps_size else _LARGER)

    def _seeded(self, split: str, steps: Iterator[Step]) -> Iterator[Batch]:
        for number, step in enumerate(steps):
            seed_everything(derive(self.loader.seed, split, number, self.loader.runner.group.rank))
            yield step.batch

    def _measure(self, batch: Batch, baseline: bool, model: bool) -> _Measured:
        objective, task, context = self.objective, self.objective.task, self.objective.context
        # The baseline goes first, since a model may change its input.
        trivial = task.trivial_output(batch) if baseline else None
        trivial_rows = {} if trivial is None else task.measure(trivial, batch)
        measured = _Measured(batch, {name: rows for name, rows in trivial_rows.items() if name in task.known_metrics})
        if not model:
            return measured
        for phase in self.phases:
            context.phase = phase
            context.logged.clear()
            if self._gathers_outputs:
                measured.output = objective.output(batch)
                measured.rows = task.measure(measured.output, batch)
            else:
                measured.terms[phase], measured.rows = objective.evaluate(batch)
            measured.logged += [(qualified(phase, name), value) for name, value in context.logged]
        context.logged.clear()
        measured.rows = map_tensors(Tensor.detach, measured.rows)
        return measured

    @torch.no_grad()
    def _add_whole_batch_loss(self, parts: list[_Measured], losses: "_Losses") -> None:
        objective = self.objective
        output, batch = whole_batch.gather(objective, [part.output for part in parts], [part.batch for part in parts])
        terms = objective.loss(output, batch)
        if objective.runner.group.is_leader:
            losses.add({None: terms}, objective.context.logged, batch.size)
        objective.context.logged.clear()

    def _accumulate(self, accumulators: dict[str, Any], parts: list[_Measured]) -> None:
        """Give every replica's rows to the metrics that take them as they come, and keep none."""
        own = [{name: part.rows.pop(name) for name in accumulators} for part in parts]
        rows = self.loader.runner.group.gather(concatenate(own) if own else None)
        for name, accumulator in accumulators.items():
            accumulator.update(*rows[name])


class _Losses:
    """The means of a loss's terms and of the numbers that the task logs, over a split."""

    def __init__(self, group: Group) -> None:
        self.terms, self.logged = RunningMeans(group), RunningMeans(group)

    def add(self, terms: dict[str | None, Terms], logged: list[tuple[str, Tensor | float]], samples: int) -> None:
        for phase, phase_terms in terms.items():
            for name, term in phase_terms.items():
                self.terms.add(0, qualified(phase, name), term.total, term.count)
        for name, value in logged:
            self.logged.add(0, name, value * samples, samples)

    def scores(self, phases: Sequence[str | None]) -> Scores:
        """`loss` is the sum of the terms, of each phase and of all."""
        self.terms.read()
        self.logged.read()
        # A term that counted nothing adds nothing, but a whole loss that counted nothing must not pass for the best.
        terms = self.terms.take(if_uncounted=0.0 if len(self.terms.sums) > 1 else math.nan)
        totals = {"loss": sum(terms.values())}
        for phase in filter(None, phases):
            totals[f"{phase}/loss"] = sum(mean for name, mean in terms.items() if name.startswith(f"{phase}/"))
        return totals | terms | self.logged.take(if_uncounted=math.nan)


def _has_baseline(task: Task) -> bool:
    is_ours = is_our_class(task)  # a subclass may expect another kind of output
    return bool(is_ours and task.trivial_name and task.metrics and task.schema.target and task.schema.target.mean)


def _prefixed(split: str, scores: Scores) -> Scores:
    return {f"{split}/{name}": value for name, value in scores.items()}
