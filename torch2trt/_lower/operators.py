"""The vocabulary for TensorRT's layers that have attributes, such as convolutions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, Sequence

import torch

from .. import _trt
from .._ir.sizes import Dim
from .layers import Layers, Tensor
from .shaping import dynamic_shape, extremes, reshape, with_item, with_rank


class Window(NamedTuple):
    """How a convolution or a pooling slides along one axis."""

    size: Dim
    dilation: int = 1
    padding: int = 0
    stride: int = 1

    def how_many(self, length: Dim) -> Dim:
        return (length + 2 * self.padding - (self.size - 1) * self.dilation - 1) // self.stride + 1


@dataclass(frozen=True)
class ResizeForm:
    """The settings of an IResizeLayer, under TensorRT's names."""

    mode: str
    coordinates: str
    rounding: str = "FLOOR"
    cubic_coefficient: float = -0.75
    excludes_outside: bool = False


def activation(layers: Layers, kind: str, x: Tensor, alpha: float | None = None, beta: float | None = None) -> Tensor:
    if not x.ndim:
        return reshape(layers, activation(layers, kind, with_rank(layers, x, 1), alpha, beta), ())
    layer = layers.network.add_activation(layers.handle(x), getattr(layers.trt.ActivationType, kind))
    if alpha is not None:
        layer.alpha = alpha
    if beta is not None:
        layer.beta = beta
    return layers.result(layer, x.dtype, shape=x.shape)


def prelu(layers: Layers, x: Tensor, slopes: Tensor) -> Tensor:
    layer = layers.network.add_parametric_relu(layers.handle(x), layers.handle(with_rank(layers, slopes, x.ndim)))
    return layers.result(layer, x.dtype, shape=x.shape)


def softmax(layers: Layers, x: Tensor, axis: int) -> Tensor:
    layer = layers.network.add_softmax(layers.handle(x))
    layer.axes = 1 << axis
    return layers.result(layer, x.dtype, shape=x.shape)


def matmul(layers: Layers, a: Tensor, b: Tensor, steps: torch.Tensor | None = None) -> Tensor:
    """With `steps`, here as in a convolution, the weights are INT8, and each output channel has one of those."""
    plain = layers.trt.MatrixOperation.NONE
    if steps is not None:
        b = quantized(layers, b, steps, b.ndim - 1)
    elif layers.multiplies_in_bfloat16 and a.dtype == torch.float32:
        a, b = (_retyped(layers, x, torch.bfloat16) for x in (a, b))
        return _retyped(layers, matmul(layers, a, b), torch.float32)
    layer = layers.network.add_matrix_multiply(layers.handle(a), plain, layers.handle(b), plain)
    is_plain = a.shape[:-2] == b.shape[:-2]
    return layers.result(layer, a.dtype, shape=[*a.shape[:-1], b.shape[-1]] if is_plain else None)


def convolve(
    layers: Layers,
    x: Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    windows: Sequence[Window],
    groups: int,
    steps: torch.Tensor | None = None,
) -> Tensor:
    size, dilation, padding, stride = zip(*windows)
    dtype, computed = x.dtype, _quantized_weights(layers, weight, steps, x.dtype, 0)
    if layers.multiplies_in_bfloat16 and not computed:  # NumPy has no such weights, so the builder casts constants
        operands = [x, *(layers.constant(each.float()) for each in (weight, bias) if each is not None)]
        x, *computed = (_retyped(layers, operand, torch.bfloat16) for operand in operands)
    weights = [layers.weights(None if n < len(computed) else each, x.dtype) for n, each in enumerate((weight, bias))]
    layer = layers.network.add_convolution_nd(layers.handle(x), len(weight), size, *weights)
    for place, operand in enumerate(computed, 1):
        layer.set_input(place, operand.handle)
    layer.stride_nd, layer.padding_nd, layer.dilation_nd, layer.num_groups = stride, padding, dilation, groups
    y = layers.result(layer, x.dtype, shape=[x.shape[0], len(weight), *map(Window.how_many, windows, x.shape[2:])])
    return y if x.dtype == dtype else _retyped(layers, y, dtype)


def _retyped(layers: Layers, x: Tensor, dtype: torch.dtype) -> Tensor:
    return Tensor(dtype, x.shape, layers.convert(layers.handle(x), dtype))


