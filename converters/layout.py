"""Reshaping, slicing and joining. Most take their sizes from the shape that eager gives the result."""

from __future__ import annotations

import math
from typing import Any, Sequence

from torch2trt._ir.ops import PIXEL_SHUFFLE, PIXEL_UNSHUFFLE

from ._vocabulary import Dim, Net, Refused, Tensor, aten, axis_of, converter, fixed, larger, smaller, taken, with_item


@converter(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)
def reshape(net: Net, x: Tensor, size_or_dim: Any) -> Tensor:
    return net.reshape(x, net.result_shape)


@converter(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(net: Net, x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    for length in (x.shape[axis] for axis in dims if x.ndim):
        low, high = net.extremes(length)
        if low <= 1 < high:
            raise Refused(f"it drops an axis only when {length} is 1", "Name the axes to drop, as in squeeze(-1).")
    return net.reshape(x, net.result_shape)


@converter(aten.permute.default)
def permute(net: Net, x: Tensor, dims: Sequence[int]) -> Tensor:
    return net.permute(x, [axis_of(x, dim) for dim in dims])


@converter(aten.transpose.int, aten.t.default)
def transpose(net: Net, x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    return net.transpose(x, axis_of(x, dim0), axis_of(x, dim1))


@converter(aten.expand.default)
def expand(net: Net, x: Tensor, size: Sequence[Dim], implicit: bool = False) -> Tensor:
    return net.expand(x, net.result_shape)


@converter(PIXEL_SHUFFLE)
def pixel_shuffle(net: Net, x: Tensor, factor: int) -> Tensor:
    planes = math.prod(net.result_shape[:-2])
    blocks = net.reshape(x, [planes, factor, factor, *x.shape[-2:]])
    return net.reshape(net.permute(blocks, [0, 3, 1, 4, 2]), net.result_shape)


@converter(PIXEL_UNSHUFFLE)
def pixel_unshuffle(net: Net, x: Tensor, factor: int) -> Tensor:
    height, width = net.result_shape[-2:]
    blocks = net.reshape(x, [math.prod(x.shape[:-2]), height, factor, width, factor])
    return net.reshape(net.permute(blocks, [0, 2, 4, 1, 3]), net.result_shape)


def _position(net: Net, index: Dim, length: Dim) -> Dim:
    """An index as Python reads it: from the end if negative, and clamped."""
    low, high = net.extremes(index)
    if low < 0 <= high:
        raise Refused(f"the index {index} changes sign within the shape range")
    if index == 0:
        return 0
    if isinstance(index, int) and abs(index) >= net.extremes(length)[1]:
        return length if index > 0 else 0
    if isinstance(index, int) and isinstance(length, int):
        return index % length
    return larger(length + index, 0) if high < 0 else smaller(index, length)


@converter(aten.slice.Tensor)
def slice_(
    net: Net, x: Tensor, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> Tensor:
    axis = axis_of(x, dim)
    return net.narrow(x, axis, _position(net, start or 0, x.shape[axis]), net.result_shape[axis], fixed(step, "step"))


@converter(aten.select.int)
def select(net: Net, x: Tensor, dim: int, index: Dim) -> Tensor:
    axis = axis_of(x, dim)
    return net.reshape(net.narrow(x, axis, _position(net, index, x.shape[axis]), 1), net.result_shape)


@converter(aten.split.Tensor, aten.split_with_sizes.default)
def split(net: Net, x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    axis, parts = axis_of(x, dim), []
    start: Dim = 0
    for result in net.node.outputs:
        parts.append(net.narrow(x, axis, start, result.shape[axis]))
        start = start + result.shape[axis]
    return parts


@converter(aten.unbind.int)
def unbind(net: Net, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [select(net, x, dim, index) for index in range(len(net.node.outputs))]


@converter(aten.cat.default)
def cat(net: Net, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [net.cast(x, net.result_dtype) for x in tensors if 0 not in x.shape]
    return net.concat(parts, axis_of(parts[0], dim))


@converter(aten.stack.default)
def stack(net: Net, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    axis = dim % len(net.result_shape)
    return cat(net, [net.reshape(x, with_item(net.result_shape, axis, 1)) for x in tensors], axis)


@converter(aten.slice_scatter.default)
def slice_scatter(
    net: Net, x: Tensor, source: Tensor, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> Tensor:
    axis, source = axis_of(x, dim), net.cast(source, x.dtype)
    if source.shape[axis] == 0:
        return x
    if source.shape[axis] == x.shape[axis]:
        return source
    first = _position(net, start or 0, x.shape[axis])
    if step != 1:
        return _interleaved(net, x, source, axis, first, fixed(step, "step"))
    rest = first + source.shape[axis]
    spans = (0, first), (rest, x.shape[axis] - rest)
    before, after = ([net.narrow(x, axis, at, n)] if net.extremes(n)[1] else [] for at, n in spans)
    return net.concat([*before, source, *after], axis)


def _interleaved(net: Net, x: Tensor, source: Tensor, axis: int, first: Dim, step: int) -> Tensor:
    offsets = net.sub(net.positions(x.shape[axis]), first)
    places = net.clip(net.quotient(offsets, step), 0, source.shape[axis] - 1)
    is_written = net.along(net.eq(net.mul(places, step), offsets), axis, x.ndim)
    if not net.extremes(source.shape[axis])[0]:  # an empty source has no place to read, so x stands behind it
        is_written = net.all_of([is_written, net.along(net.gt(places, -1), axis, x.ndim)])
        source, places = net.concat([source, x], axis), net.maximum(places, 0)
    return net.where(is_written, taken(net, source, axis, places), x)


@converter(aten.select_scatter.default)
def select_scatter(net: Net, x: Tensor, source: Tensor, dim: int, index: Dim) -> Tensor:
    return slice_scatter(net, x, net.reshape(source, with_item(x.shape, axis_of(x, dim), 1)), dim, index)
