"""`data=arrays`: inputs and targets that are already arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.batch import Batch
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.targets import describe_target, encode_target, with_statistics
from trainer.data.loading.gathered import ArraySplit, arrange, as_tensor, present
from trainer.data.loading.samples import with_mask
from trainer.data.readers import array_files, files
from trainer.data.seen_rows import SeenRows, digest_rows
from trainer.data.source import Data, Inputs, Request, Source, Split, TargetKind
from trainer.data.splitting import Holdout
from trainer.errors import Refused, abridge, suggest
from trainer.schema import Field, Schema, name_dims

_INPUT_NAMES = ("x", "images", "inputs", "input", "features", "data", "arr_0")
_TARGET_NAMES = ("y", "labels", "targets", "target", "label", "arr_1")


@dataclass
class _Part:
    """The arrays of one split, as they were read."""

    where: str
    inputs: dict[str, NDArray[Any]]
    target: NDArray[Any]
    masks: dict[str, NDArray[Any]]


@dataclass
class Arrays(Source):
    input: str | list[str] | None = None  # The array of inputs, by default `x`. Several reach the model by keyword.
    target: str | None = None  # The array of targets, by default `y`.

    val_fraction: ClassVar[float] = 0.1

    def load(self, request: Request) -> Data:
        paths = {split: array_files.list_files(each) for split, each in self.paths(request).items()}
        parts = self._read_parts(paths, request.target_kind)
        train = parts["train"]
        schema = self._describe(train, request.target_kind)
        assert schema.target
        splits: dict[str, Split] = {split: _as_split(part, schema) for split, part in parts.items() if split != "train"}
        _check_inputs(train.inputs, schema, train.where)
        targets = encode_target(train.target, schema.target, train.where)

        holdout = Holdout.of(request.config, set(parts), val=self.val_fraction, test=0.1)
        has_classes = schema.target.classes and targets.ndim == 1
        rows = holdout.random(len(targets), targets.__getitem__ if has_classes else None)
        seen, arrays = SeenRows(request.earlier_rows, request.notice), list(train.inputs.values())
        rows = seen.follow(rows, lambda: digest_rows(arrays, targets), sum(a.nbytes for a in arrays), holdout.lasting)
        for name, split in splits.items():
            assert isinstance(split, ArraySplit)
            split.keep(seen.unseen(name, split.size, partial(digest_rows, split.arrays[:-1], split.arrays[-1])))
        splits |= {split: ArraySplit(train.inputs, targets, chosen) for split, chosen in rows.items()}
        target = with_statistics(schema.target, targets.__getitem__, rows["train"], standardise=False)
        schema = replace(schema, inputs=_with_vocabularies(schema.inputs, list(parts.values())), target=target)
        return Data(schema, splits, files.fingerprints(paths), _integers_as_floats(schema), seen=seen)

    def labelled(self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request) -> Split:
        return _as_split(self._read_parts({"test": array_files.list_files(paths)}, request.target_kind)["test"], schema)

    def unlabelled(
        self, paths: Sequence[Path], schema: Schema, encoder: Encoder | None, request: Request
    ) -> Iterator[Inputs]:
        named = self if schema.call == "single" else Arrays(list(schema.inputs))
        part = named._read_parts({"test": array_files.list_files(paths)}, "unused")["test"]
        inputs = _check_inputs(part.inputs, schema, part.where)
        stride = max(1, 2**22 // sum(array[0].size for array in inputs.values()))
        for start in range(0, len(part.target), stride):
            rows, pieces = np.s_[start : start + stride], []
            for name, field in schema.inputs.items():
                piece = present(as_tensor(inputs[name][rows].copy()), field, torch.float32)
                masks = {key: mask[rows] for key, mask in part.masks.items() if field.has_mask}
                pieces.append(with_mask(piece, name, masks))
            cache.release(inputs.values())
            yield Inputs(Batch(arrange(pieces, schema), None, len(piece)), {})

    def paths(self, request: Request) -> dict[str, list[Path]]:
        return files.split_paths(request.config)

    def _read_parts(self, paths: dict[str, list[Path]], kind: TargetKind) -> dict[str, _Part]:
        parts = {}
        for split, each in paths.items():  # training first, so that a split's own path wins over a name inside it
            found = array_files.read_splits(each)
            unnamed = found.pop(None, {})
            if split not in found and not unnamed and len(found) == 1:
                unnamed = found.popitem()[1]
            found[split] = unnamed | found.get(split, {})
            for name, arrays in found.items():
                if name and (split == "train" or name == split):
                    parts[name] = self._pick(arrays, abridge(each, 2) + ("" if name == split else f" ({name})"), kind)
        return parts

    def _pick(self, arrays: dict[str, NDArray[Any]], where: str, kind: TargetKind) -> _Part:
        if not (names := self.input if isinstance(self.input, list) else [self.input]):
            raise Refused("data.input needs the name of at least one array.")
        masks = {name: array for name, array in arrays.items() if name.endswith("mask") and name not in names}
        if kind == "unused" and len(arrays) - len(masks) == len(names) == 1:
            arrays = {names[0] or "x": arrays[min(arrays.keys() - masks.keys())]}  # whatever it is called
        inputs = {name or "input": _named(arrays, name, _INPUT_NAMES, "data.input", where) for name in names}
        first = next(iter(inputs.values()))
        if kind == "unused":
            target = np.zeros(first.shape[:1], np.float32)
        else:
            target = _named(arrays, self.target, _TARGET_NAMES, "data.target", where)
        lengths = {name: array.shape[:1] for name, array in (inputs | {"target": target}).items()}
        if len(set(lengths.values())) > 1 or target.ndim == 0 or target.size == 0:
            found = ", ".join(f"{name} has {length[0] if length else 0}" for name, length in lengths.items())
            raise Refused(f"{where}: each array needs one row for every sample, and at least one, but {found}.")
        _check_finite(target, "the target", where)
        inputs = {name: array[:, None] if array.ndim == 1 else array for name, array in inputs.items()}
        return _Part(where, inputs, target, masks)

    def _describe(self, part: _Part, kind: TargetKind) -> Schema:
        inputs = {name: _describe_input(array) for name, array in part.inputs.items()}
        target = describe_target(part.target, part.target.shape[1:], kind, part.where)
        is_per_token = any(each.dtype == "int64" and each.shape == target.shape for each in inputs.values())
        if target.classes and kind != "raw" and target.shape == (1,):
            target = replace(target, dims=(), shape=())
        elif target.classes == (0, 1) and kind != "raw" and len(target.shape) == 1 and not is_per_token:
            columns = tuple(range(part.target.shape[1]))
            one_hot = bool((part.target.sum(1) == 1).all())
            several = Field(("labels",), target.shape, "float32", columns, multi_label=True)
            target = Field((), (), "int64", columns) if one_hot else several
        elif kind == "tokens" and target.classes:
            target = Field(("length",), target.shape, "int64", vocab_size=int(part.target.max()) + 1)
        return Schema(inputs, target, "keyword" if isinstance(self.input, list) else "single")


def _as_split(part: _Part, schema: Schema) -> ArraySplit:
    assert schema.target
    inputs = _check_inputs(part.inputs, schema, part.where)
    return ArraySplit(inputs, encode_target(part.target, schema.target, part.where))


def _check_inputs(inputs: dict[str, NDArray[Any]], schema: Schema, where: str) -> dict[str, NDArray[Any]]:
    """The arrays in the schema's shapes, from which they may differ by a channel of one."""
    checked = {}
    for array, (name, field) in zip(inputs.values(), schema.inputs.items(), strict=True):
        if array.dtype.kind not in "fiub" or array.size == 0:
            raise Refused(f"{where}: {name} must hold numbers, but it is {array.dtype} {list(array.shape)}.")
        checked[name] = array[:, None] if (1, *array.shape[1:]) == field.shape else array
        checked[name] = array[:, 0] if (array.shape[1:], field.shape) == ((1,), ()) else checked[name]
        found = _describe_input(checked[name])
        same_type = found.divisor == field.divisor and (field.dtype == "float32" or found.dtype == field.dtype)
        if not same_type or not field.admits(found.shape):
            stored = "uint8 images" if field.divisor != 1 else field.dtype
            raise Refused(
                f"{where}: {name} is {array.dtype} {list(array.shape[1:])} for each sample, "
                f"but the training data is {stored} {list(field.shape)}."
            )
        _check_finite(array, name, where)
    return checked


