"""What one sample looks like. Models are sized from this, and batches are checked against it."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

# The arguments of a model's constructor that the data fills in.
SIZE_NAMES = tuple("schema input_shape in_features in_channels vocab_size num_classes out_features quantiles".split())


@dataclass(frozen=True)
class Field:
    """One tensor of a sample. The batch dimension is left out, and a size of None varies between samples."""

    dims: tuple[str, ...]
    shape: tuple[int | None, ...]
    dtype: str
    classes: tuple[int | str, ...] | None = None  # the label that each class index stands for
    classes_complete: bool = True  # False when they were gathered from part of the data only
    multi_label: bool = False  # one yes or no for each class, in place of a class index
    vocab_size: int | None = None
    divisor: float = 1.0  # stored values are divided by this
    columns: tuple[str, ...] = ()  # the table columns that the first values along the last dimension come from
    mean: tuple[float, ...] = ()  # over the training split: of each value, or the share of each class
    scale: tuple[float, ...] = ()  # standard deviations, where the model is to work in those and not in raw units
    bins: tuple[tuple[float, ...], ...] = ()  # for each of `columns`, edges that divide its training values evenly
    ignore_index: int = -100  # the label that is no class, and counts nowhere
    never_negative: tuple[bool, ...] = ()  # for each of `columns`: none of its training values was
    # Set where a few values dwarf the rest, and none is negative: the most that may be predicted.
    ceiling: float | None = None
    season: int = 1  # of a series: the steps after which its pattern repeats
    lags: tuple[tuple[int, ...], ...] = ()  # for each of `columns`: how many steps later the target follows it
    own_scales: bool = False  # the samples are from series of any size, and their values come raw
    comes_padded: bool = False  # by the user's own collate function, so that we have no mask to give

    def admits(self, shape: Sequence[int | None]) -> bool:
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(own in (None, size) for own, size in pairs)

    def image_shape(self) -> tuple[int, int, int]:
        """Channels, height and width, in whichever order they are stored."""
        sizes = [size for size in self.shape if size]
        if len(sizes) not in (2, 3) or self.is_variable:
            raise ValueError(f"it takes images of a fixed size, but the input is {self}")
        channels = 1 if len(sizes) == 2 else sizes.pop(-1 if self.dims[-1] == "channel" else 0)
        return channels, sizes[0], sizes[1]

    @property
    def is_variable(self) -> bool:
        return None in self.shape

    @property
    def long_tailed(self) -> bool:
        return self.ceiling is not None

    @property
    def has_mask(self) -> bool:
        return self.is_variable and not self.comes_padded

    @property
    def numel(self) -> int | None:
        return None if self.is_variable else math.prod(size or 0 for size in self.shape)

    def __str__(self) -> str:
        sizes = (f"{dim}={'any' if size is None else size}" for dim, size in zip(self.dims, self.shape, strict=True))
        tensor = f"{self.dtype} [{', '.join(('batch', *sizes))}]"
        if self.vocab_size and self.dims == ("length",):
            return f"{tensor}, {self.vocab_size:,} tokens"
        if not self.classes:
            return tensor
        one, several = ("label", "labels") if self.multi_label else ("class", "classes")
        return f"{tensor}, {len(self.classes)} {one if len(self.classes) == 1 else several}"


class Members(NamedTuple):
    """What an ensemble returns in training: outputs [members, batch, ...], each of which is trained on its own loss."""

    outputs: Any


def name_dims(shape: tuple[int | None, ...], image: bool) -> tuple[str, ...]:
    """Names for the dimensions of a field that comes with none."""
    if image and len(shape) == 2:
        return ("height", "width")
    if image:
        return ("channel", "height", "width") if shape[0] in (1, 3, 4) else ("height", "width", "channel")
    if len(shape) == 1:
        return ("length",) if shape[0] is None else ("features",)
    return tuple("length" if size is None else f"dim{axis}" for axis, size in enumerate(shape))


@dataclass(frozen=True)
class Schema:
    """The fields of a sample. `call` says how the inputs reach the model."""

    inputs: dict[str, Field]
    target: Field | None  # None when the target is not one tensor, which takes a task of the user's own
    call: Literal["single", "positional", "keyword"] = "single"

    @property
    def input(self) -> Field:
        """The first input, which for most data is the only one."""
        return next(iter(self.inputs.values()))

    def model_sizes(self) -> dict[str, Any]:
        """A value for each of SIZE_NAMES but `quantiles`, which a task adds; None where this data has no such size."""
        first, target = self.input, self.target
        classes = (len(target.classes or ()) or target.vocab_size) if target else None
        sizes = dict(zip(first.dims, first.shape, strict=True))
        may_have_channels = len(first.shape) > 1 and "height" not in sizes
        return {
            "schema": self,
            "input_shape": first.shape,
            "in_features": first.shape[-1] if first.is_variable else first.numel,
            "in_channels": sizes.get("channel", first.shape[0] if may_have_channels else 1),
            "vocab_size": next((field.vocab_size for field in self.inputs.values() if field.vocab_size), None),
            "num_classes": classes,
            "out_features": classes or (target and (math.prod(filter(None, target.shape)))),
        }

    def describe_inputs(self) -> str:
        if self.call == "single":
            return str(self.input)
        return "; ".join(f"{name}: {field}" for name, field in self.inputs.items())

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Schema":
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        def field(values: dict[str, Any]) -> Field:
            return Field(**{key: frozen(value) for key, value in values.items()})

        inputs = {name: field(values) for name, values in saved["inputs"].items()}
        return cls(inputs, saved["target"] and field(saved["target"]), saved["call"])
