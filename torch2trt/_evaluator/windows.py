"""Layers that read a neighbourhood of each pixel."""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .table import computes, read_weights

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "FLOOR": torch.floor,
    "CEIL": torch.ceil,
    "HALF_UP": lambda at: (at + 0.5).floor(),
    "HALF_DOWN": lambda at: (at - 0.5).ceil(),
}


def _padded(layer: Any, x: Tensor, value: float) -> Tensor:
    if layer.padding_mode.name != "EXPLICIT_ROUND_DOWN":
        raise NotImplementedError("the reference evaluator has only explicit padding that rounds down")
    pairs = list(zip(layer.pre_padding, layer.post_padding))
    return F.pad(x, [amount for pair in reversed(pairs) for amount in pair], value=value)


@computes("CONVOLUTION", "IConvolutionLayer")
def convolution(layer: Any, x: Tensor, *dynamic_weights: Tensor) -> Any:
    if dynamic_weights:
        raise NotImplementedError("the reference evaluator has only convolutions with constant weights")
    window = tuple(layer.kernel_size_nd)
    kernel, bias = read_weights(layer.kernel).reshape(layer.num_output_maps, -1, *window), read_weights(layer.bias)
    convolve = F.conv2d if len(window) == 2 else F.conv3d
    stride, dilation = tuple(layer.stride_nd), tuple(layer.dilation_nd)
    return convolve(_padded(layer, x, 0.0), kernel, bias if len(bias) else None, stride, 0, dilation, layer.num_groups)


@computes("POOLING", "IPoolingLayer")
def pooling(layer: Any, x: Tensor) -> Tensor:
    window = tuple(layer.window_size_nd)
    inner = list(range(-len(window), 0))

    def windows(tensor: Tensor, padding: float) -> Tensor:
        tensor = _padded(layer, tensor, padding)
        for axis, (size, stride) in enumerate(zip(window, layer.stride_nd), x.ndim - len(window)):
            tensor = tensor.unfold(axis, size, stride)
        return tensor

    if layer.type.name == "MAX":
        lowest = torch.finfo(x.dtype).min  # where the search starts, so NaN and -inf never come out
        return windows(torch.fmax(x, x.new_tensor(lowest)), lowest).amax(inner)
    if layer.type.name != "AVERAGE":
        raise NotImplementedError("the reference evaluator has only max and average pooling")
    counts = windows(torch.ones_like(x), 0.0 if layer.average_count_excludes_padding else 1.0).sum(inner)
    return windows(x, 0.0).sum(inner) / counts


@computes("RESIZE", "IResizeLayer")
def resize(layer: Any, x: Tensor, shape: Tensor | None = None) -> Tensor:
    if layer.resize_mode.name not in ("NEAREST", "LINEAR"):
        raise NotImplementedError("the reference evaluator has only nearest and linear resizing")
    if shape is not None:
        lengths = shape.tolist()
    elif scales := list(layer.scales):
        lengths = (torch.tensor(x.shape) * torch.tensor(scales)).floor().long().tolist()
    else:
        lengths = list(layer.shape)
    for axis in reversed(range(x.ndim)):
        if lengths[axis] != x.shape[axis]:
            x = _resize_axis(layer, x, axis, lengths[axis])
    return x


def _resize_axis(layer: Any, x: Tensor, axis: int, length: int) -> Tensor:
    last = x.shape[axis] - 1
    at = _source_coordinates(layer, x.shape[axis], length)
    if layer.resize_mode.name == "NEAREST":
        return x.index_select(axis, _ROUNDINGS[layer.nearest_rounding.name](at).clamp(0, last).long())
    at = at.clamp(0, last)
    weight = at.frac().reshape([-1] + [1] * (x.ndim - axis - 1))
    before, after = (x.index_select(axis, (at.long() + offset).clamp(max=last)) for offset in (0, 1))
    return before * (1 - weight) + after * weight


def _source_coordinates(layer: Any, source: int, length: int) -> Tensor:
    """The precision is not specified. TensorRT 8.5 has a float32 step, and rounds once per coordinate."""
    index, rule = torch.arange(length, dtype=torch.float64), layer.coordinate_transformation.name
    if length == 1 and (rule == "ALIGN_CORNERS" or layer.selector_for_single_pixel.name == "UPPER"):
        return index.float()
    step = torch.tensor((source - 1) / (length - 1) if rule == "ALIGN_CORNERS" else source / length).float().double()
    return ((index + 0.5) * step - 0.5 if rule == "HALF_PIXEL" else index * step).float()
