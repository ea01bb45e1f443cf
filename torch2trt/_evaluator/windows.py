"""Layers that slide a window over the pixels."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .table import computes, read_weights


def _padded(layer: Any, x: Tensor, value: float) -> Tensor:
    if layer.padding_mode.name != "EXPLICIT_ROUND_DOWN":
        raise NotImplementedError("the reference evaluator has only explicit padding that rounds down")
    pairs = list(zip(layer.pre_padding, layer.post_padding))
    return F.pad(x, [amount for pair in reversed(pairs) for amount in pair], value=value)


def _kernel_and_bias(layer: Any, kernel: Tensor | None = None, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return read_weights(layer.kernel) if kernel is None else kernel, read_weights(layer.bias) if bias is None else bias


@computes("CONVOLUTION")
def convolution(layer: Any, x: Tensor, *computed: Tensor | None) -> Any:
    window, (kernel, bias) = tuple(layer.kernel_size_nd), _kernel_and_bias(layer, *computed)
    kernel = kernel.reshape(layer.num_output_maps, -1, *window)
    convolve = F.conv2d if len(window) == 2 else F.conv3d
    stride, dilation = tuple(layer.stride_nd), tuple(layer.dilation_nd)
    return convolve(_padded(layer, x, 0.0), kernel, bias if len(bias) else None, stride, 0, dilation, layer.num_groups)


@computes("DECONVOLUTION")
def deconvolution(layer: Any, x: Tensor, *computed: Tensor | None) -> Any:
    if layer.padding_mode.name != "EXPLICIT_ROUND_DOWN":
        raise NotImplementedError("the reference evaluator has only deconvolutions with explicit padding")
    window, (kernel, bias) = tuple(layer.kernel_size_nd), _kernel_and_bias(layer, *computed)
    kernel = kernel.reshape(x.shape[1], -1, *window)
    spread = F.conv_transpose2d if len(window) == 2 else F.conv_transpose3d
    stride, dilation = tuple(layer.stride_nd), tuple(layer.dilation_nd)
    y = spread(x, kernel, bias if len(bias) else None, stride, 0, 0, layer.num_groups, dilation)
    for axis, (before, after) in enumerate(zip(layer.pre_padding, layer.post_padding), 2):
        y = y.narrow(axis, before, y.shape[axis] - before - after)
    return y


@computes("POOLING")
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
