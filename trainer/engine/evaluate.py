"""The loss and the metrics over one split, with each sample counted once at any number of replicas."""

import math
import statistics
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
_BATCH_SIZE_FACTOR = 4
_LARGE_VOCABULARY = 1_000
_JOINED_AT_ONCE = 8

Scores = dict[str, float]  # by keys such as `val/loss`, `val/accuracy` and `val/count`
Rows = dict[str, Any]  # for each metric, the tensors that it is computed from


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
        task = self.objective.task
        task.clear_calibration()
        by_split, rows = {}, []
        for split in self.loader.validation_splits:
            model = _ModelTally(self.objective, self.phases)
            self._run(split, [model])
            by_split[split], split_rows = model.scores_and_rows()
            rows.append(split_rows)
        task.calibrate(concatenate(rows))
        if "val" not in by_split:
            by_split["val"] = _mean_over_sets(list(by_split.values()))
        return {key: value for split, scores in by_split.items() for key, value in _prefixed(split, scores).items()}

    def score_beside_baseline(self, split: str) -> tuple[Scores, Scores]:
        """The baseline's scores and the model's, from one pass over the data."""
        baseline, model = _BaselineTally(self.objective), _ModelTally(self.objective, self.phases)
        self._run(split, [baseline, model])  # the baseline first, since a model may change its input
        scores, _ = model.scores_and_rows()
        return _prefixed(split, baseline.scores()), _prefixed(split, scores)

    def score_baseline(self, split: str) -> Scores:
        if not _has_baseline(self.objective.task):
            return {}
        baseline = _BaselineTally(self.objective)
        self._run(split, [baseline])
        return _prefixed(split, baseline.scores())

    def _run(self, split: str, tallies: "Sequence[_BaselineTally | _ModelTally]") -> None:
        """Pass over the split. Measuring a micro-batch changes no tally, since it is repeated if memory runs out."""

        def measure(batch: Batch) -> list[Any]:
            return [tally.measure(batch) for tally in tallies]

        has_samples = False
        with closing(self.loader.steps(split, batch_size=self._batch_size())) as steps:
            batches = self._seeded(split, self.watch(steps))
            for parts in infer(self.objective, batches, measure, self.micro_batch_size):
                has_samples |= bool(parts)
                for index, tally in enumerate(tallies):
                    tally.add([part[index] for part in parts])
        if not self.loader.runner.group.any(has_samples):
            raise Failed(f"data.{split} gave no samples. Its __iter__ must start afresh.")

    def _batch_size(self) -> int:
        target, traits = self.loader.data.schema.target, self.objective.traits
        has_large_scores = target is not None and (target.vocab_size or 0) > _LARGE_VOCABULARY
        keeps_size = has_large_scores or traits.whole_batch or traits.needs_gradients
        return self.loader.config.batch_size * (1 if keeps_size else _BATCH_SIZE_FACTOR)

    def _seeded(self, split: str, steps: Iterator[Step]) -> Iterator[Batch]:
        for number, step in enumerate(steps):
            seed_everything(derive(self.loader.seed, split, number, self.loader.runner.group.rank))
            yield step.batch


class _KeptRows:
    """The metrics' rows for each micro-batch so far."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.joined: list[Rows] = []
        self.loose: list[Rows] = []

    def add(self, rows: Rows) -> None:
        self.loose.append(rows)
        # Many small tensors that outlive their batches would pin the freed heap around them, and it would grow.
        if len(self.loose) == _JOINED_AT_ONCE:
            self.joined.append(concatenate(self.loose))
            self.loose = []

    def of_all_replicas(self) -> Rows:
        own = [*self.joined, *self.loose]
        return self.group.gather(concatenate(own) if own else None)


class _BaselineTally:
    """Adds up our own metrics for the task's trivial answer, such as the commonest class."""

    def __init__(self, objective: Objective) -> None:
        self.task = objective.task
        self.has_baseline = _has_baseline(self.task)
        self.names = [name for name, metric in self.task.metrics.items() if metric is self.task.known_metrics.get(name)]
        self.rows = _KeptRows(objective.runner.group)

    def measure(self, batch: Batch) -> Rows:
        output = self.task.trivial_output(batch) if self.has_baseline else None
        rows = {} if output is None else self.task.measure(output, batch)
        return {name: rows[name] for name in self.names if name in rows}

    def add(self, parts: list[Rows]) -> None:
        for rows in parts:
            self.rows.add(rows)

    def scores(self) -> Scores:
        return {name: self.task.metrics[name].compute(rows) for name, rows in self.rows.of_all_replicas().items()}


@dataclass
class _Measured:
    """What one micro-batch adds to the model's scores."""

    batch: Batch
    rows: Rows = field(default_factory=dict)
    terms: Terms = field(default_factory=dict)  # of all phases
    logged: list[tuple[str, Tensor | float]] = field(default_factory=list)
    output: Any = None  # kept only for a loss that couples samples


