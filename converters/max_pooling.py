"""Max pooling with eager's indices, and unpooling. The pooling layer serves where only values are wanted."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any, Sequence

import torch

from torch2trt._ir.ops import ADAPTIVE_MAX_POOL

from ._vocabulary import Dim, Net, Tensor, aten, converter, windows_of
from .non_finite import max_pooled
from .pooling import pool, require_floats
from .selection.argmax import best_of
from .windows import adaptive_windows, sliding_pixels


@converter(aten.max_pool2d_with_indices.default, rank=2)
@converter(aten.max_pool3d_with_indices.default, rank=3)
def max_pool(
    net: Net,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
    *,
    rank: int,
) -> Sequence[Tensor | None]:
    windows = windows_of(rank, kernel_size, dilation, padding, stride or kernel_size)
    if set(dilation) == {1} and not net.is_used(1):
        return max_pooled(net, x, lambda y: pool(net, "MAX", y, windows, ceil_mode)), None
    axes = zip(x.shape[-rank:], net.result_shape[-rank:], windows)
    return _best_in_windows(net, x, [[sliding_pixels(net, *axis)] for axis in axes])


@converter(ADAPTIVE_MAX_POOL, aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(net: Net, x: Tensor, output_size: Sequence[Dim]) -> list[Tensor]:
    pairs = zip(x.shape[-len(output_size) :], output_size)
    rounds_by_axis = [adaptive_windows(net, source, target)[0] for source, target in pairs]
    return _best_in_windows(net, x, [[each.pixels for each in rounds] for rounds in rounds_by_axis])


def _best_in_windows(net: Net, x: Tensor, rounds_by_axis: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Eager scans a window row by row, and keeps the last NaN or else the first maximum. So does going axis by axis."""
    require_floats(x)
    rank = len(rounds_by_axis)
    planes, spatial = math.prod(x.shape[:-rank]), x.shape[-rank:]
    values, index = net.reshape(x, [planes, *spatial]), None
    for axis, rounds in reversed(list(enumerate(rounds_by_axis, 1))):
        for pixels in rounds:
            taps = net.take(values, axis, pixels)
            parts = [] if index is None else [net.take(index, axis, pixels)]
            if pixels is rounds[0]:
                parts.append(net.along(net.mul(pixels, math.prod(spatial[axis:])), axis, taps.ndim))
            labels = net.as_indices(reduce(net.add, parts), math.prod(spatial))
            best = best_of(net, taps, labels, axis, largest=True, takes_last_nan=True)
            values, index = (net.reshape(y, [*y.shape[:axis], *y.shape[axis + 1 :]]) for y in best)
    assert index is not None
    flat_index = net.reshape(index, [planes, math.prod(net.result_shape[-rank:])])
    values = net.gather(net.reshape(x, [planes, math.prod(spatial)]), 1, flat_index)  # for the sign of a 0
    return [net.reshape(values, net.result_shape), net.cast(net.reshape(index, net.result_shape), torch.int64)]


@converter(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(net: Net, x: Tensor, indices: Tensor, output_size: Sequence[Dim], *stride_and_padding: Any) -> Tensor:
    rank = len(output_size)
    planes, area = math.prod(x.shape[:-rank]), math.prod(output_size)
    flat = [planes, math.prod(x.shape[-rank:])]
    index = net.reshape(net.checked_indices(indices, area), flat)
    zeros = net.expand(net.cast(0, x.dtype), [planes, area])
    return net.reshape(net.scatter(zeros, 1, index, net.reshape(x, flat)), net.result_shape)
