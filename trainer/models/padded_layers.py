"""Run the layers of `model=sequential` on padded sequences, so that each gives what it would without its padding.

Common layers have a rule that takes the whole batch at once. Any other is run on the samples of each length in turn.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from trainer.models.wrappers import Function, OneInOneOut, Residual

# Layers and functions, in lower case and without underscores, whose output at a step depends on no later step.
_STEPWISE = set(
    "linear bilinear embedding layernorm rmsnorm identity dropout dropout1d alphadropout relu relu6 leakyrelu prelu "
    "elu selu celu gelu silu mish tanh sigmoid softplus softsign hardtanh hardswish hardsigmoid logsigmoid "
    "permute transpose unsqueeze".split()
)
_MISFITS = (RuntimeError, ValueError, IndexError, AssertionError)


@dataclass(frozen=True)
class LengthAxis:
    """What a layer does to the dimension along which samples vary."""

    before: int
    after: int | None  # None if the layer pools it away
    keeps_length: bool
    shortest: int  # input that the layer takes


def trace_lengths(layers: Iterable[nn.Module], short: Tensor, long: Tensor) -> tuple[Tensor, Tensor]:
    """Give each layer its `length_axis`, by passing two inputs that differ in length alone. Returns the outputs."""
    for layer in layers:
        if (before := _differing_axis(short, long)) is None:
            break
        if _is_block(layer):
            short, long = trace_lengths(layer.children(), short, long)
            continue
        shortest, length = _shortest_input(layer, short, before), long.shape[before]
        short, long = layer(short.clone()), layer(long.clone())
        after = _differing_axis(short, long)
        keeps_length = after is not None and long.shape[after] == length
        vars(layer)["length_axis"] = LengthAxis(before, after, keeps_length, shortest)
    return short, long


def run_padded(layers: Iterable[nn.Module], values: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The output of these layers, and each sample's length in it: None once the length has been pooled away."""
    for layer in layers:
        if lengths is None:
            values = layer(values)
        elif isinstance(layer, Residual):
            values = values + run_padded(layer, values, lengths)[0]
        elif isinstance(layer, nn.Sequential) and _is_block(layer):
            values, lengths = run_padded(layer, values, lengths)
        else:
            axis: LengthAxis = vars(layer)["length_axis"]
            values, lengths = _run_layer(layer, axis, values, lengths.clamp(min=axis.shortest))
            lengths = None if axis.after is None else lengths
    return values, lengths


