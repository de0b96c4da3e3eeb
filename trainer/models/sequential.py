import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.errors import Refused, suggest
from trainer.models.wrappers import Function, OneInOneOut, Residual, arguments_of
from trainer.schema import Schema

# Arguments that a layer's input settles, each with the dimension that gives it.
_BY_LAST = "in_features in1_features in2_features input_size embed_dim d_model normalized_shape".split()
_SIZES = dict.fromkeys(_BY_LAST, -1) | dict.fromkeys(("in_channels", "num_features", "num_channels"), 1)
_OUTPUTS = ("out_features", "out_channels")
_SHAPING = ("mean", "sum", "amax", "select", "permute", "transpose", "flatten", "unflatten", "squeeze", "unsqueeze")
_FUNCTIONS = {
    name: each
    for name, each in vars(functional).items()
    if name.islower() and name[0] != "_" and inspect.isroutine(each)
}
_KNOWN: dict[str, Any] = {
    **{name: getattr(torch, name) for name in _SHAPING},
    **{name: each for name, each in _FUNCTIONS.items() if "torch_function" not in name and name != "boolean_dispatch"},
    **{name: each for name, each in vars(nn).items() if isinstance(each, type) and issubclass(each, nn.Module)},
}
_MOST_LAYERS = 10_000


class Sequential(nn.Sequential):
    """Layers named in the config. A sample is passed through them as they are built, to give each its size."""

    def __init__(self, schema: Schema, layers: list[Any], out_features: int | None = None) -> None:
        field = schema.input
        sample = torch.zeros(2, *(size or 16 for size in field.shape), dtype=getattr(torch, field.dtype))
        builder = _Builder(field.vocab_size, out_features)
        super().__init__(*builder.build(layers, sample, "model.layers")[0])


class _Builder:
    def __init__(self, vocab_size: int | None, outputs: int | None) -> None:
        self.offered = {"num_embeddings": vocab_size, **dict.fromkeys(_OUTPUTS, outputs)}
        self.built = 0

    def build(self, entries: Any, sample: Tensor, key: str) -> tuple[list[nn.Module], Tensor]:
        """The layers, and the sample as they leave it."""
        if not isinstance(entries, list) or not entries:
            raise Refused(f"{key}: expected a list of layers, got {entries!r}.")
        layers = []
        for index, entry in enumerate(entries):
            try:
                layer = self._layer(entry, sample, f"{key}.{index}")
                layer, sample = _fitted(layer, sample)
            except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
                raise Refused(f"{key}.{index}, {entry}, was given {list(sample.shape)}: {error}") from None
            layers.append(layer)
        return layers, sample

    def _layer(self, entry: Any, sample: Tensor, key: str) -> nn.Module:
        self.built += 1
        if self.built > _MOST_LAYERS:
            raise Refused(f"{key}: the model has more than the limit of {_MOST_LAYERS:,} layers.")
        if isinstance(entry, nn.Module):  # built from a _target_
            return entry
        if not (isinstance(entry, str) or (isinstance(entry, dict) and len(entry) == 1)):
            raise Refused(f"{key}: expected a layer's name, or `Name: {{argument: value}}`, got {entry!r}.")
        ((name, given),) = ({entry: None} if isinstance(entry, str) else entry).items()
        if name == "residual":
            layers, after = self.build(given, sample, f"{key}.residual")
            if after.shape != sample.shape:
                raise Refused(
                    f"{key}: a residual block must keep its shape, but turns {list(sample.shape)} into "
                    f"{list(after.shape)}."
                )
            return Residual(*layers)
        if name == "repeat":
            if not isinstance(given, dict) or given.keys() != {"times", "layers"}:
                raise Refused(f"{key}: expected `repeat: {{times: N, layers: [...]}}`, got {given!r}.")
            repeats = nn.Sequential()
            for _ in range(given["times"]):
                layers, sample = self.build(given["layers"], sample, f"{key}.repeat.layers")
                repeats.append(nn.Sequential(*layers))
            return repeats
        short = str(name).removeprefix("torch.").removeprefix("nn.").removeprefix("functional.").removeprefix("F.")
        if short not in _KNOWN:
            raise Refused(f"{key}: torch has no layer {name!r}. {suggest(short, [*_KNOWN, 'residual', 'repeat'])}")
        kind, named = _KNOWN[short], given if isinstance(given, dict) else {}
        values = [] if given is None or named is given else given if isinstance(given, list) else [given]
        if isinstance(kind, type):
            return kind(**self._arguments(kind, values, named, sample, key))
        return Function(kind, values, named)

    def _arguments(
        self, kind: type, values: list[Any], given: dict[str, Any], sample: Tensor, key: str
    ) -> dict[str, Any]:
        """`values` go, in order, to the arguments that the input does not settle."""
        wanted = arguments_of(kind)
        inferred = {name: sample.shape[axis] for name, axis in _SIZES.items() if name in wanted}
        inferred |= {"batch_first": True} if "batch_first" in wanted else {}
        free = [name for name in wanted if name not in inferred and name != "num_embeddings"]
        if len(values) > len(free):
            raise Refused(f"{key}: give the arguments of {kind.__name__} by name.")
        given = given | dict(zip(free, values, strict=False))
        for name in given.keys() - wanted.keys():
            raise Refused(f"{key}: {kind.__name__} takes no argument {name!r}. {suggest(name, wanted)}")
        # A value may name an inferred size: `groups: in_channels` makes a convolution depthwise.
        given = {name: inferred.get(each, each) if isinstance(each, str) else each for name, each in given.items()}
        return {name: each for name, each in self.offered.items() if name in wanted and each} | inferred | given


def _fitted(layer: nn.Module, sample: Tensor) -> tuple[nn.Module, Tensor]:
    forward = inspect.signature(layer.forward).parameters.values()
    inputs = sum(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in forward)
    with torch.no_grad():
        output = layer.eval()(*[sample.clone()] * inputs)
    layer.train()
    if inputs == 1 and isinstance(output, Tensor):
        return layer, output
    return OneInOneOut(layer, inputs), output[0] if isinstance(output, tuple) else output
