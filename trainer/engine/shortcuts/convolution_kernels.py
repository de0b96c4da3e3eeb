"""Kernels for the convolutions and poolings on which torch's own are slow. cpu_kernels.py registers them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

_LEAST_VALUES = 2**15  # below this, the extra calls cost more than they save
_FEW_CHANNELS = 4
_WIDEST_FAST_FILTER = 3  # for which oneDNN has a kernel for the gradient of a depthwise filter
_CHANNELS_PER_VECTOR = 16

Kernel = Callable[..., Any]


class _Geometry(NamedTuple):
    """The arguments of `aten::convolution` that follow its tensors."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int


def kernels_for(model: nn.Module, precision: str) -> dict[str, Kernel]:
    """By operator, those that this model may need. Any other would only add its checks to each call."""
    kernels: dict[str, Kernel] = {}
    filters = [weight for weight in model.parameters() if weight.ndim in (3, 4)]
    if not all(weight.is_contiguous(memory_format=torch.channels_last) for weight in filters):
        kernels["max_pool2d_with_indices"] = _max_pool
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d):
            channels = layer.out_channels if layer.transposed else layer.in_channels
            may_fold = precision == "fp32" and channels <= _FEW_CHANNELS and min(layer.stride) > 1
            if layer.transposed and may_fold:
                kernels["convolution"] = _convolution
            elif may_fold or (layer.groups > 1 and layer.kernel_size[-1] > _WIDEST_FAST_FILTER):
                kernels["convolution_backward"] = _convolution_backward
    return kernels


def _max_pool(plain: Kernel, keys: Any, images: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    """torch's kernel is vectorised only for channels-last images, which those of a `MaxPool1d` never are."""
    is_large = images.ndim == 4 and images.shape[1] >= _CHANNELS_PER_VECTOR and images.numel() >= _LEAST_VALUES
    if not (is_large and images.is_floating_point() and images.is_contiguous()):
        return plain(keys, images, *window)
    values, indices = plain(keys, _channels_last(images), *window)
    return values.contiguous(), indices.contiguous()


def _convolution(plain: Kernel, keys: Any, images: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """For the last layer of a network that draws images, a transposed convolution to a few channels."""
    geometry = _Geometry(*rest)
    if not (geometry.transposed and _is_worth_folding(images, weight, geometry)):
        return plain(keys, images, weight, bias, *geometry)
    # An empty batch has torch check the arguments, and tells the size of the output.
    size = plain(keys, images[:0], weight, bias, *geometry).shape[2:]
    output = _fold(images, weight, size, geometry)
    if bias is not None:
        output += bias[:, None, None]
    return output if images.is_contiguous() and weight.is_contiguous() else _channels_last(output)


def _convolution_backward(
    plain: Kernel, keys: Any, gradient: Tensor, images: Tensor, weight: Tensor, bias_shape: Any, *rest: Any
) -> tuple[Tensor | None, ...]:
    """The gradients of the input, the weight and the bias, as far as the last argument asks for each."""
    geometry = _Geometry(*rest[:-1])
    wants_input, wants_weight, wants_bias = rest[-1]
    folds = wants_input and not geometry.transposed and _is_worth_folding(gradient, weight, geometry)
    is_in_strips = wants_weight and _is_wide_and_depthwise(images, weight, geometry)
    # For the sake of the bias's gradient, oneDNN would work out the weight's too.
    left_to_torch = [wants_input and not folds, wants_weight and not is_in_strips, wants_bias and not is_in_strips]
    input_gradient = weight_gradient = bias_gradient = None
    if any(left_to_torch):
        gradients = plain(keys, gradient, images, weight, bias_shape, *geometry, left_to_torch)
        input_gradient, weight_gradient, bias_gradient = gradients
    if folds:
        input_gradient = _fold(gradient, weight, images.shape[2:], geometry)
    if is_in_strips:
        weight_gradient = _depthwise_weight_gradient(gradient, images, weight, geometry)
        bias_gradient = gradient.sum([0, *range(2, gradient.ndim)]) if wants_bias else None
    return input_gradient, weight_gradient, bias_gradient


def _is_worth_folding(features: Tensor, weight: Tensor, geometry: _Geometry) -> bool:
    """oneDNN pads the channels that it writes to a whole vector, so with few of them most of its work is wasted."""
    is_2d = features.ndim == 4 and len(geometry.stride) == len(geometry.padding) == len(geometry.dilation) == 2
    if not is_2d or weight.shape[1] > _FEW_CHANNELS or geometry.groups != 1:
        return False
    is_fp32 = features.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    # `col2im` cannot take an output that has room for one more patch than there is.
    is_foldable = min(geometry.stride) > max(1, *geometry.output_padding)
    return is_fp32 and is_foldable and features.numel() >= _LEAST_VALUES


def _fold(features: Tensor, weight: Tensor, size: torch.Size, geometry: _Geometry) -> Tensor:
    """A transposed convolution: a product gives each position's patch, and the patches are added where they overlap."""
    patches = weight.flatten(1).t().expand(len(features), -1, -1).bmm(features.flatten(2))
    return torch.ops.aten.col2im(patches, size, weight.shape[2:], geometry.dilation, geometry.padding, geometry.stride)


def _is_wide_and_depthwise(images: Tensor, weight: Tensor, geometry: _Geometry) -> bool:
    is_depthwise = not geometry.transposed and 1 < geometry.groups == images.shape[1] == len(weight)
    if not is_depthwise or weight.shape[-1] <= _WIDEST_FAST_FILTER or images.numel() < _LEAST_VALUES:
        return False
    is_plain = max(geometry.dilation) == 1 and max(geometry.stride) <= _WIDEST_FAST_FILTER
    return is_plain and images.ndim in (3, 4) and images.dtype in (torch.float32, torch.bfloat16)


def _depthwise_weight_gradient(gradient: Tensor, images: Tensor, weight: Tensor, geometry: _Geometry) -> Tensor:
    """A few columns of the filter at a time, each as the filter of a convolution over a shifted input."""
    if images.ndim == 3:  # a sequence is an image of one row
        as_row = geometry._replace(stride=[1, *geometry.stride], padding=[0, *geometry.padding])
        return _depthwise_weight_gradient(gradient[:, :, None], images[:, :, None], weight[:, :, None], as_row)[:, :, 0]
    channels, _, height, width = weight.shape
    above, beside = geometry.padding[0], geometry.padding[-1]
    # The last strip may reach past the filter's edge.
    padded = functional.pad(_channels_last(images), (beside, beside + -width % _WIDEST_FAST_FILTER, above, above))
    gradient = _channels_last(gradient)
    seen = (gradient.shape[3] - 1) * geometry.stride[-1] + _WIDEST_FAST_FILTER
    shape = (channels, 1, height, _WIDEST_FAST_FILTER)
    strips = []
    for column in range(0, width, _WIDEST_FAST_FILTER):
        shifted = _channels_last(padded[..., column : column + seen])
        strips.append(conv2d_weight(shifted, shape, gradient, geometry.stride, groups=channels))
    return torch.cat(strips, dim=3)[..., :width]


def _channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)