def deconvolve(
    layers: Layers,
    x: Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    windows: Sequence[Window],
    groups: int,
    crops: Sequence[int],
    steps: torch.Tensor | None = None,
) -> Tensor:
    """The windows' padding is taken off the start of the result, and `crops` off its end."""
    size, dilation, padding, stride = zip(*windows)
    computed = _quantized_weights(layers, weight, steps, x.dtype, 1)
    weights = layers.weights(None if computed else weight, x.dtype), layers.weights(bias, x.dtype)
    layer = layers.network.add_deconvolution_nd(layers.handle(x), weight.shape[1] * groups, size, *weights)
    for kernel in computed:
        layer.set_input(1, kernel.handle)
    layer.stride_nd, layer.dilation_nd, layer.num_groups = stride, dilation, groups
    layer.pre_padding, layer.post_padding = padding, tuple(crops)
    return layers.result(layer, x.dtype)


def pool(
    layers: Layers,
    kind: str,
    x: Tensor,
    windows: Sequence[Window],
    ceil_mode: bool = False,
    counts_padding: bool = False,
) -> Tensor:
    """The layer has no dilation."""
    size, _, before, stride = zip(*windows)
    # stride - 1 more padding rounds up, but eager drops a last window that would hold only padding.
    after = [min(amount + step - 1, n - 1) for amount, step, n in zip(before, stride, size)] if ceil_mode else before
    layer = layers.network.add_pooling_nd(layers.handle(x), getattr(layers.trt.PoolingType, kind), size)
    layer.stride_nd, layer.pre_padding, layer.post_padding = stride, before, tuple(after)
    layer.average_count_excludes_padding = not counts_padding
    return layers.result(layer, x.dtype)


def resize(
    layers: Layers, x: Tensor, shape: Sequence[Dim], form: ResizeForm, scales: Sequence[int] | None = None
) -> Tensor:
    """One IResizeLayer. Only whole `scales` may stand for the shape: float32 rounds the others unlike torch."""
    computed = None if scales else dynamic_shape(layers, shape)
    layer = layers.network.add_resize(layers.handle(x))
    if scales:
        layer.scales = [float(scale) for scale in scales]
    elif computed is None:
        layer.shape = tuple(shape)
    else:
        layer.set_input(1, computed)
    layer.resize_mode = getattr(layers.trt.InterpolationMode, form.mode)
    layer.coordinate_transformation = getattr(layers.trt.ResizeCoordinateTransformation, form.coordinates)
    layer.nearest_rounding = getattr(layers.trt.ResizeRoundMode, form.rounding)
    layer.cubic_coeff, layer.exclude_outside = form.cubic_coefficient, int(form.excludes_outside)
    # For a single pixel with aligned corners the formula would divide by zero; torch takes the first.
    selector = layers.trt.ResizeSelector
    layer.selector_for_single_pixel = selector.UPPER if form.coordinates == "ALIGN_CORNERS" else selector.FORMULA
    return layers.result(layer, x.dtype, shape=shape)


def topk(layers: Layers, x: Tensor, k: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """One ITopKLayer, with int32 indices. It can be trusted only with finite, normal numbers."""
    operation = layers.trt.TopKOperation.MAX if largest else layers.trt.TopKOperation.MIN
    layer = layers.network.add_topk(layers.handle(x), operation, k, 1 << axis)
    values = layers.with_shape(layers.result(layer, x.dtype), with_item(x.shape, axis, k))
    limit = extremes(layers, x.shape[axis])[1]
    return values, replace(values, dtype=torch.int32, handle=layer.get_output(1), limit=limit)


def quantized(layers: Layers, x: Tensor, steps: torch.Tensor, axis: int = 0) -> Tensor:
    """Q/DQ layers, with one step, or one for each place along `axis`."""
    scales = layers.constant(steps.clamp(min=torch.finfo(x.dtype).tiny).to(x.dtype))
    handle = layers.handle(x)
    for add, dtype in ((layers.network.add_quantize, torch.int8), (layers.network.add_dequantize, x.dtype)):
        layer = add(handle, layers.handle(scales), *[_trt.to_trt_dtype(dtype)] * _trt.has_strong_typing())
        layer.axis = axis
        layers.finish(layer)
        handle = layer.get_output(0)
    return layers.with_shape(Tensor(x.dtype, (), handle), x.shape)


def _quantized_weights(
    layers: Layers, weight: torch.Tensor, steps: torch.Tensor | None, dtype: torch.dtype, axis: int
) -> list[Tensor]:
    return [] if steps is None else [quantized(layers, layers.constant(weight.to(dtype)), steps, axis)]
