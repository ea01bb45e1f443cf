"""torchvision's `roi_align` and `ps_roi_align`. Samples lie on a grid, so they are worked out axis by axis."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ._vocabulary import Dim, Net, Precision, Tensor, converter, fixed

_FLOAT = torch.float32


class Taps(NamedTuple):
    """Each is [box, bin, tap]. A sample has two taps."""

    pixels: Tensor
    weights: Tensor
    is_used: Tensor
    samples: Tensor | None = None  # in each bin of each box, where that depends on the box


@converter("torchvision::roi_align", precision=Precision.OPERANDS, uncast=(1,))
def roi_align(
    net: Net, x: Tensor, boxes: Tensor, scale: float, row_bins: int, column_bins: int, ratio: int, aligned: bool
) -> Tensor:
    return weighted_taps(net, x, *_samples(net, x, boxes, scale, row_bins, column_bins, ratio, aligned))


@converter("torchvision::ps_roi_align", precision=Precision.OPERANDS, uncast=(1,))
def ps_roi_align(
    net: Net, x: Tensor, boxes: Tensor, scale: float, row_bins: int, column_bins: int, ratio: int
) -> list[Tensor | None]:
    images, rows, columns = _samples(net, x, boxes, scale, row_bins, column_bins, ratio, aligned=True)
    y = weighted_taps(net, x, images, rows, columns, has_planes_by_bin=True)
    if rows.samples and columns.samples:  # eager divides by their number, even if that is 0
        y = net.where(net.along(net.eq(net.mul(rows.samples, columns.samples), 0.0), 0, 4), math.nan, y)
    return [y, None]


def columns_of(net: Net, boxes: Tensor) -> list[Tensor]:
    return [net.reshape(net.narrow(boxes, 1, n, 1), [boxes.shape[0], 1, 1]) for n in range(5)]


def _samples(
    net: Net, x: Tensor, boxes: Tensor, scale: float, row_bins: int, column_bins: int, ratio: int, aligned: bool
) -> tuple[Tensor, Taps, Taps]:
    images, *corners = columns_of(net, net.cast(boxes, _FLOAT))
    left, top, right, bottom = (net.multiply_add(y, fixed(scale, "scale"), -0.5 * aligned) for y in corners)
    rows = _taps(net, top, bottom, x.shape[2], fixed(row_bins, "size"), ratio, aligned)
    return images, rows, _taps(net, left, right, x.shape[3], fixed(column_bins, "size"), ratio, aligned)


def weighted_taps(
    net: Net, x: Tensor, images: Tensor, rows: Taps, columns: Taps, has_planes_by_bin: bool = False
) -> Tensor:
    """With `has_planes_by_bin`, each bin reads channels of its own."""
    (batch, channels, height, width), count = x.shape, images.shape[0]
    row_bins, column_bins = rows.pixels.shape[1], columns.pixels.shape[1]
    first_row = net.mul(net.checked_indices(net.cast(images, torch.int32), batch), height)

    def down(y: Tensor) -> Tensor:
        return net.reshape(y, [count, row_bins, 1, y.shape[2], 1, 1])

    def across(y: Tensor) -> Tensor:
        return net.reshape(y, [count, 1, column_bins, 1, y.shape[2], 1])

    places = net.add(down(net.mul(net.add(rows.pixels, first_row), width)), across(columns.pixels))
    if has_planes_by_bin:
        bins, area = row_bins * column_bins, batch * height * width
        planes = net.permute(net.reshape(x, [batch, channels // bins, bins, height, width]), [2, 0, 3, 4, 1])
        pixels = net.reshape(planes, [bins * area, channels // bins])
        places = net.add(places, net.reshape(net.mul(net.positions(bins), area), [row_bins, column_bins, 1, 1, 1]))
    else:
        pixels = net.reshape(net.permute(x, [0, 2, 3, 1]), [batch * height * width, channels])
    values = net.cast(net.take(pixels, 0, net.reshape(places, places.shape[:-1])), _FLOAT)
    terms = net.mul(values, net.mul(down(rows.weights), across(columns.weights)))
    terms = net.where(net.logical("AND", down(rows.is_used), across(columns.is_used)), terms, 0.0)
    return net.cast(net.permute(net.sum(terms, [3, 4], keepdim=False), [0, 3, 1, 2]), x.dtype)


def _taps(net: Net, start: Tensor, end: Tensor, length: Dim, bins: int, ratio: int, aligned: bool) -> Taps:
    extent = net.sub(end, start)
    size = net.div(extent if aligned else net.maximum(extent, 1.0), bins)
    if ratio > 0:
        most, samples = ratio, net.cast(ratio, _FLOAT)
    else:  # each box has as many as it covers pixels, and the engine has room for a box a little beyond the image
        most, samples = math.ceil(net.extremes(length)[1] / bins) + 1, net.unary("CEIL", size)
        net.fail_where(net.gt(samples, most), "A box is larger than its image, which needs a sampling_ratio above 0,")
    taps = torch.arange(2 * most, device="cpu")
    sample, is_upper = net.constant((taps // 2).float()), net.constant(taps % 2 == 1)
    bin_starts = net.add(start, net.mul(net.along(net.cast(net.positions(bins), _FLOAT), 0, 2), size))
    place = net.add(bin_starts, net.div(net.mul(net.add(sample, 0.5), size), net.maximum(samples, 1.0)))
    is_outside = net.logical("OR", net.lt(place, -1), net.gt(place, length))
    place = net.clip(place, 0.0, length - 1)
    lower = net.unary("FLOOR", place)
    pixels = net.clip(net.cast(net.where(is_upper, net.add(lower, 1), lower), torch.int32), 0, length - 1)
    share = net.where(is_upper, net.sub(place, lower), net.sub(1, net.sub(place, lower)))
    is_used = net.logical("AND", net.unary("NOT", is_outside), net.lt(sample, samples))
    return Taps(pixels, net.div(share, net.maximum(samples, 1.0)), is_used, None if ratio > 0 else samples)
