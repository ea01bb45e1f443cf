"""`F.unfold` and `F.fold`: images to columns of patches, and back by adding. Both go one axis at a time."""

from __future__ import annotations

import math
from typing import Sequence

import torch

from ._vocabulary import Dim, Net, Tensor, Window, aten, converter, windows_of
from .padding import padded_along


def as_patches(net: Net, planes: Tensor, windows: Sequence[Window]) -> Tensor:
    """From [plane, *pixels] to [plane, place in the window, window]."""
    x = planes
    for axis, window in reversed(list(enumerate(windows, 1))):
        starts = net.mul(net.positions(window.how_many(x.shape[axis])), window.stride)
        pixels = net.add(net.along(net.mul(net.positions(window.size), window.dilation), 0, 2), starts)
        x = net.take(padded_along(net, x, axis, window.padding, window.padding), axis, pixels)
    order = [0, *range(1, x.ndim, 2), *range(2, x.ndim, 2)]
    return net.reshape(net.permute(x, order), [x.shape[0], math.prod(x.shape[1::2]), math.prod(x.shape[2::2])])


def from_patches(net: Net, x: Tensor, windows: Sequence[Window], lengths: Sequence[Dim]) -> Tensor:
    """From [plane, *places in the window, *windows] to [plane, *lengths]. Each pixel gathers what is added to it."""
    rank = len(windows)
    x = net.permute(x, [0, *(axis + side * rank for axis in range(1, rank + 1) for side in (0, 1))])
    for axis, (window, length) in enumerate(zip(windows, lengths), 1):
        count, places = x.shape[axis + 1], net.along(net.positions(window.size), 0, 2)
        offsets = net.sub(net.add(net.positions(length), window.padding), net.mul(places, window.dilation))
        owners = net.clip(net.quotient(offsets, window.stride), 0, count - 1)
        x = net.reshape(x, [*x.shape[:axis], window.size * count, *x.shape[axis + 2 :]])
        terms = net.take(x, axis, net.add(net.mul(places, count), owners))
        is_term = net.along(net.eq(net.mul(owners, window.stride), offsets), axis, terms.ndim)
        x = net.sum(net.where(is_term, terms, net.cast(0, terms.dtype)), [axis], keepdim=False)
    return x


@converter(aten.im2col.default)
def im2col(net: Net, x: Tensor, *settings: Sequence[int]) -> Tensor:
    planes = net.reshape(net.as_number(x), [math.prod(x.shape[:-2]), *x.shape[-2:]])
    return net.cast(net.reshape(as_patches(net, planes, windows_of(2, *settings)), net.result_shape), x.dtype)


@converter(aten.col2im.default)
def col2im(net: Net, x: Tensor, output_size: Sequence[Dim], *settings: Sequence[int]) -> Tensor:
    windows = windows_of(2, *settings)
    counts = [window.how_many(length) for window, length in zip(windows, output_size)]
    shape = [math.prod(net.result_shape[:-2]), *(window.size for window in windows), *counts]
    total = from_patches(net, net.reshape(net.cast(x, torch.float32), shape), windows, output_size)
    return net.cast(net.reshape(total, net.result_shape), x.dtype)