def _named(
    arrays: dict[str, NDArray[Any]], name: str | None, usual: Sequence[str], key: str, where: str
) -> NDArray[Any]:
    if name is not None:
        if name not in arrays:
            raise Refused(f"{key}: {where} has no array {name!r}. {suggest(name, arrays)}")
        return arrays[name]
    by_lower_case = {each.lower(): array for each, array in arrays.items()}
    for candidate in usual:
        if candidate in by_lower_case:
            return by_lower_case[candidate]
    raise Refused(
        f"{where} has no array {usual[0]!r}; it holds {abridge(map(repr, arrays)) or 'none'}. Set {key} to the right "
        "name. An npy file holds one array, named as the file is: give data.path=[x.npy,y.npy] or their folder."
    )


def _describe_input(array: NDArray[Any]) -> Field:
    shape = array.shape[1:]
    has_channels = len(shape) == 3 and (shape[0] in (1, 3, 4) or shape[2] in (1, 3, 4))
    image_shaped = has_channels or (len(shape) == 2 and array.dtype == np.uint8)
    is_pixels = image_shaped and array.dtype == np.uint8
    dtype = "int64" if array.dtype.kind in "iu" and not is_pixels else "float32"
    return Field(name_dims(shape, image_shaped), shape, dtype, divisor=255 if is_pixels else 1)


def _check_finite(array: NDArray[Any], name: str, where: str) -> None:
    start = 0
    for piece in cache.in_pieces(array) if array.dtype.kind == "f" else ():
        if not (finite := np.isfinite(piece)).all():
            first = np.argwhere(~finite)[0]
            raise Refused(f"{where}: {name} holds {piece[tuple(first)]} in row {start + first[0]}.")
        start += len(piece)


def _with_vocabularies(fields: dict[str, Field], parts: list[_Part]) -> dict[str, Field]:
    """Whole numbers from zero up may be tokens, and an embedding needs a row for each that any split holds."""

    def vocab_size(name: str) -> int | None:
        if fields[name].dtype != "int64":
            return None
        ranges = np.array([(each.min(), each.max()) for part in parts for each in cache.in_pieces(part.inputs[name])])
        return int(ranges.max()) + 1 if ranges.min() >= 0 else None

    return {name: replace(field, vocab_size=vocab_size(name)) for name, field in fields.items()}


def _integers_as_floats(schema: Schema) -> Schema | None:
    """Whole numbers are tokens to an embedding, but counts to a linear layer."""
    inputs = {name: replace(field, dtype="float32") for name, field in schema.inputs.items()}
    return None if inputs == schema.inputs else replace(schema, inputs=inputs)
