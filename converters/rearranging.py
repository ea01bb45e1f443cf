"""Flips, rolls, repeats, diagonals and strided windows."""

from __future__ import annotations

import math
from typing import Sequence

import torch

from torch2trt._trt import quirks

from ._vocabulary import Dim, Net, Refused, Tensor, aten, axis_of, converter, fixed, taken, with_item
from .layout import slice_scatter


@converter(aten.flip.default)
def flip(net: Net, x: Tensor, dims: Sequence[int]) -> Tensor:
    for axis in (axis_of(x, dim) for dim in dims if x.ndim):
        x = taken(net, x, axis, net.sub(x.shape[axis] - 1, net.positions(x.shape[axis])))
    return x


@converter(aten.roll.default)
def roll(net: Net, x: Tensor, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Tensor:
    if not dims or not x.ndim:
        return net.reshape(roll(net, net.reshape(x, [math.prod(x.shape)]), shifts, [0]), x.shape)
    may_join = len(dims) <= 2 or net.env.options.has_first_layers or not quirks.ABORTS_ON_NESTED_JOINS
    for shift, dim in zip(shifts, dims):
        axis, length = axis_of(x, dim), x.shape[dim]
        if may_join and isinstance(shift, int) and isinstance(length, int):
            spans = (-shift % length, shift % length), (0, length - shift % length)
            x = net.concat([net.narrow(x, axis, start, count) for start, count in spans if count], axis)
        else:
            places = net.sub(net.positions(length), shift)
            x = taken(net, x, axis, net.divmod(places, net.cast(length, torch.int32), has_negatives=True)[1])
    return x


@converter(aten.repeat.default)
def repeat(net: Net, x: Tensor, repeats: Sequence[Dim]) -> Tensor:
    x = net.with_rank(x, len(repeats))
    for axis, count in enumerate(repeats):
        shape = with_item(x.shape, axis, net.result_shape[axis])
        if x.shape[axis] == 1:
            x = net.expand(x, shape)
        elif count != 1:
            outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
            x = net.reshape(net.expand(net.reshape(x, [outer, 1, inner]), [outer, count, inner]), shape)
    return x


def _as_rows(net: Net, x: Tensor, offset: int, dim1: int, dim2: int) -> tuple[Tensor, list[int], Dim, Dim]:
    """With each matrix flattened into the last axis; the order of the axes; the diagonal's start and step."""
    axes = [axis_of(x, dim1), axis_of(x, dim2)]
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    *others, height, width = (x.shape[axis] for axis in order)
    rows = net.reshape(net.permute(x, order), [*others, height * width])
    return rows, order, offset if offset >= 0 else width * -offset, width + 1


@converter(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(net: Net, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    rows, _, start, step = _as_rows(net, x, fixed(offset, "offset"), dim1, dim2)
    return taken(net, rows, rows.ndim - 1, net.add(net.mul(net.positions(net.result_shape[-1]), step), start))


@converter(aten.diagonal_scatter.default)
def diagonal_scatter(net: Net, x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    rows, order, start, step = _as_rows(net, x, fixed(offset, "offset"), dim1, dim2)
    step = fixed(step, "width")
    written = net.reshape(slice_scatter(net, rows, source, -1, start, None, step), [x.shape[axis] for axis in order])
    return net.permute(written, [order.index(axis) for axis in range(x.ndim)])


@converter(aten.unfold.default, aten.unfold_copy.default)
def unfold(net: Net, x: Tensor, dimension: int, size: Dim, step: Dim) -> Tensor:
    if not x.ndim:
        return net.reshape(x, net.result_shape)
    axis = axis_of(x, dimension)
    starts = net.mul(net.positions(net.result_shape[axis]), step)
    windows = taken(net, x, axis, net.add(net.along(starts, 0, 2), net.positions(size)))
    return net.permute(windows, [*(n for n in range(windows.ndim) if n != axis + 1), axis + 1])


@converter(aten.as_strided.default)
def as_strided(net: Net, x: Tensor, size: Sequence[Dim], stride: Sequence[Dim], offset: Dim | None = None) -> Tensor:
    """Capture has shown that the operand's memory is dense."""
    count = math.prod(x.shape)
    if not net.is_at_most(sum(((length - 1) * step for length, step in zip(size, stride)), offset or 0), count - 1):
        raise Refused("it may read memory outside its operand")
    places = net.cast(offset or 0, torch.int32)
    for axis, (length, step) in enumerate(zip(size, stride)):
        places = net.add(places, net.along(net.mul(net.positions(length), step), axis, len(size)))
    return net.reshape(taken(net, net.reshape(x, [count]), 0, net.with_rank(places, max(len(size), 1))), size)
