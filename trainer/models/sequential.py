"""`model=sequential`: layers that the config lists, sized by passing a sample through them."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.errors import Refused, suggest
from trainer.models.padded_layers import run_padded, trace_lengths
from trainer.models.wrappers import Function, OneInOneOut, Residual, arguments_of
from trainer.schema import Schema

# Arguments that a layer's input settles, each with the dimension that gives it.
_BY_LAST = "in_features in1_features in2_features input_size embed_dim d_model normalized_shape".split()
_SIZES = dict.fromkeys(_BY_LAST, -1) | dict.fromkeys(("in_channels", "num_features", "num_channels"), 1)
_OUTPUTS = ("out_features", "out_channels")
_SHAPING = ("mean", "sum", "amax", "select", "permute", "transpose", "flatten", "unflatten", "squeeze", "unsqueeze")
_FUNCTIONS = {
    name: function
    for name, function in vars(functional).items()
    if name.islower() and name[0] != "_" and inspect.isroutine(function)
    if "torch_function" not in name and name != "boolean_dispatch"
}
_CLASSES = {name: kind for name, kind in vars(nn).items() if isinstance(kind, type) and issubclass(kind, nn.Module)}
_KNOWN: dict[str, Any] = {**{name: getattr(torch, name) for name in _SHAPING}, **_FUNCTIONS, **_CLASSES}
_SAMPLE_LENGTH = 16  # where lengths vary
_MOST_LAYERS = 10_000


class Sequential(nn.Sequential):
    """Layers named in the config. A sample is passed through them as they are built, to give each its size."""

    def __init__(self, schema: Schema, layers: list[Any], out_features: int | None = None) -> None:
        field = schema.input
        sample = torch.zeros(2, *(size or _SAMPLE_LENGTH for size in field.shape), dtype=getattr(torch, field.dtype))
        built, _ = _Builder(field.vocab_size, out_features).build(layers, sample, "model.layers")
        super().__init__(*built)
        if field.has_mask:
            try:
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    trace_lengths(self.eval(), sample, torch.cat([sample] * 4, dim=1))
            except (RuntimeError, ValueError, AssertionError) as error:
                advice = "Pool over the length first, as `mean: 1` does."
                raise Refused(
                    f"model.layers take one length only, but the input is {field}. {advice}\n{error}"
                ) from None
            self.train()

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is true at the real steps of padded sequences."""
        return super().forward(inputs) if mask is None else run_padded(self, inputs, mask.sum(1))[0]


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
        kind = _KNOWN[short]
        values, named = _positional_and_named(given)
        if isinstance(kind, type):
            return kind(**self._arguments(kind, values, named, sample, key))
        return Function(kind, values, named)

    def _arguments(
        self, kind: type, values: list[Any], given: dict[str, Any], sample: Tensor, key: str
    ) -> dict[str, Any]:
        """The arguments to build a layer with. `values` go, in order, to those that the input does not settle."""
        wanted = arguments_of(kind)
        inferred = {name: sample.shape[axis] for name, axis in _SIZES.items() if name in wanted}
        inferred |= {"batch_first": True} if "batch_first" in wanted else {}
        free = [name for name in wanted if name not in inferred and name != "num_embeddings"]
        if len(values) > len(free):
            raise Refused(f"{key}: give the arguments of {kind.__name__} by name.")
        given = given | dict(zip(free, values, strict=False))
        if unknown := [name for name in given if name not in wanted]:
            raise Refused(f"{key}: {kind.__name__} takes no argument {unknown[0]!r}. {suggest(unknown[0], wanted)}")
        # A value may name an inferred size: `groups: in_channels` makes a convolution depthwise.
        given |= {
            name: inferred[value] for name, value in given.items() if isinstance(value, str) and value in inferred
        }
        from_the_data = {name: size for name, size in self.offered.items() if name in wanted and size}
        return from_the_data | inferred | given


def _positional_and_named(given: Any) -> tuple[list[Any], dict[str, Any]]:
    """What follows a layer's name: nothing, one value, a list of them, or a mapping."""
    if isinstance(given, dict):
        return [], given
    if isinstance(given, list):
        return given, {}
    return [] if given is None else [given], {}


def _fitted(layer: nn.Module, sample: Tensor) -> tuple[nn.Module, Tensor]:
    """The layer, wrapped if it takes or gives several tensors, and its output for the sample."""
    parameters = inspect.signature(layer.forward).parameters.values()
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    inputs = sum(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in required)
    with torch.no_grad():
        output = layer.eval()(*[sample.clone()] * inputs)
    layer.train()
    if inputs == 1 and isinstance(output, Tensor):
        return layer, output
    return OneInOneOut(layer, inputs), output[0] if isinstance(output, tuple) else output
