"""`data=custom`: any torch Dataset or IterableDataset of (input, target)."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from trainer.config.build import build, build_function, expect
from trainer.config.component import Component
from trainer.data.batch import Batch, Padded, leaves
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.targets import IGNORED, MAX_CLASSES, describe_target
from trainer.data.loading.gathered import ArraySplit, as_tensor
from trainer.data.loading.indexed import IndexedSplit
from trainer.data.loading.samples import Collator, may_be_padded, named_inputs
from trainer.data.loading.streamed import StreamedSplit
from trainer.data.readers import files
from trainer.data.source import Data, Inputs, Request, Source, Split
from trainer.data.sources.arrays import Arrays
from trainer.data.splitting import Holdout
from trainer.data.streams import buffered_collate
from trainer.errors import Refused
from trainer.schema import Field, Schema, name_dims
from trainer.seeding import derive, seed_everything

_PROBED = 128  # samples that the schema is read from
_REREAD, _LABELS_AT_ONCE = 16, 256
_STREAMED_FOR_CLASSES = 10_000

_Own = IndexedSplit | StreamedSplit


@dataclass
class Custom(Source):
    train: Component  # A `_target_` that names a Dataset or IterableDataset of (input, target).
    val: Component | None = None  # The same, to validate.
    test: Component | None = None  # The same, to test.
    collate: str | Component | None = None  # A function from a list of samples to (input, target).
    classes: int | list[str] | None = None  # Their count or names. By default the dataset's `classes`, or its labels.
    variable_length: bool = False  # Lengths vary, though the 128 samples that are looked at agree.
    sharded: bool = False  # The stream divides itself among workers and replicas.

    reads_paths = False

    def load(self, request: Request) -> Data:
        given = {"train": self.train, "val": self.val, "test": self.test}
        own = {name: self._open(component, name, request) for name, component in given.items() if component}
        probes = {name: _probe(split, _PROBED, request.seed) for name, split in own.items()}
        fingerprints = {f"data.{key}": _fingerprint(given[key], own[key], probes[key], request.seed) for key in own}
        schema = self._describe(own["train"], probes["train"], request)
        splits: dict[str, Split] = {**own, **_hold_out(own["train"], set(own), request)}
        return Data(schema, splits, fingerprints)

    def labelled(self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request) -> Split:
        """Arrays that hold what the dataset would give, if that can be told without a mask."""
        advice = "To score another dataset, give data.test._target_ and its arguments."
        arrays = Arrays(list(schema.inputs) if schema.call != "single" else None)
        try:
            split = arrays.labelled(paths, schema, encoder, request)
        except Refused as refusal:
            raise Refused(f"{refusal}\n{advice}") from None
        assert isinstance(split, ArraySplit)
        for array, field in zip(split.arrays, schema.inputs.values(), strict=False):
            if field.has_mask and may_be_padded(as_tensor(array[:, -1:])):
                raise Refused(f"Some rows of {paths[0]} end in zeros, which may be padding. {advice}")
        return split

    def unlabelled(
        self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request
    ) -> Iterator[Inputs]:
        """Arrays that hold what the dataset would give."""
        return Arrays().unlabelled(paths, schema, encoder, request)

    def from_dataset(self, dataset: Any, schema: Schema, request: Request, dtype: torch.dtype) -> Iterator[Any]:
        collator, is_stream = self._collator("the dataset"), isinstance(dataset, IterableDataset)
        samples = dataset if is_stream else map(dataset.__getitem__, range(len(dataset)))
        for numbered in buffered_collate(enumerate(samples), request.config.batch_size, ahead=0, collate=list):
            names, group = zip(*numbered, strict=True)
            yield collator.conform(list(group), names, replace(schema, target=None), dtype).input

    def _collator(self, key: str) -> Collator:
        function = Component(self.collate, key="data.collate") if isinstance(self.collate, str) else self.collate
        return Collator(key, build_function(function) if function else None)

    def _open(self, component: Component, name: str, request: Request) -> _Own:
        collator = self._collator(component.key)

        def build_dataset() -> Any:
            seed_everything(derive(request.seed, component.key))
            return build(component)

        dataset = build_dataset()
        is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if is_indexed and not isinstance(dataset, IterableDataset):
            return IndexedSplit(dataset, collator)
        expect(component, dataset, IterableDataset, "a Dataset with __len__ and __getitem__, or an IterableDataset")
        return StreamedSplit(dataset, collator, build_dataset if self.sharded else None)

    def _describe(self, train: _Own, probe: Batch, request: Request) -> Schema:
        values = named_inputs(probe.input)
        inputs = {name: self._describe_input(value) for name, value in values.items()}
        if self.collate:  # which may pad, as shows in batches of other samples
            for count in (2, _REREAD):
                inputs = _loosened(inputs, named_inputs(_probe(train, count, request.seed).input))
        is_keyword = isinstance(probe.input, Mapping)
        call: Any = "keyword" if is_keyword else "single" if list(values) == ["input"] else "positional"
        return Schema(inputs, self._describe_target(train, probe, request), call)

    def _describe_input(self, value: Any) -> Field:
        if not isinstance(value, Tensor | Padded):
            return Field((), (), type(value[0] if isinstance(value, list) else value).__name__)
        tensor = value.values if isinstance(value, Padded) else value
        shape, dtype = self._shape(value), str(tensor.dtype).removeprefix("torch.")
        is_image = len(shape) == 3 and shape[0] in (1, 3, 4)
        return Field(name_dims(shape, is_image), shape, "float32" if tensor.is_floating_point() else dtype)

    def _shape(self, value: Tensor | Padded) -> tuple[int | None, ...]:
        shape = tuple((value.values if isinstance(value, Padded) else value).shape[1:])
        return (None, *shape[1:]) if isinstance(value, Padded) or (self.variable_length and shape) else shape

    def _describe_target(self, train: _Own, probe: Batch, request: Request) -> Field | None:
        values, kind = _labels(probe.target), request.target_kind
        if values is None:
            return None
        kind = "classes" if kind == "tokens" else kind
        shape = () if isinstance(probe.target, list) else self._shape(probe.target)
        is_text = values.dtype.kind == "U"
        declared = self.classes or getattr(train.dataset, "classes", None)
        if isinstance(declared, int | list | tuple) and kind != "values" and (is_text or values.dtype.kind != "f"):
            classes = tuple(range(declared)) if isinstance(declared, int) else tuple(map(str, declared))
            return Field(name_dims(shape, image=False), shape, "int64", classes)
        if kind != "values" and kind != "raw" and len(shape) == 1 and shape[0] and values.dtype.kind == "f":
            is_multi_label = shape[0] > 1 and bool(np.isin(values, (0, 1)).all())
            if is_multi_label:
                return Field(("labels",), shape, "float32", tuple(range(shape[0])), multi_label=True)
        field = describe_target(values, shape, kind, self.train.key)
        if not field.classes:
            return field
        complete = request.needs_classes or is_text
        if complete:
            values = _every_label(train, request.seed)
        if is_text:
            return describe_target(values, shape, kind, self.train.key)
        lowest, highest = int(values[values != IGNORED].min()), int(values.max())
        if lowest < 0 or highest >= MAX_CLASSES:
            if kind == "infer":
                return describe_target(values, shape, "values", self.train.key)
            raise Refused(f"{self.train.key}: class labels must run from 0 up, but go from {lowest} to {highest}.")
        return replace(field, classes=tuple(range(highest + 1)), classes_complete=complete)


def _probe(split: _Own, count: int, seed: int) -> Batch:
    """Some samples as one batch: spread over a dataset that can be indexed, else the first."""
    if isinstance(split, IndexedSplit):
        names = np.linspace(0, split.size - 1, min(count, split.size)).astype(int).tolist()
        samples = split.fetch(names, seed, 0) if names else []
    else:
        samples = split.first_samples(count, seed)
        names = list(range(len(samples)))
    if not samples:
        advice = " Its __iter__ must start afresh each time." * isinstance(split, StreamedSplit)
        raise Refused(f"{split.collator.key} has no samples.{advice}")
    seed_everything(seed)
    return split.collator.collate(samples, names)


def _loosened(fields: dict[str, Field], batch: dict[str, Any]) -> dict[str, Field]:
    """With a first dimension of any length for each field in which this batch has another."""
    loosened = dict(fields)
    for name, field in fields.items():
        shape = getattr(batch.get(name), "shape", ())[1:]
        if shape and not field.is_variable and not field.admits(shape) and shape[1:] == field.shape[1:]:
            dims, sizes = ("length", *field.dims[1:]), (None, *field.shape[1:])
            loosened[name] = replace(field, dims=dims, shape=sizes, comes_padded=True)
    return loosened


def _labels(target: Any) -> np.ndarray | None:
    if isinstance(target, Padded):
        target = target.values[target.mask]
    if isinstance(target, Tensor):
        return (target.double() if target.is_floating_point() else target).numpy(force=True)
    return np.array(target) if isinstance(target, list) and isinstance(target[0], str) else None


def _every_label(split: _Own, seed: int) -> np.ndarray:
    """The distinct labels of a whole dataset, or of the start of a stream, which may have no end."""
    if isinstance(split, StreamedSplit):
        return np.unique(_labels(_probe(split, _STREAMED_FOR_CLASSES, seed).target))  # type: ignore[arg-type]
    found = []
    for start in range(0, split.size, _LABELS_AT_ONCE):
        names = range(start, min(start + _LABELS_AT_ONCE, split.size))
        found.append(np.unique(_labels(split.collator.targets(split.fetch(names, seed, 0), names))))  # type: ignore[arg-type]
    return np.unique(np.concatenate(found))


def _hold_out(train: _Own, given: set[str], request: Request) -> dict[str, Split]:
    holdout = Holdout.of(request.config, given, val=0, test=0)
    if not (holdout.val or holdout.test or holdout.fold):
        return {}
    if isinstance(train, StreamedSplit):
        raise Refused("A part of an IterableDataset cannot be held out. Give data.val and data.test instead.")
    return {name: train.part(rows) for name, rows in holdout.random(train.size).items()}


def _fingerprint(component: Component | None, split: _Own, probe: Batch, seed: int) -> dict[str, str]:
    """From what can be known without reading it all: the length, the probed samples, and files among the arguments."""
    assert component
    paths = [Path(value) for value in component.args.values() if isinstance(value, str) and Path(value).is_absolute()]
    named_files = [path for path in paths if path.is_file()]
    # Samples that differ from one reading to the next, by a generator of the dataset's own, say nothing of a change.
    repeats = _digest(_probe(split, _REREAD, seed)) == _digest(_probe(split, _REREAD, seed))
    content = f"{split.size} {files.digest(named_files)} {_digest(probe) if repeats else ''}"
    name = " ".join([component.target, *map(str, named_files)])
    return {"name": name, "digest": hashlib.sha256(content.encode()).hexdigest()}


def _digest(batch: Batch) -> str:
    digest = hashlib.sha256()
    for leaf in leaves((batch.input, batch.target)):
        if isinstance(leaf, Tensor):
            # Rounded, since another machine may compute the same sample a last bit differently.
            digest.update((leaf.bfloat16().float() if leaf.is_floating_point() else leaf).numpy(force=True).tobytes())
    return digest.hexdigest()
