"""Which source pixels each output pixel of a pooling reads, along one axis."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ._vocabulary import Dim, Net, Refused, Tensor, ceil_div, smaller


class Windows(NamedTuple):
    pixels: Tensor  # [place in the window, output pixel]; a short window repeats the pixels at its ends
    is_inside: Tensor | None = None  # false at those repeats
    lengths: Tensor | None = None


def adaptive_windows(net: Net, source: Dim, target: Dim) -> Windows:
    if isinstance(source, int) and isinstance(target, int):
        count: Dim = max(-(-(n + 1) * source // target) - n * source // target for n in range(target))
    else:
        count = smaller(ceil_div(source, target) + 1, source)
    scaled = net.mul(net.cast(net.positions(target), torch.int64), source)  # int64, so that an overflow is caught
    start = net.cast(net.quotient(scaled, target), torch.int32)
    end = net.cast(net.quotient(net.add(scaled, source + target - 1), target), torch.int32)
    pixels = net.add(net.reshape(net.positions(count), [count, 1]), start)
    return Windows(net.minimum(pixels, net.sub(end, 1)), net.lt(pixels, end), net.sub(end, start))


def sliding_windows(net: Net, source: Dim, target: Dim, size: int, stride: int, padding: int, dilation: int) -> Windows:
    if padding and net.extremes(source)[0] < dilation:
        raise Refused(f"a dilation of {dilation} can step over an input of length {net.extremes(source)[0]}")
    start = net.sub(net.mul(net.positions(target), stride), padding)
    first = net.quotient(net.add(net.maximum(net.sub(0, start), 0), dilation - 1), dilation)
    last = net.quotient(net.sub(source - 1, start), dilation)
    places = net.clip(net.reshape(net.positions(size), [size, 1]), first, last)
    return Windows(net.add(start, net.mul(places, dilation)))