def _run_layer(layer: nn.Module, axis: LengthAxis, values: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    inner: Any = layer.layer if isinstance(layer, OneInOneOut) else layer
    name = _name(inner)
    if name in _STEPWISE or (name in ("mean", "sum", "amax", "select", "squeeze") and axis.keeps_length):
        return layer(values), lengths
    real = torch.arange(values.shape[axis.before], device=values.device) < lengths[:, None]
    shape = [size if dim in (0, axis.before) else 1 for dim, size in enumerate(values.shape)]
    padding = ~real.view(shape)

    if name in ("mean", "sum", "adaptiveavgpool1d") and _pools_all(inner, name, axis, values):
        pooled = layer(values.masked_fill(padding, 0))
        scale = 1 if name == "sum" else (real.shape[1] / lengths).view(-1, *[1] * (pooled.ndim - 1)).to(pooled.dtype)
        return pooled * scale, lengths
    if name in ("amax", "adaptivemaxpool1d") and _pools_all(inner, name, axis, values):
        return layer(values.masked_fill(padding, -torch.inf)), lengths
    if name == "select" and [*inner.values, *inner.arguments.values()] == [axis.before, -1]:
        return values.movedim(axis.before, 1)[torch.arange(len(real), device=real.device), lengths - 1], lengths
    if _slides_along(inner, axis, values):
        fill = -torch.inf if name == "maxpool1d" else 0
        output = layer(values.masked_fill(padding, fill))
        lengths = _lengths_after_sliding(inner, lengths)
        beyond = torch.arange(output.shape[2], device=output.device) >= lengths[:, None]
        return output.masked_fill(beyond[:, None], 0), lengths
    if type(inner) is nn.BatchNorm1d and axis.before == 2:
        steps = values.transpose(1, 2)
        if not inner.training and inner.track_running_stats:
            return layer(values), lengths
        normalised = layer(steps[real])
        return normalised.new_zeros(steps.shape).index_put_((real,), normalised).transpose(1, 2), lengths
    if axis.before == 1 and values.ndim == 3 and (output := _run_sequence_layer(inner, values, real)) is not None:
        return output, lengths
    return _run_each_length(layer, axis, values, lengths)


def _run_sequence_layer(layer: nn.Module, values: Tensor, real: Tensor) -> Tensor | None:
    """The output of a recurrent or attention layer; None for any other."""
    if type(layer) is nn.TransformerEncoderLayer and layer.self_attn.batch_first:
        return layer(values, src_key_padding_mask=~real)
    if type(layer) is nn.MultiheadAttention and layer.batch_first:
        return layer(values, values, values, key_padding_mask=~real, need_weights=False)[0]
    if not (isinstance(layer, nn.RNNBase) and _name(layer) and layer.batch_first):
        return None
    if not layer.bidirectional:
        return layer(values)[0]
    packed = rnn.pack_padded_sequence(values, real.sum(1).cpu(), batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(layer(packed)[0], batch_first=True, total_length=real.shape[1])[0]


def _run_each_length(layer: nn.Module, axis: LengthAxis, values: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    outputs: dict[int, Tensor] = {}
    for length in sorted(set(lengths.tolist())):
        rows = (lengths == length).nonzero()[:, 0]
        output = layer(values[rows].narrow(axis.before, 0, length))
        outputs.update(zip(rows.tolist(), output if axis.after is None else output.movedim(axis.after, 1), strict=True))
    in_order = [outputs[row] for row in range(len(values))]
    if axis.after is None:
        return torch.stack(in_order), lengths
    lengths = torch.tensor([len(output) for output in in_order], device=lengths.device)
    if axis.keeps_length:  # as a residual block and a target for each step need
        in_order.append(in_order[0].new_zeros(values.shape[axis.before], *in_order[0].shape[1:]))
    return rnn.pad_sequence(in_order, batch_first=True)[: len(values)].movedim(1, axis.after), lengths


def _name(layer: nn.Module) -> str:
    """The name of one of torch's layers or functions, as in `_STEPWISE`; empty for the user's own."""
    if isinstance(layer, Function):
        return layer.function.__name__.replace("_", "")
    return type(layer).__name__.lower() if type(layer).__module__.startswith("torch.") else ""


def _pools_all(layer: Any, name: str, axis: LengthAxis, values: Tensor) -> bool:
    """Whether this reduction takes the whole of the length into each of its values."""
    if not name.startswith("adaptive"):
        return axis.after is None and values.is_floating_point()
    size = [*layer.values, *layer.arguments.values()] if isinstance(layer, Function) else [layer.output_size]
    return size == [1] and axis.before == values.ndim - 1


def _slides_along(layer: Any, axis: LengthAxis, values: Tensor) -> bool:
    """Whether this is a convolution or a pooling whose own padding is a constant."""
    if (axis.before, values.ndim) != (2, 3):
        return False
    if type(layer) is nn.Conv1d:
        return layer.padding_mode == "zeros"
    is_pooling = type(layer) is nn.MaxPool1d or (type(layer) is nn.AvgPool1d and layer.count_include_pad)
    return is_pooling and not layer.ceil_mode


def _lengths_after_sliding(layer: Any, lengths: Tensor) -> Tensor:
    if layer.padding == "same":
        return lengths
    padding = 0 if layer.padding == "valid" else layer.padding
    settings = (layer.kernel_size, layer.stride, padding, getattr(layer, "dilation", 1))
    kernel, stride, padding, dilation = (value if isinstance(value, int) else value[0] for value in settings)
    return (lengths + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def _is_block(layer: nn.Module) -> bool:
    return type(layer) in (nn.Sequential, Residual)


def _differing_axis(short: Tensor, long: Tensor) -> int | None:
    return next((dim for dim in range(1, short.ndim) if short.shape[dim] != long.shape[dim]), None)


def _shortest_input(layer: nn.Module, sample: Tensor, axis: int) -> int:
    """A sequence that is shorter than a layer's window keeps some of its padding."""
    for length in range(1, sample.shape[axis]):
        with suppress(*_MISFITS):
            layer(sample.narrow(axis, 0, length).clone())
            return length
    return sample.shape[axis]
