"""torchvision's `roi_align`. Its samples lie on a grid, so their places and weights are worked out axis by axis."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ._vocabulary import Dim, Net, Precision, Tensor, converter, fixed

_FLOAT = torch.float32


class _Taps(NamedTuple):
    """Each is [box, bin, tap]. A sample has two taps."""

    pixels: Tensor
    weights: Tensor
    is_used: Tensor


@converter("torchvision::roi_align", precision=Precision.OPERANDS, uncast=(1,))
def roi_align(
    net: Net, x: Tensor, boxes: Tensor, scale: float, row_bins: int, column_bins: int, ratio: int, aligned: bool
) -> Tensor:
    (batch, channels, height, width), count = x.shape, boxes.shape[0]
    boxes = net.cast(boxes, _FLOAT)
    images, *corners = (net.reshape(net.narrow(boxes, 1, n, 1), [count, 1, 1]) for n in range(5))
    left, top, right, bottom = (net.multiply_add(y, fixed(scale, "scale"), -0.5 * aligned) for y in corners)
    rows = _taps(net, top, bottom, height, fixed(row_bins, "size"), ratio, aligned)
    columns = _taps(net, left, right, width, fixed(column_bins, "size"), ratio, aligned)
    first_row = net.mul(net.checked_indices(net.cast(images, torch.int32), batch), height)

    def down(y: Tensor) -> Tensor:
        return net.reshape(y, [count, row_bins, 1, y.shape[2], 1, 1])

    def across(y: Tensor) -> Tensor:
        return net.reshape(y, [count, 1, column_bins, 1, y.shape[2], 1])

    places = net.add(down(net.mul(net.add(rows.pixels, first_row), width)), across(columns.pixels))
    pixels = net.reshape(net.permute(x, [0, 2, 3, 1]), [batch * height * width, channels])
    values = net.cast(net.take(pixels, 0, net.reshape(places, places.shape[:-1])), _FLOAT)
    terms = net.mul(values, net.mul(down(rows.weights), across(columns.weights)))
    terms = net.where(net.logical("AND", down(rows.is_used), across(columns.is_used)), terms, 0.0)
    return net.cast(net.permute(net.sum(terms, [3, 4], keepdim=False), [0, 3, 1, 2]), x.dtype)


def _taps(net: Net, start: Tensor, end: Tensor, length: Dim, bins: int, ratio: int, aligned: bool) -> _Taps:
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
    return _Taps(pixels, net.div(share, net.maximum(samples, 1.0)), is_used)
