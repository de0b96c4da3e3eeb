"""`data=arrays`: inputs and targets that are already arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from trainer.config.settings import Count
from trainer.data import cache
from trainer.data.encoders.arrays import batches, conformed, describe_input, refuse_non_finite
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.targets import (
    IGNORED,
    MAX_CLASSES,
    MOST_INFERRED_CLASSES,
    describe_target,
    encode_target,
    with_statistics,
)
from trainer.data.loading.gathered import ArraySplit
from trainer.data.loading.rows import checked_weights
from trainer.data.readers import array_files, files
from trainer.data.readers.changes import FileWatch
from trainer.data.seen_rows import SeenRows
from trainer.data.source import Data, Inputs, Request, Source, Split, TargetKind
from trainer.data.splitting import Holdout
from trainer.errors import Refused, abridge, suggest
from trainer.schema import Field, Schema

_INPUT_NAMES = ("x", "images", "inputs", "input", "features", "data", "arr_0")
_TARGET_NAMES = ("y", "labels", "targets", "target", "label", "arr_1")


@dataclass
class _Part:
    """The arrays of one split, as they were read."""

    where: str
    inputs: dict[str, NDArray[Any]]
    target: NDArray[Any] | None
    others: dict[str, NDArray[Any]]  # among which may be masks and weights

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))


@dataclass
class Arrays(Source):
    input: str | list[str] | None = None  # The array of inputs, by default `x`. Several reach the model by keyword.
    target: str | None = None  # The array of targets, by default `y`.
    most_classes: Count = MAX_CLASSES  # `task=auto` takes integer labels with more distinct values for regression.

    val_fraction: ClassVar[float] = 0.1

    def load(self, request: Request) -> Data:
        paths = {split: array_files.list_files(given) for split, given in self.paths(request).items()}
        watch = FileWatch(mapped=(path for found in paths.values() for path in found if array_files.is_mapped(path)))
        parts = self._read_parts(paths, request)
        train = parts["train"]
        schema = self._describe(train, request)
        whole = _as_split(train, schema)
        splits = {name: _as_split(part, schema) for name, part in parts.items() if name != "train"}
        labels = whole.arrays[-1]

        holdout = Holdout.of(request.config, set(parts), val=self.val_fraction, test=0.1)
        has_classes = schema.target and schema.target.classes and labels.ndim == 1
        rows = holdout.random(len(train), labels.__getitem__ if has_classes else None)
        seen = SeenRows(request.earlier_rows, request.notice)
        nbytes = sum(array.nbytes for array in train.inputs.values())
        rows = seen.follow(rows, whole.digests, nbytes, holdout.lasting)
        for name, split in splits.items():
            split.keep(seen.unseen(name, split.size, split.digests))
        splits |= {name: whole.part(chosen) for name, chosen in rows.items()}

        for split in splits.values():
            split.watch = watch if watch.files else None
        if request.config.weights not in (None, "balanced"):
            splits["train"].weights = _weights(train, str(request.config.weights))
        target = schema.target and with_statistics(schema.target, labels.__getitem__, rows["train"], standardise=False)
        schema = replace(schema, inputs=_with_vocabularies(schema.inputs, list(parts.values())), target=target)
        fingerprints = files.fingerprints(paths) | array_files.weights_fingerprint(request.config.weights)
        return Data(schema, dict(splits), fingerprints, _integers_as_floats(schema), seen=seen)

    def labelled(self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request) -> Split:
        kind = request.target_kind if schema.target else "unused"
        part = self._read_test_part(paths, kind, request)
        return _as_split(part, replace(schema, target=None) if kind == "unused" else schema)

    def unlabelled(
        self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request
    ) -> Iterator[Inputs]:
        reader = self if schema.call == "single" else Arrays(list(schema.inputs))
        for files_of_part in array_files.by_split(paths):
            part = reader._read_test_part(files_of_part, "unused", request)
            masks = {name: array for name, array in part.others.items() if name.endswith("mask")}
            for batch in batches(_checked_inputs(part, schema), masks, schema, torch.float32):
                yield Inputs(batch, {})

    def paths(self, request: Request) -> dict[str, list[Path]]:
        """The files or folders of each split that has its own."""
        return files.split_paths(request.config)

    def _read_parts(self, paths: dict[str, list[Path]], request: Request) -> dict[str, _Part]:
        parts, kind = {}, request.target_kind
        for split, own_files in paths.items():  # training first, so that a split's own path wins over a name inside it
            where = abridge(own_files, 2)
            arrays, other_splits = array_files.read_split(own_files, split.partition("/")[0], request.notice)
            parts[split] = self._pick(arrays, where, kind)
            if split == "train":
                parts |= {name: self._pick(found, f"{where} ({name})", kind) for name, found in other_splits.items()}
        return parts

    def _read_test_part(self, paths: Sequence[Path], kind: TargetKind, request: Request) -> _Part:
        own_files = array_files.list_files(paths)
        arrays, other_splits = array_files.read_split(own_files, "test", request.notice)
        if other_splits:
            request.notice(f"Left out the arrays of {abridge(paths, 2)} named for {' or '.join(other_splits)}.")
        return self._pick(arrays, abridge(own_files, 2), kind)

    def _pick(self, arrays: dict[str, NDArray[Any]], where: str, kind: TargetKind) -> _Part:
        """The inputs and the target among a split's arrays. A task of the user's own gets a target if there is one."""
        if not (names := self.input if isinstance(self.input, list) else [self.input]):
            raise Refused("data.input needs the name of at least one array.")
        candidates = [name for name in arrays if name in names or not name.endswith("mask")]
        is_alone = len(candidates) == len(names) == 1
        is_named = self.target is not None or any(name.lower() in _TARGET_NAMES for name in arrays if name not in names)
        has_target = kind != "unused" and (kind != "raw" or is_named)
        if is_alone and not has_target:
            inputs = {names[0] or "input": arrays[candidates[0]]}  # whatever it is called
        else:
            inputs = {name or "input": _named(arrays, name, _INPUT_NAMES, "data.input", where) for name in names}
        target = _named(arrays, self.target, _TARGET_NAMES, "data.target", where) if has_target else None
        used = inputs if target is None else inputs | {"target": target}
        lengths = {name: len(array) if array.ndim else 0 for name, array in used.items()}
        if len(set(lengths.values())) > 1 or not all(lengths.values()) or (target is not None and not target.size):
            found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
            raise Refused(f"{where}: each array needs one row for every sample, and at least one, but {found}.")
        if target is not None:
            refuse_non_finite(target, f"{where}: the target")
        return _Part(where, inputs, target, {name: array for name, array in arrays.items() if name not in names})

    def _describe(self, part: _Part, request: Request) -> Schema:
        by_keyword = isinstance(self.input, list)
        # One number for each sample is a column of features, unless it may be the labels of a model's own loss.
        as_columns = not (by_keyword and part.target is None)
        inputs = {
            name: describe_input(array[:, None] if array.ndim == 1 and as_columns else array)
            for name, array in part.inputs.items()
        }
        target = None if part.target is None else self._describe_target(part.target, inputs, part.where, request)
        return Schema(inputs, target, "keyword" if by_keyword else "single")

    def _describe_target(self, values: NDArray[Any], inputs: dict[str, Field], where: str, request: Request) -> Field:
        kind = request.target_kind
        if kind == "infer" and _numbers_many_classes(values, request.ignore_index, self.most_classes):
            request.notice("The integer labels are taken for classes. task=regression makes them values.")
            kind = "classes"
        target = describe_target(values, values.shape[1:], kind, where, request.ignore_index)
        if not target.classes or kind == "raw":
            return target
        if target.shape == (1,):
            return replace(target, dims=(), shape=())
        is_per_token = any(field.dtype == "int64" and field.shape == target.shape for field in inputs.values())
        has_ignored = target.ignore_index != IGNORED and bool((values == target.ignore_index).any())
        if target.classes == (0, 1) and len(target.shape) == 1 and not (is_per_token or has_ignored):
            columns = tuple(range(values.shape[1]))
            if (values.sum(1) == 1).all():  # one-hot
                return Field((), (), "int64", columns)
            return Field(("labels",), target.shape, "float32", columns, multi_label=True)
        if kind == "tokens":
            return Field(("length",), target.shape, "int64", vocab_size=int(target.classes[-1]) + 1)
        return target


def _numbers_many_classes(values: NDArray[Any], ignored: int, most_classes: int) -> bool:
    """Whether these are many integers from 0 or 1 up, with no gap and none far rarer than the rest, unlike counts."""
    if values.dtype.kind not in "iu" or values.size != len(values):
        return False
    labels, counts = np.unique(values[values != ignored], return_counts=True)
    if not MOST_INFERRED_CLASSES < len(labels) <= most_classes:
        return False
    has_no_gap = labels[0] in (0, 1) and labels[-1] - labels[0] == len(labels) - 1
    return bool(has_no_gap and counts.min() >= max(2, counts.mean() / 10))


def _as_split(part: _Part, schema: Schema) -> ArraySplit:
    inputs = _checked_inputs(part, schema)
    if schema.target is None:
        return ArraySplit(inputs, None)
    if part.target is None:
        raise Refused(f"{part.where} has no array of targets, but the training data has.")
    return ArraySplit(inputs, encode_target(part.target, schema.target, part.where))


def _weights(train: _Part, name: str) -> NDArray[Any]:
    """`name` is an array beside the others, or an npy file."""
    weights = train.others[name] if name in train.others else array_files.read_weights(name)
    if weights is None:
        hint = suggest(name, [*train.others, "balanced"])
        raise Refused(f"data.weights: {train.where} has no array {name!r}. {hint}")
    return checked_weights(weights, name, len(train))


def _checked_inputs(part: _Part, schema: Schema) -> dict[str, NDArray[Any]]:
    """The part's inputs under the schema's names, and in its shapes."""
    checked = {}
    for array, (name, field) in zip(part.inputs.values(), schema.inputs.items(), strict=True):
        checked[name] = conformed(array, field, f"{part.where}: {name}")
        refuse_non_finite(array, f"{part.where}: {name}")
    return checked


def _named(
    arrays: dict[str, NDArray[Any]], name: str | None, usual: Sequence[str], key: str, where: str
) -> NDArray[Any]:
    """The array called `name` or, if that is None, the one with the first of the `usual` names."""
    if name is not None:
        if name not in arrays:
            raise Refused(f"{key}: {where} has no array {name!r}. {suggest(name, arrays)}")
        return arrays[name]
    by_lower_case = {known.lower(): array for known, array in arrays.items()}
    for candidate in usual:
        if candidate in by_lower_case:
            return by_lower_case[candidate]
    raise Refused(
        f"{where} has no array {usual[0]!r}; it holds {abridge(map(repr, arrays)) or 'none'}. Set {key} to the right "
        "name. An npy file holds one array, named as the file is: give data.path=[x.npy,y.npy] or their folder."
    )


def _with_vocabularies(fields: dict[str, Field], parts: list[_Part]) -> dict[str, Field]:
    """The fields with their `vocab_size`. Integers from 0 up may be tokens, which an embedding needs a row for."""

    def vocab_size(name: str) -> int | None:
        if fields[name].dtype != "int64":
            return None
        pieces = (piece for part in parts for piece in cache.in_pieces(part.inputs[name]))
        ranges = np.array([(piece.min(), piece.max()) for piece in pieces])
        return int(ranges.max()) + 1 if ranges.min() >= 0 else None

    return {name: replace(field, vocab_size=vocab_size(name)) for name, field in fields.items()}


def _integers_as_floats(schema: Schema) -> Schema | None:
    """The schema with floats for inputs, if it differs. Integers are tokens to an embedding, but counts to an MLP."""
    inputs = {name: replace(field, dtype="float32") for name, field in schema.inputs.items()}
    return None if inputs == schema.inputs else replace(schema, inputs=inputs)
