"""Look at a user's dataset, to learn its schema and how it is best read."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.batch import Batch, Padded, leaves
from trainer.data.encoders.targets import MAX_CLASSES, MOST_INFERRED_CLASSES, describe_target
from trainer.data.loading.datasets import DatasetSplit, Samples
from trainer.data.loading.indexed import IndexedSplit
from trainer.data.loading.owned import OwnGenerators
from trainer.data.loading.samples import named_inputs
from trainer.data.source import Request
from trainer.errors import Refused
from trainer.schema import Field, Schema, name_dims
from trainer.seeding import seed_everything

# Stored runs hold a digest of the probed samples, so the first two numbers cannot change.
_PROBED, _REREAD, _LABELS_AT_ONCE = 128, 16, 256
_PROBED_BATCHES, _REREAD_BATCHES = 8, 2
_BYTES_PER_SECOND = 1e9  # at which a worker fills fresh memory and hands it over


@dataclass
class Findings:
    """What a look at one dataset showed."""

    digest: str  # of the probed samples; empty if they differ from one reading to the next
    seconds: float  # that a worker would save for each item: its reading, less its handing over
    reads_files: bool
    draws: bool  # from the global generators
    makes_generators: bool


def look_at(split: DatasetSplit, seed: int) -> tuple[list[Batch], Findings]:
    """Some samples, as one batch or as the ready batches they came in, and what reading them showed."""
    probed, reread = (_PROBED_BATCHES, _REREAD_BATCHES) if split.collator.batched else (_PROBED, _REREAD)
    owner = (split.dataset, split.collator.function)
    generators = OwnGenerators(owner).generators
    if isinstance(split, IndexedSplit):
        split.fetch([], seed, 0)  # for what fetching itself reads the first time
        counter = _ReadCounter()
        samples, seconds = _timed_probe(split, probed, seed)
        reads_files = counter.has_read()
    else:
        samples, seconds, reads_files = split.probe(probed, seed), 0.0, True
    batches = _collated(split, samples, seed)
    tensors = [leaf for batch in batches for leaf in leaves((batch.input, batch.target)) if isinstance(leaf, Tensor)]
    item_bytes = sum(tensor.nbytes for tensor in tensors if tensor.layout == torch.strided) / len(samples[0])
    seconds -= item_bytes / _BYTES_PER_SECOND
    repeats = _digest(_probe(split, reread, seed)) == _digest(_probe(split, reread, seed))
    makes_generators = list(map(id, OwnGenerators(owner).generators)) != list(map(id, generators))
    draws = isinstance(split, IndexedSplit) and split.draws
    return batches, Findings(_digest(batches) if repeats else "", seconds, reads_files, draws, makes_generators)


def _timed_probe(split: IndexedSplit, count: int, seed: int) -> tuple[Samples, float]:
    """Samples, and the mean seconds for one. The slowest few are left out: they pay for imports and first opens."""
    indices, samples, seconds = split.spread(count), [], []
    # In groups, since each fetch has a fixed cost.
    for group in np.array_split(indices, min(len(indices), 16)) if indices else ():
        began = time.perf_counter()
        samples += split.fetch(group.tolist(), seed, 0)
        seconds.append((time.perf_counter() - began) / len(group))
    usual = sorted(seconds)[: max(1, len(seconds) * 3 // 4)]
    return (samples, indices), sum(usual) / max(1, len(usual))


class _ReadCounter:
    """Tells whether this process reads any file from now on. Where the system keeps no count, it is taken to."""

    def __init__(self) -> None:
        self.process = psutil.Process()
        first, self.start = self._count(), self._count()
        self.own_reads = self.start - first  # that counting takes

    def has_read(self) -> bool:
        return not self.own_reads or self._count() > self.start + self.own_reads

    def _count(self) -> int:
        try:
            return self.process.io_counters().read_count
        except (AttributeError, OSError, psutil.Error):
            return 0


def _probe(split: DatasetSplit, count: int, seed: int) -> list[Batch]:
    return _collated(split, split.probe(count, seed), seed)


def _collated(split: DatasetSplit, probed: Samples, seed: int) -> list[Batch]:
    samples, indices = probed
    if not samples:
        advice = "" if isinstance(split, IndexedSplit) else " Its __iter__ must start afresh each time."
        raise Refused(f"{split.collator.key} has no samples.{advice}")
    seed_everything(seed)
    if split.collator.batched:
        return [split.collator.collate([item], [index]) for item, index in zip(samples, indices, strict=True)]
    return [split.collator.collate(samples, indices)]


def _digest(batches: list[Batch]) -> str:
    digest = hashlib.sha256()
    for leaf in leaves(tuple((batch.input, batch.target) for batch in batches)):
        if isinstance(leaf, Tensor) and leaf.layout != torch.strided:
            leaf = leaf.to_sparse().coalesce()
            digest.update(leaf.indices().numpy(force=True).tobytes())
            leaf = leaf.values()
        if isinstance(leaf, Tensor):
            # Rounded, since another machine may compute the same sample a last bit differently.
            digest.update((leaf.bfloat16().float() if leaf.is_floating_point() else leaf).numpy(force=True).tobytes())
    return digest.hexdigest()


@dataclass
class Describer:
    """Reads the schema off the training dataset."""

    train: DatasetSplit
    request: Request
    classes: int | list[str] | None  # as the user declared them
    variable_length: bool
    most_classes: int

    def schemas(self, batches: list[Batch]) -> tuple[Schema, Schema | None]:
        """The schema and, where many whole numbers were taken for classes, the one that takes them for values."""
        first, *others = batches
        values = named_inputs(first.input)
        inputs = {name: self._input(value) for name, value in values.items()}
        if self.train.collator.function and not self.train.collator.batched:  # it may pad, as other batches would show
            others = [batch for count in (2, _REREAD) for batch in _probe(self.train, count, self.request.seed)]
        for batch in others:
            found = named_inputs(batch.input)
            inputs = {name: _loosened(field, found.get(name)) for name, field in inputs.items()}
        call: Any = "single" if "input" in values else "positional"
        if isinstance(first.input, Mapping):
            call = "keyword"
        target = self._target(batches)
        for batch in batches[1:]:
            target = target and _loosened(target, batch.target)
        schema = Schema(inputs, target, call)
        if not (target and self._is_guess(target)):
            return schema, None
        return schema, replace(schema, target=Field(target.dims, target.shape, "float32"))

    def _is_guess(self, target: Field) -> bool:
        classes = target.classes or ()
        has_many_numbers = len(classes) > MOST_INFERRED_CLASSES and isinstance(classes[0], int)
        is_declared = self._declared_classes() or target.multi_label
        return self.request.target_kind == "infer" and has_many_numbers and not is_declared

    def _input(self, value: Any) -> Field:
        if not isinstance(value, Tensor | Padded):
            return Field((), (), type(value[0] if isinstance(value, list) else value).__name__)
        tensor = value.values if isinstance(value, Padded) else value
        shape = self._shape(value)
        dtype = "float32" if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")
        is_image = len(shape) == 3 and shape[0] in (1, 3, 4)
        return Field(name_dims(shape, is_image), shape, dtype)

    def _shape(self, value: Tensor | Padded) -> tuple[int | None, ...]:
        shape = tuple((value.values if isinstance(value, Padded) else value).shape[1:])
        return (None, *shape[1:]) if isinstance(value, Padded) or (self.variable_length and shape) else shape

    def _target(self, batches: list[Batch]) -> Field | None:
        key, target = self.train.collator.key, batches[0].target
        kind = "classes" if self.request.target_kind == "tokens" else self.request.target_kind
        if target is None and kind not in ("raw", "unused"):
            raise Refused(
                f"{key} gives samples with no target, and this task needs (input, target). data.collate can name a "
                "function that makes that of a list of samples. task=model_loss, task=reconstruction and a task of "
                "your own need no target."
            )
        if not _is_one_field(target):
            return None
        values = np.concatenate([_values(batch.target) for batch in batches])
        shape = () if isinstance(target, list) else self._shape(target)
        is_float = values.dtype.kind == "f"
        if (classes := self._declared_classes()) and kind != "values" and not is_float:
            return Field(name_dims(shape, image=False), shape, "int64", classes, ignore_index=self.request.ignore_index)
        columns = (shape[0] or 0) if len(shape) == 1 else 0
        if kind not in ("values", "raw") and is_float and columns > 1 and np.isin(values, (0, 1)).all():
            return Field(("labels",), shape, "float32", tuple(range(columns)), multi_label=True)
        if values.dtype.kind == "U":
            return describe_target(values if kind == "values" else self._every_label(), shape, kind, key)
        field = describe_target(values, shape, kind, key, self.request.ignore_index)
        # To torch's losses an integer is a class, however many there are.
        may_be_classes = not field.classes and kind == "infer" and values.dtype.kind in "iu"
        if field.classes or (may_be_classes and MOST_INFERRED_CLASSES < len(np.unique(values)) <= self.most_classes):
            return self._numbered_classes(field, values)
        return field

    def _numbered_classes(self, field: Field, probed: NDArray[Any]) -> Field:
        """The field with a class for each number up to the highest label or, if that cannot be, as values."""
        is_complete, ignored = self.request.needs_classes, self.request.ignore_index
        labels = (self._every_label() if is_complete else probed).astype(np.int64)
        labels = labels[labels != ignored]
        lowest, highest = int(labels.min(initial=MAX_CLASSES)), int(labels.max(initial=0))
        as_values = Field(field.dims, field.shape, "float32")
        if lowest < 0 or highest >= MAX_CLASSES:
            if self.request.target_kind == "infer":
                return as_values
            key = self.train.collator.key
            raise Refused(f"{key}: class labels must run from 0 up, but go from {lowest} to {highest}.")
        if is_complete and not field.classes and (lowest > 1 or 2 * len(labels) < highest):
            return as_values  # years or counts
        classes = tuple(range(highest + 1))
        return replace(field, dtype="int64", classes=classes, classes_complete=is_complete, ignore_index=ignored)

    def _declared_classes(self) -> tuple[int | str, ...] | None:
        declared = self.classes or getattr(self.train.dataset, "classes", None)
        if isinstance(declared, int):
            return tuple(range(declared))
        return tuple(map(str, declared)) if isinstance(declared, list | tuple) else None

    def _every_label(self) -> NDArray[Any]:
        """The distinct labels of the whole dataset, or of the start of a stream."""
        groups = self.train.scan(1 if self.train.collator.batched else _LABELS_AT_ONCE, self.request.seed)
        found = [np.unique(_values(self.train.collator.targets(*group))) for group in groups]
        return np.unique(np.concatenate(found))


def _loosened(field: Field, value: Any) -> Field:
    """The field with a first dimension of any length, if this batch of it has another."""
    shape = getattr(value, "shape", ())[1:]
    if not shape or field.is_variable or field.admits(shape) or shape[1:] != field.shape[1:]:
        return field
    return replace(field, dims=("length", *field.dims[1:]), shape=(None, *field.shape[1:]), comes_padded=True)


def _is_one_field(target: Any) -> bool:
    """Whether a batch's target is one tensor, or a list of names."""
    return isinstance(target, Tensor | Padded) or (isinstance(target, list) and isinstance(target[0], str))


def _values(target: Tensor | Padded | list[str]) -> NDArray[Any]:
    """Every value in a batch's target, but for its padding."""
    if isinstance(target, list):
        return np.array(target)
    tensor = target.values[target.mask] if isinstance(target, Padded) else target.to_dense()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True).ravel()
