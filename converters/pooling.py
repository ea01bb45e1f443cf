"""Average pooling, and TensorRT's pooling layer. torch pools one axis by way of two."""

from __future__ import annotations

import itertools
import math
from typing import Sequence

import torch

from torch2trt._build import dla
from torch2trt._build.probes import Assumption, Probe, first_doubt
from torch2trt._ir.ops import ADAPTIVE_AVG_POOL

from ._vocabulary import Dim, Net, Refused, Tensor, Window, aten, converter, noise, windows_of
from .windows import adaptive_windows, summed

_LARGEST_WINDOW = 100_000  # pixels; the layer's limit
_TILE = 8, 8  # of a large image's average
_PIXELS_PER_CHANNEL = 64  # from here, tiles pay
_LARGEST_DLA_WINDOW = 8  # along each axis


def require_floats(x: Tensor) -> None:
    if not x.dtype.is_floating_point:
        raise Refused("only floats can be pooled")


def pool(
    net: Net, kind: str, x: Tensor, windows: Sequence[Window], ceil_mode: bool = False, counts_padding: bool = False
) -> Tensor:
    """With or without a batch axis."""
    require_floats(x)
    y = net.pool(kind, net.with_rank(x, len(windows) + 2), windows, ceil_mode, counts_padding)
    return y if x.ndim == y.ndim else net.reshape(y, net.result_shape)


def _tiles(sizes: Sequence[int]) -> list[Window]:
    return [Window(size, stride=size) for size in sizes]


@converter(aten.avg_pool2d.default, rank=2)
@converter(aten.avg_pool3d.default, rank=3)
def avg_pool(
    net: Net,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    rank: int,
) -> Tensor:
    windows = windows_of(rank, kernel_size, [1], padding, stride or kernel_size)
    counts_padding = count_include_pad and any(padding)
    if divisor_override is None and not (ceil_mode and counts_padding):
        return pool(net, "AVERAGE", x, windows, ceil_mode, counts_padding)
    # The layer has no such divisor, so its average of the real pixels is scaled.
    factor = net.cast(1 / (divisor_override or 1), torch.float32)
    for axis, (size, _, amount, step) in enumerate(windows, x.ndim - rank):
        start = net.cast(net.sub(net.mul(net.positions(net.result_shape[axis]), step), amount), torch.float32)
        end = net.minimum(net.add(start, size), x.shape[axis] + amount)
        share = net.sub(net.minimum(end, x.shape[axis]), net.maximum(start, 0))
        share = share if divisor_override else net.div(share, net.sub(end, start))
        factor = net.mul(factor, net.along(share, axis, x.ndim))
    return net.mul(pool(net, "AVERAGE", x, windows, ceil_mode), net.cast(factor, x.dtype))


def _probe_averages() -> Probe:
    """Each image is also averaged after a convolution, which gives it another layout and so other kernels."""
    channels = 16

    def add_layers(net: Net, *images: Tensor) -> list[Tensor]:
        same = torch.eye(channels, device="cpu")[..., None, None]
        convolved = [net.convolve(x, same, None, [Window(1)] * 2, groups=1) for x in images]
        tiled = [net.pool("AVERAGE", x, _tiles(_TILE)) for x in (images[-1], convolved[-1])]
        return [net.mean(x, [2, 3], keepdim=True) for x in (*images, *convolved, *tiled)]

    def is_right(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
        wanted = [x.float().mean((2, 3), keepdim=True) for x in (*inputs, *inputs, inputs[-1], inputs[-1])]
        return all(torch.allclose(y.float(), mean, rtol=2.0**-10, atol=0) for y, mean in zip(outputs, wanted))

    # In half, the sum of any two of these is infinite.
    images = [noise([1, channels, *size], torch.float16) * 30000 + 33000 for size in ((7, 7), (64, 128))]
    return Probe(add_layers, [images], is_right)


AVERAGES_HALF_IN_FLOAT32 = Assumption("an average over a float16 image is added up in float32", _probe_averages)


def _averages_half_well(net: Net) -> bool:
    return not first_doubt(net.env, [AVERAGES_HALF_IN_FLOAT32])


def _average_of_half(net: Net, x: Tensor) -> Tensor:
    """TensorRT shares the work out by channel, so large images with few channels are averaged in tiles first."""
    channels, *size = x.shape[1:]
    lengths = [length for length in size if isinstance(length, int) and length % _TILE[0] == 0]
    if len(lengths) == 2 and math.prod(lengths) >= _PIXELS_PER_CHANNEL * max(net.extremes(channels)[1], 64):
        x = net.pool("AVERAGE", x, _tiles(_TILE))
    return net.mean(x, [2, 3], keepdim=True)


def average_on_a_dla(net: Net, x: Tensor) -> Tensor | None:
    """Of each image, by pooling, since a DLA has no such reduction. None without a DLA, or if no windows fit."""
    if x.ndim != 4 or not dla.is_asked_for(net.env.options):
        return None
    heights, widths = map(_dla_windows, x.shape[2:])
    if heights is None or widths is None or (x.dtype == torch.float16 and not _averages_half_well(net)):
        return None
    for window in itertools.zip_longest(heights, widths, fillvalue=1):
        x = net.pool("AVERAGE", x, _tiles(window), counts_padding=True)  # a DLA knows only this kind
    return x


def _dla_windows(length: Dim) -> list[int] | None:
    """Their product is the length."""
    if not isinstance(length, int) or not length:
        return None
    windows = []
    for window in range(_LARGEST_DLA_WINDOW, 1, -1):
        while length % window == 0:
            windows.append(window)
            length //= window
    return windows if length == 1 else None


@converter(ADAPTIVE_AVG_POOL, aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(net: Net, x: Tensor, output_size: Sequence[Dim]) -> Tensor:
    require_floats(x)
    axes = list(enumerate(zip(x.shape[-len(output_size) :], output_size), x.ndim - len(output_size)))
    if list(output_size) == [1, 1] and (pooled := average_on_a_dla(net, x)):
        return pooled
    if x.dtype == torch.float16 and x.ndim == 4 and list(output_size) == [1, 1] and _averages_half_well(net):
        return _average_of_half(net, x)  # widening first would take longer than the average itself
    y = net.cast(x, torch.float32)
    if all(target in (1, source) for _, (source, target) in axes):
        return net.cast(net.mean(y, [axis for axis, (_, target) in axes if target == 1], keepdim=True), x.dtype)
    window = [a // b for _, (a, b) in axes if isinstance(a, int) and isinstance(b, int) and a % b == 0]
    if len(window) == len(axes) == 2 and math.prod(window) < _LARGEST_WINDOW:
        return net.cast(pool(net, "AVERAGE", y, _tiles(window)), x.dtype)
    for axis, (source, target) in reversed(axes):
        if source != target:
            rounds, lengths = adaptive_windows(net, source, target)
            y = net.div(summed(net, y, axis, rounds), net.along(lengths, axis, y.ndim))
    return net.cast(y, x.dtype)
