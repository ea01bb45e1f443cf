"""Convolutions, plain and transposed."""

from __future__ import annotations

import math
from functools import partial
from typing import Sequence

import torch

from ._vocabulary import Net, Precision, Refused, Tensor, Window, aten, converter, fixed, per_axis
from .non_finite import weighted_sums
from .padding import padded_along
from .patches import as_patches, from_patches


@converter(aten.convolution.default, precision=Precision.HALF)
def convolution(
    net: Net,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    if not x.dtype.is_floating_point:
        raise Refused("only floats can be convolved")
    rank, groups = x.ndim - 2, fixed(groups, "number of groups")
    settings = (per_axis(values, rank, "geometry") for values in (dilation, padding, stride))
    windows = list(map(Window, weight.shape[2:], *settings))
    # The builder has no kernel for a transposed convolution that is both strided and dilated.
    if weight.constant is None or (transposed and any(window.dilation > 1 for window in windows)):
        y = (_spread_by_products if transposed else _gathered_by_products)(net, x, weight, windows, groups)
    else:
        extras = per_axis(output_padding, rank, "geometry") if transposed else None
        layer = partial(_by_the_layer, net, windows, extras, groups)
        y = weighted_sums(net, x, weight, bias, layer)
        bias = bias if bias and bias.constant is None else None
    return net.add(y, net.along(bias, 1, y.ndim)) if bias else y


def _by_the_layer(
    net: Net,
    windows: list[Window],
    extras: list[int] | None,
    groups: int,
    x: Tensor,
    weight: Tensor,
    shift: Tensor | None,
) -> Tensor:
    """`extras` are the output padding, or None unless it is transposed. A `shift` that is computed is left out."""
    kernel, bias = weight.constant, shift.constant if shift else None
    assert kernel is not None
    if len(windows) == 1:  # the layer has two or three spatial axes
        x, kernel, windows = net.reshape(x, [*x.shape, 1]), kernel.unsqueeze(-1), [*windows, Window(1)]
    if extras is None:
        y = net.convolve(x, kernel, bias, windows, groups, net.node.weight_steps)
    else:
        crops = []
        for axis, (window, extra) in enumerate(zip(windows, [*extras, 0]), 2):
            # The layer can only crop, so a result that must grow gets more zeros to spread.
            zeros = max(math.ceil((extra - window.padding) / window.stride), 0)
            x = padded_along(net, x, axis, 0, zeros)
            crops.append(window.padding - extra + zeros * window.stride)
        y = net.deconvolve(x, kernel, bias, windows, groups, crops, net.node.weight_steps)
    return y if y.ndim == len(net.result_shape) else net.reshape(y, net.result_shape)


def _gathered_by_products(net: Net, x: Tensor, weight: Tensor, windows: list[Window], groups: int) -> Tensor:
    """TensorRT 8's layers take only constant weights."""
    depth = math.prod(weight.shape[1:])
    patches = as_patches(net, net.reshape(x, [x.shape[0] * x.shape[1], *x.shape[2:]]), windows)
    columns = net.reshape(patches, [x.shape[0], groups, depth, patches.shape[2]])
    rows = net.reshape(weight, [1, groups, weight.shape[0] // groups, depth])
    return net.reshape(net.matmul(rows, columns), net.result_shape)


def _spread_by_products(net: Net, x: Tensor, weight: Tensor, windows: list[Window], groups: int) -> Tensor:
    net.multiplies_in_bfloat16 = False  # the patches are only parts of sums, which may cancel
    depth = x.shape[1] // groups
    rows = net.transpose(net.reshape(weight, [1, groups, depth, math.prod(weight.shape[1:])]), 2, 3)
    patches = net.matmul(rows, net.reshape(x, [x.shape[0], groups, depth, math.prod(x.shape[2:])]))
    patches = net.reshape(patches, [math.prod(net.result_shape[:2]), *weight.shape[2:], *x.shape[2:]])
    total = from_patches(net, net.cast(patches, torch.float32), windows, net.result_shape[2:])
    return net.cast(net.reshape(total, net.result_shape), x.dtype)
