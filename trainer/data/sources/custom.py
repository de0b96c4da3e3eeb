"""`data=custom`: any torch Dataset or IterableDataset."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from trainer.config.build import build, build_function, expect
from trainer.config.component import Component
from trainer.config.settings import Count
from trainer.data.encoders.arrays import may_be_padded
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.targets import MAX_CLASSES
from trainer.data.loading.datasets import DatasetSplit, Forking
from trainer.data.loading.describe import Describer, Findings, look_at
from trainer.data.loading.gathered import ArraySplit, as_tensor
from trainer.data.loading.indexed import IndexedSplit
from trainer.data.loading.owned import OwnGenerators, survives_fork
from trainer.data.loading.rows import checked_weights
from trainer.data.loading.samples import Collator
from trainer.data.loading.streamed import StreamedSplit
from trainer.data.readers import array_files, files
from trainer.data.readers.changes import FileWatch, folder_digests
from trainer.data.source import Data, Inputs, Request, Source, Split
from trainer.data.sources.arrays import Arrays
from trainer.data.splitting import Holdout
from trainer.data.streams import buffered_collate
from trainer.errors import Refused
from trainer.schema import Schema
from trainer.seeding import derive, seed_everything

# Below these, workers cost more than they save: handing over each batch, and starting for each epoch.
_SLOW_BATCH_SECONDS, _SLOW_EPOCH_SECONDS = 0.004, 0.5
_BYTES_COMPARED = 8 << 20  # of a file that is written again during a run, perhaps as it was
_WRITTEN_TO = re.compile(r"(^|[._])(cache|out|output|log|logs|save|tmp|temp)([._]|dir|$)")  # names of arguments


@dataclass
class Custom(Source):
    train: Component  # A `_target_` that names a Dataset or IterableDataset.
    val: Component | dict[str, Component] | None = None  # The same, to validate; or several, by name.
    test: Component | None = None  # The same, to test.
    collate: str | Component | None = None  # A function from a list of samples to (input, target).
    batched: bool = False  # Each item of the dataset is a whole batch, and one step. A DataLoader will do too.
    classes: int | list[str] | None = None  # Their count or names. By default the dataset's `classes`, or its labels.
    most_classes: Count = MAX_CLASSES  # `task=auto` takes integer labels with more distinct values for regression.
    variable_length: bool = False  # Lengths vary, though the 128 samples that are looked at agree.
    sharded: bool = False  # The stream divides itself among workers and replicas.

    reads_paths = False

    def load(self, request: Request) -> Data:
        components = files.with_named_splits({"train": self.train, "val": self.val, "test": self.test})
        forking = Forking(request.notice, required=request.config.workers not in ("auto", 0))
        own = {name: self._open(component, forking, request.seed) for name, component in components.items()}
        # Tensors in memory are not changed by being read, and workers would only slow them down.
        if self.collate or not all(type(split.dataset) in (TensorDataset, list) for split in own.values()):
            forking.possible = survives_fork([(split.dataset, split.collator.function) for split in own.values()])
        describer = Describer(own["train"], request, self.classes, self.variable_length, self.most_classes)

        def look() -> tuple[dict[str, Findings], tuple[Schema, Schema | None]]:
            looks = {name: look_at(split, request.seed) for name, split in own.items()}
            return {name: found for name, (_, found) in looks.items()}, describer.schemas(looks["train"][0])

        findings, (schema, other_reading) = forking.without_trace(look)
        if other_reading:
            request.notice("The integer labels are classes, if the model fits that. task=regression makes them values.")
        fingerprints: dict[str, dict[str, str]] = {}
        for name, split in own.items():
            fingerprints |= _fingerprints(components[name], split, findings[name])
            if isinstance(split, IndexedSplit):
                _prepare_reading(split, findings[name], request.config.batch_size)
        splits: dict[str, Split] = {**own, **_hold_out(own["train"], set(own), request)}
        if request.config.weights not in (None, "balanced"):
            _attach_weights(splits["train"], str(request.config.weights))
            fingerprints |= array_files.weights_fingerprint(request.config.weights)
        return Data(schema, splits, fingerprints, other_reading)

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
        collator = self._collator("the dataset")
        items = map(dataset.__getitem__, range(len(dataset))) if _is_indexed(dataset) else dataset
        group_size = 1 if self.batched else request.config.batch_size
        for numbered in buffered_collate(enumerate(items), group_size, ahead=0, collate=list):
            indices, group = zip(*numbered, strict=True)
            yield collator.conform(list(group), indices, replace(schema, target=None), dtype).input

    def _collator(self, key: str) -> Collator:
        function = Component(self.collate, key="data.collate") if isinstance(self.collate, str) else self.collate
        return Collator(key, build_function(function) if function else None, self.batched)

    def _open(self, component: Component, forking: Forking, seed: int) -> DatasetSplit:
        collator = self._collator(component.key)

        def build_dataset() -> Any:
            seed_everything(derive(seed, component.key))
            return build(component)

        dataset = build_dataset()
        if _is_indexed(dataset):
            return IndexedSplit(dataset, collator, forking)
        if not (self.batched and isinstance(dataset, Iterable) and not isinstance(dataset, Iterator)):
            wanted = "a Dataset with __len__ and __getitem__, or an IterableDataset"
            advice = " (a DataLoader needs data.batched=true)" if isinstance(dataset, DataLoader) else ""
            expect(component, dataset, IterableDataset, wanted + advice)
        return StreamedSplit(dataset, collator, forking, build_dataset if self.sharded else None)


def _is_indexed(dataset: Any) -> bool:
    return isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)


def _prepare_reading(split: IndexedSplit, findings: Findings, batch_size: int) -> None:
    """Tell the split what the look in another process found."""
    split.draws, split.makes_generators = findings.draws, findings.makes_generators
    split.generators = OwnGenerators((split.dataset, split.collator.function))
    batch_seconds = findings.seconds * (1 if split.collator.batched else batch_size)
    if batch_seconds >= _SLOW_BATCH_SECONDS and findings.seconds * len(split.rows) >= _SLOW_EPOCH_SECONDS:
        split.forking.worthwhile = True


def _hold_out(train: DatasetSplit, given: set[str], request: Request) -> dict[str, Split]:
    holdout = Holdout.of(request.config, given, val=0, test=0)
    if not (holdout.val or holdout.test or holdout.fold):
        return {}
    if not isinstance(train, IndexedSplit):
        raise Refused("A part of an IterableDataset cannot be held out. Give data.val and data.test instead.")
    return {name: train.part(rows) for name, rows in holdout.random(len(train.rows)).items()}


def _attach_weights(train: Split, name: str) -> None:
    """`name` is an npy file, or an attribute of the dataset."""
    if not isinstance(train, IndexedSplit) or train.collator.batched:
        raise Refused("data.weights: the samples of a stream or of ready batches have no index, so use `balanced`.")
    weights = array_files.read_weights(name)
    if weights is None and not hasattr(train.dataset, name):
        kind = type(train.dataset).__name__
        raise Refused(f"data.weights: expected `balanced`, an npy file or an attribute of {kind}, got {name!r}.")
    weights = getattr(train.dataset, name) if weights is None else weights
    train.weights = checked_weights(weights, name, len(train.dataset))


def _fingerprints(component: Component, split: DatasetSplit, findings: Findings) -> dict[str, dict[str, str]]:
    """What can be known without reading it all: the length, the probed samples, and the files that arguments name.

    If the dataset reads as it goes, those files are watched from here on.
    """
    paths = [Path(value) for value in component.args.values() if isinstance(value, str) and Path(value).is_absolute()]
    named_files = [path for path in paths if path.is_file()]
    content = f"{split.size} {files.digest(named_files)} {findings.digest}"
    if split.collator.batched:
        content += f" {split.steps_per_epoch(1)}"
    name = " ".join([component.target, *map(str, named_files)])
    fingerprints = {component.key: {"name": name, "digest": hashlib.sha256(content.encode()).hexdigest()}}
    watch = FileWatch()
    for key, path in _paths_in(component, component.key):
        if path.is_dir():
            digests = folder_digests(path, watch)
        else:
            watch.add(str(path), _BYTES_COMPARED)
            digests = {} if path in named_files else {"a file": files.digest([path])}
        # Optional, so that a file added beside the data is no change. One that the dataset reads changes its length.
        for what, digest in digests.items():
            fingerprints[f"{key} ({what})"] = {"name": str(path), "digest": digest, "optional": "true"}
    if watch.files and (findings.reads_files or _maps_any(watch.files)):
        split.watch = watch
    return fingerprints


def _paths_in(value: Any, key: str) -> Iterator[tuple[str, Path]]:
    """The files and folders that a dataset's arguments name, at any depth, but for those that it writes to."""
    if isinstance(value, Component):
        value = value.args
    if isinstance(value, dict | list | tuple):
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            if not _WRITTEN_TO.search(str(name).lower()):
                yield from _paths_in(child, f"{key}.{name}")
    elif isinstance(value, str) and re.search(r"\w", value) and (os.path.isdir(value) or os.path.isfile(value)):
        yield key, Path(value).absolute()


def _maps_any(paths: Iterable[str]) -> bool:
    """Whether one of these files is memory-mapped, and so read without a call that could be counted."""
    with suppress(OSError):
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        mapped = {line.split(maxsplit=5)[-1] for line in lines}
        return any(os.path.realpath(path) in mapped for path in paths)
    return True
