"""torchvision's `roi_pool` and `ps_roi_pool`, whose bins are whole pixels."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import torch

from ._vocabulary import Dim, Net, Precision, Tensor, Window, converter, fixed
from .roi_align import Taps, columns_of, weighted_taps

_ROOM = 2  # a box may be this many times as long as its image


class _Bins(NamedTuple):
    """Along one axis, as [box, bin, 1]."""

    starts: Tensor
    lengths: Tensor
    longest: int


@converter("torchvision::roi_pool", precision=Precision.OPERANDS, uncast=(1,))
def roi_pool(net: Net, x: Tensor, boxes: Tensor, scale: float, row_bins: int, column_bins: int) -> list[Tensor | None]:
    """The maxima of all windows whose sides are powers of two are found once. Four of those cover any bin."""
    (batch, channels, height, width), count = x.shape, boxes.shape[0]
    images, left, top, right, bottom = _corners(net, boxes, scale)
    rows = _bins(net, top, net.add(bottom, 1.0), height, row_bins)
    columns = _bins(net, left, net.add(right, 1.0), width, column_bins)
    maxima, lowest = x, torch.finfo(torch.float32).min
    if net.meets_non_finite():  # eager skips NaN, and starts from float32's lowest number
        maxima = net.cast(x, torch.float32)
        maxima = net.where(net.gt(maxima, lowest), maxima, lowest)
    maxima, row_places = _doubled(net, maxima, 2, rows)
    maxima, column_places = _doubled(net, maxima, 3, columns)
    maxima = net.permute(maxima, [0, 2, 3, 1])
    table = net.reshape(maxima, [math.prod(maxima.shape[:3]), channels])
    first_row = net.mul(net.checked_indices(net.cast(images, torch.int32), batch), maxima.shape[1])

    def across(y: Tensor) -> Tensor:
        return net.reshape(y, [count, 1, column_bins])

    windows = [
        net.take(table, 0, net.add(net.mul(net.add(row, first_row), maxima.shape[2]), across(column)))
        for row, column in itertools.product(row_places, column_places)
    ]
    is_empty = net.eq(net.minimum(rows.lengths, across(columns.lengths)), 0)
    pooled = net.where(net.along(is_empty, 0, 4), 0.0, functools.reduce(net.maximum, windows))
    return [net.cast(net.permute(pooled, [0, 3, 1, 2]), x.dtype), None]


def _doubled(net: Net, x: Tensor, axis: int, bins: _Bins) -> tuple[Tensor, list[Tensor]]:
    """The maxima of 1, 2, 4... pixels from each place on, joined along the axis. Also the two that cover each bin."""
    length, levels = x.shape[axis], [x]
    # Each is pooled from the image. A chain of them, each reading the last twice, takes minutes to build.
    while (size := 2 ** len(levels)) < bins.longest:
        longer = net.take(x, axis, net.minimum(net.positions(length + size - 1), length - 1))
        windows = [Window(size if place == axis else 1) for place in (2, 3)]
        levels.append(net.with_shape(net.pool("MAX", longer, windows), x.shape))
    fitting = [min(max(n, 1).bit_length(), len(levels)) - 1 for n in range(bins.longest + 1)]
    tables = fitting, [max(n - 2**level, 0) for n, level in enumerate(fitting)]
    level, rest = (net.take(net.constant(torch.tensor(table, device="cpu").int()), 0, bins.lengths) for table in tables)
    first = net.add(net.mul(level, length), net.minimum(bins.starts, length - 1))
    shape = [n * len(levels) if place == axis else n for place, n in enumerate(x.shape)]
    return net.with_shape(net.concat(levels, axis), shape), [first, net.add(first, rest)]


@converter("torchvision::ps_roi_pool", precision=Precision.OPERANDS, uncast=(1,))
def ps_roi_pool(
    net: Net, x: Tensor, boxes: Tensor, scale: float, row_bins: int, column_bins: int
) -> list[Tensor | None]:
    images, left, top, right, bottom = _corners(net, boxes, scale)

    def taps(start: Tensor, end: Tensor, length: Dim, count: int) -> Taps:
        bins = _bins(net, start, end, length - 1, count)  # eager never reads the last pixel
        steps, share = net.positions(bins.longest), net.div(1.0, net.cast(net.maximum(bins.lengths, 1), torch.float32))
        pixels = net.minimum(net.add(bins.starts, steps), length - 1)
        return Taps(pixels, share, net.lt(steps, bins.lengths))

    rows, columns = taps(top, bottom, x.shape[2], row_bins), taps(left, right, x.shape[3], column_bins)
    return [weighted_taps(net, x, images, rows, columns, has_planes_by_bin=True), None]


def _dtype_of_boxes(net: Net) -> torch.dtype:
    """Eager's half decides the pixels also where float32 carries it."""
    return torch.float16 if net.node.args[1].dtype == torch.float16 else torch.float32


def _corners(net: Net, boxes: Tensor, scale: float) -> list[Tensor]:
    """The image's number, and whole coordinates. Eager rounds a half away from 0."""

    def rounded(y: Tensor) -> Tensor:
        y = net.mul(y, net.cast(fixed(scale, "scale"), _dtype_of_boxes(net)))
        y = net.cast(net.cast(y, _dtype_of_boxes(net)), torch.float32)
        size = net.unary("ABS", y)
        whole = net.unary("FLOOR", size)
        whole = net.where(net.lt(net.sub(size, whole), 0.5), whole, net.add(whole, 1.0))
        return net.where(net.lt(y, 0.0), net.unary("NEG", whole), whole)

    images, *corners = columns_of(net, boxes)
    return [images, *map(rounded, corners)]


def _bins(net: Net, start: Tensor, end: Tensor, limit: Dim, count: int) -> _Bins:
    """A quotient's last bit can move an edge by a pixel. So the edges for every size of box come from a table."""
    longest, dtype = net.extremes(limit)[1] + 1, _dtype_of_boxes(net)
    most, extent = _ROOM * longest, net.sub(end, start)
    is_unfit = net.logical("OR", net.gt(extent, most), net.is_beyond(extent))
    net.fail_where(is_unfit, "A box is not finite, or is more than twice as long as its image,")
    sizes = (torch.arange(most + 1, device="cpu").clamp(min=1).to(dtype).float() / fixed(count, "size")).to(dtype)
    edges = (sizes.float()[:, None] * torch.arange(count + 1, device="cpu")).to(dtype).float()
    firsts, ends = edges[:, :-1].floor(), edges[:, 1:].ceil()
    row = net.reshape(net.clip(net.cast(net.clip(extent, 0.0, most), torch.int32), 0, most), extent.shape[:1])

    def within(table: torch.Tensor) -> Tensor:
        places = net.add(start, net.take(net.constant(table[..., None]), 0, row))
        return net.clip(net.cast(net.clip(places, 0.0, limit), torch.int32), 0, limit)

    starts, longest = within(firsts), min(int((ends - firsts).max()), longest)
    return _Bins(starts, net.clip(net.sub(within(ends), starts), 0, longest), longest)