class _ModelTally:
    """Adds up the model's loss terms, its metrics, and the numbers that the task logs."""

    def __init__(self, objective: Objective, phases: Sequence[str | None]) -> None:
        self.objective = objective
        self.task = objective.task
        self.group = objective.runner.group
        self.phases = phases
        self.gathers_outputs = objective.traits.whole_batch and objective.traits.evaluation_axes is not None
        self.samples = 0
        self.terms = RunningMeans(self.group)
        self.logged = RunningMeans(self.group)
        self.rows = _KeptRows(self.group)
        self.accumulators = {
            name: metric.accumulator for name, metric in self.task.metrics.items() if metric.accumulator is not None
        }
        for accumulator in self.accumulators.values():
            accumulator.reset()

    def measure(self, batch: Batch) -> _Measured:
        context, measured = self.objective.context, _Measured(batch)
        for phase in self.phases:
            context.phase = phase
            if self.gathers_outputs:
                measured.output = self.objective.output(batch)
                measured.rows = self.task.measure(measured.output, batch)
            else:
                terms, measured.rows = self.objective.evaluate(batch)
                measured.terms |= {qualified(phase, name): term for name, term in terms.items()}
            measured.logged += [(qualified(phase, name), value) for name, value in context.take_logged()]
        measured.rows = map_tensors(Tensor.detach, measured.rows)
        return measured

    def add(self, parts: list[_Measured]) -> None:
        """Take in this replica's micro-batches of one batch. Every replica must call this, even with none."""
        if self.gathers_outputs:
            self._add_whole_batch_loss(parts)
        if self.accumulators:
            self._accumulate(parts)
        for part in parts:
            self.samples += part.batch.size
            self._add_means(part.terms, part.logged, part.batch.size)
            self.rows.add(part.rows)

    def scores_and_rows(self) -> tuple[Scores, Rows]:
        rows = self.rows.of_all_replicas()
        scores = self._losses()
        self.logged.read()
        scores |= self.logged.take(if_uncounted=math.nan)
        with unaware_of_ranks():  # every replica has seen every row, so a metric must not add them up again
            scores |= {name: metric.compute(rows.get(name)) for name, metric in self.task.metrics.items()}
        scores["count"] = sum(self.group.all_gather_object(self.samples))
        return scores, rows

    def _losses(self) -> Scores:
        """Each term, and as `loss` their sum, for each phase and for all."""
        self.terms.read()
        # A term that counted nothing adds nothing, but a whole loss that counted nothing must not pass for the best.
        terms = self.terms.take(if_uncounted=0.0 if len(self.terms.sums) > 1 else math.nan)
        totals = {"loss": sum(terms.values())}
        for phase in filter(None, self.phases):
            totals[f"{phase}/loss"] = sum(mean for name, mean in terms.items() if name.startswith(f"{phase}/"))
        return totals | terms

    def _add_means(self, terms: Terms, logged: list[tuple[str, Tensor | float]], samples: int) -> None:
        for name, term in terms.items():
            self.terms.add(0, name, term.total, term.count)
        for name, value in logged:
            self.logged.add(0, name, value * samples, samples)

    @torch.no_grad()
    def _add_whole_batch_loss(self, parts: list[_Measured]) -> None:
        objective = self.objective
        output, batch = whole_batch.gather(objective, [part.output for part in parts], [part.batch for part in parts])
        terms = objective.loss(output, batch)
        logged = objective.context.take_logged()
        if self.group.is_leader:
            self._add_means(terms, logged, batch.size)

    def _accumulate(self, parts: list[_Measured]) -> None:
        """Give every replica's rows to the metrics that take them as they come, and keep none."""
        own = [{name: part.rows.pop(name) for name in self.accumulators} for part in parts]
        rows = self.group.gather(concatenate(own) if own else None)
        for name, accumulator in self.accumulators.items():
            accumulator.update(*rows[name])


def _has_baseline(task: Task) -> bool:
    is_ours = is_our_class(task)  # a subclass may expect another kind of output
    return bool(is_ours and task.trivial_name and task.metrics and task.schema.target and task.schema.target.mean)


def _mean_over_sets(sets: list[Scores]) -> Scores:
    """Each score's mean over the sets that have it, and the count of all their samples."""
    names = dict.fromkeys(name for scores in sets for name in scores)
    means = {name: statistics.mean(scores[name] for scores in sets if name in scores) for name in names}
    return means | {"count": sum(scores["count"] for scores in sets)}


def _prefixed(split: str, scores: Scores) -> Scores:
    return {f"{split}/{name}": value for name, value in scores.items()}
