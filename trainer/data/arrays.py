"""`data=arrays`: inputs and targets that are already arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from trainer.data import array_files
from trainer.data.files import PATH_KEYS, fingerprint, split_paths
from trainer.data.order import Holdout
from trainer.data.resident import ResidentSplit
from trainer.data.source import Data, Request, Source, Split, TargetKind
from trainer.data.targets import describe_target, encode_classes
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


@dataclass
class Arrays(Source):
    """`input` and `target` name the arrays. Several inputs reach the model by keyword."""

    input: str | list[str] | None = None
    target: str | None = None

    val_fraction: ClassVar[float] = 0.1

    def load(self, request: Request) -> Data:
        files = {split: array_files.list_files(paths) for split, paths in self.paths(request).items()}
        parts = self._read_parts(files)
        schema = self._describe(parts["train"], request.target_kind)
        assert schema.target
        targets = {split: _encode_target(part, schema.target) for split, part in parts.items()}
        for part in parts.values():
            check_inputs(part.inputs, schema, part.where)

        holdout = Holdout.of(request.config, set(parts), val=self.val_fraction, test=0.1)
        labels = targets["train"] if schema.target.classes and targets["train"].ndim == 1 else None
        rows = holdout.random(len(targets["train"]), request.seed, labels)
        splits: dict[str, Split] = {
            split: ResidentSplit(parts["train"].inputs, targets["train"], chosen) for split, chosen in rows.items()
        }
        splits |= {split: ResidentSplit(parts[split].inputs, targets[split]) for split in parts if split != "train"}

        schema = replace(schema, inputs=_with_vocabularies(schema.inputs, list(parts.values())))
        fingerprints = {f"data.{PATH_KEYS[split]}": fingerprint(paths) for split, paths in files.items()}
        return Data(schema, splits, fingerprints, _integers_as_floats(schema))

    def paths(self, request: Request) -> dict[str, list[Path]]:
        return split_paths(request.config)

    def _read_parts(self, files: dict[str, list[Path]]) -> dict[str, _Part]:
        parts = {}
        for split, paths in files.items():  # training first, so that a split's own path wins over a name inside it
            found = array_files.read_splits(paths)
            unnamed = found.pop(None, {})
            if split not in found and not unnamed and len(found) == 1:
                unnamed = found.popitem()[1]
            found[split] = unnamed | found.get(split, {})
            for name, arrays in found.items():
                if name and (split == "train" or name == split):
                    parts[name] = self._pick(arrays, abridge(paths, 2) + ("" if name == split else f" ({name})"))
        return parts

    def _pick(self, arrays: dict[str, NDArray[Any]], where: str) -> _Part:
        names = self.input if isinstance(self.input, list) else [self.input]
        inputs = {name or "input": _named(arrays, name, _INPUT_NAMES, "data.input", where) for name in names}
        target = _named(arrays, self.target, _TARGET_NAMES, "data.target", where)
        lengths = {name: array.shape[:1] for name, array in (inputs | {"target": target}).items()}
        if len(set(lengths.values())) > 1 or target.ndim == 0 or target.size == 0:
            found = ", ".join(f"{name} has {length[0] if length else 0}" for name, length in lengths.items())
            raise Refused(f"{where}: each array needs one row for every sample, and at least one, but {found}.")
        _check_finite(target, "the target", where)
        inputs = {name: array[:, None] if array.ndim == 1 else array for name, array in inputs.items()}
        return _Part(where, inputs, target)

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
        return Schema(inputs, target, "keyword" if isinstance(self.input, list) else "single")


def check_inputs(inputs: dict[str, NDArray[Any]], schema: Schema, where: str) -> None:
    for name, field in schema.inputs.items():
        array = inputs[name]
        if array.dtype.kind not in "fiub" or array.size == 0:
            raise Refused(f"{where}: {name} must hold numbers, but it is {array.dtype} {list(array.shape)}.")
        found = _describe_input(array)
        same_type = found.divisor == field.divisor and (field.dtype == "float32" or found.dtype == field.dtype)
        if found.shape != field.shape or not same_type:
            stored = "uint8 images" if field.divisor != 1 else field.dtype
            raise Refused(
                f"{where}: {name} is {array.dtype} {list(array.shape[1:])} for each sample, "
                f"but the training data is {stored} {list(field.shape)}."
            )
        _check_finite(array, name, where)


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


def _encode_target(part: _Part, field: Field) -> NDArray[Any]:
    values = part.target
    if field.classes and field.shape == () and values.ndim == 2:
        values = values[:, 0] if values.shape[1] == 1 else values.argmax(1)
    if values.shape[1:] != field.shape or (values.dtype.kind in "SU" and not field.classes):
        found = f"{values.dtype} {list(values.shape[1:])}"
        raise Refused(f"{part.where}: the target is {found} for each sample, but the training target is {field}.")
    return encode_classes(values, field.classes, part.where) if field.classes and not field.multi_label else values


def _check_finite(array: NDArray[Any], name: str, where: str) -> None:
    if array.dtype.kind != "f":
        return
    stride = max(1, 2**22 // array[0].size)  # a piece at a time, since the array may be larger than memory
    for start in range(0, len(array), stride):
        finite = np.isfinite(piece := array[start : start + stride])
        if not finite.all():
            first = np.argwhere(~finite)[0]
            raise Refused(f"{where}: {name} holds {piece[tuple(first)]} in row {start + first[0]}.")


def _with_vocabularies(fields: dict[str, Field], parts: list[_Part]) -> dict[str, Field]:
    """Whole numbers from zero up may be tokens, and an embedding needs a row for each that any split holds."""

    def vocab_size(name: str) -> int | None:
        if fields[name].dtype != "int64" or min(part.inputs[name].min() for part in parts) < 0:
            return None
        return int(max(part.inputs[name].max() for part in parts)) + 1

    return {name: replace(field, vocab_size=vocab_size(name)) for name, field in fields.items()}


def _integers_as_floats(schema: Schema) -> Schema | None:
    """Whole numbers are tokens to an embedding, but counts to a linear layer."""
    inputs = {name: replace(field, dtype="float32") for name, field in schema.inputs.items()}
    return None if inputs == schema.inputs else replace(schema, inputs=inputs)
