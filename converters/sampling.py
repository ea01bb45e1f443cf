"""`F.grid_sample` and `F.affine_grid`, as gathers with the arithmetic of torch's CUDA kernels.

IGridSampleLayer is not used. It has no 5-D form, and there is `quirks.GRID_SAMPLES_UNLIKE_TORCH`.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple, Sequence

import torch

from torch2trt._ir.ops import AFFINE_GRID, GRID_SAMPLE

from ._vocabulary import Dim, Net, Precision, Tensor, converter, larger
from .resize.gathers import cubic_weights

_MOST_CUDNN_CHANNELS = 1024
_FAR_OUTSIDE = -100.0  # where torch puts a coordinate that is not finite


class _Tap(NamedTuple):
    pixel: Tensor
    is_inside: Tensor | None  # None where the padding keeps every tap inside
    weight: Tensor | None


@converter(GRID_SAMPLE, precision=Precision.FLOAT32)
def grid_sample(net: Net, x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Tensor:
    batch, channels, *lengths = x.shape
    count = math.prod(grid.shape[1:-1])
    points = net.reshape(grid, [batch, count, len(lengths)])
    taps_by_axis = []
    for place, length in zip(reversed(range(len(lengths))), lengths):  # a point names the last axis first
        normalised = net.reshape(net.narrow(points, 2, place, 1), [batch, 1, count])
        at = _in_pixels(net, normalised, length, align_corners, may_tie=mode == "nearest")
        taps_by_axis.append(_taps(net, at, length, mode, padding_mode, align_corners))
    planes = net.reshape(x, [batch, channels, math.prod(lengths)])
    terms = [_term(net, planes, taps, lengths, mode == "bicubic") for taps in itertools.product(*taps_by_axis)]
    total = functools.reduce(net.add, terms)
    if _goes_through_cudnn(net, x, (mode, padding_mode, align_corners)):  # which gives NaN where torch's own gives 0
        lost = net.sum(net.cast(net.is_beyond(points), total.dtype), [2], keepdim=False)
        total = net.where(net.gt(net.reshape(lost, [batch, 1, count]), 0), math.nan, total)
    return net.reshape(total, net.result_shape)


def _goes_through_cudnn(net: Net, x: Tensor, form: tuple[str, str, bool]) -> bool:
    is_its_shape = x.ndim == 4 and net.is_at_most(x.shape[1], _MOST_CUDNN_CHANNELS)
    return form == ("bilinear", "zeros", True) and is_its_shape and torch.backends.cudnn.enabled


def _term(net: Net, planes: Tensor, taps: Sequence[_Tap], lengths: Sequence[Dim], weighs_padding: bool) -> Tensor:
    """Only bicubic sampling multiplies the padding by its weight, which matters if that is NaN."""
    flat = taps[0].pixel
    for tap, length in zip(taps[1:], lengths[1:]):
        flat = net.add(net.mul(flat, length), tap.pixel)
    value = net.gather(planes, 2, net.expand(flat, [*planes.shape[:2], flat.shape[2]]))
    tests = [tap.is_inside for tap in taps if tap.is_inside]
    weights = [tap.weight for tap in taps if tap.weight]

    def masked(y: Tensor) -> Tensor:
        return net.where(net.all_of(tests), y, 0.0) if tests else y

    def weighted(y: Tensor) -> Tensor:
        return net.mul(y, functools.reduce(net.mul, weights)) if weights else y

    return weighted(masked(value)) if weighs_padding else masked(weighted(value))


def _in_pixels(net: Net, normalised: Tensor, length: Dim, is_aligned: bool, may_tie: bool) -> Tensor:
    shifted = net.add(normalised, 1.0)
    if is_aligned:
        return net.mul(net.mul(shifted, 0.5), length - 1)
    doubled = net.multiply_add(shifted, net.cast(length, torch.float32), -1.0)
    if may_tie:  # CUDA rounds that once. In two parts of 12 bits the products are exact, so this does too.
        high = net.mul(net.unary("FLOOR", net.mul(shifted, 2.0**11)), 2.0**-11)
        in_parts = net.add(net.sub(net.mul(high, length), 1.0), net.mul(net.sub(shifted, high), length))
        doubled = net.where(net.lt(net.unary("ABS", shifted), 2.0**11), in_parts, doubled)
    return net.mul(doubled, 0.5)


def _taps(net: Net, at: Tensor, length: Dim, mode: str, padding_mode: str, is_aligned: bool) -> list[_Tap]:
    def tap(place: Tensor, weight: Tensor | None, may_leave: bool) -> _Tap:
        pixel = net.clip(place, 0.0, length - 1)
        return _Tap(net.cast(pixel, torch.int32), net.eq(pixel, place) if may_leave else None, weight)

    pad = functools.partial(_padded, net, length=length, padding_mode=padding_mode, is_aligned=is_aligned)
    has_zeros = padding_mode == "zeros"
    if mode == "nearest":
        return [tap(net.unary("ROUND", pad(at)), None, has_zeros)]
    at = at if mode == "bicubic" else pad(at)
    floor = net.unary("FLOOR", at)
    fraction = net.sub(at, floor)
    if mode == "bicubic":
        weights = enumerate(cubic_weights(net, fraction), -1)
        return [tap(pad(net.add(floor, offset)), weight, has_zeros) for offset, weight in weights]
    return [tap(floor, net.sub(1.0, fraction), has_zeros), tap(net.add(floor, 1.0), fraction, True)]


def _padded(net: Net, at: Tensor, length: Dim, padding_mode: str, is_aligned: bool) -> Tensor:
    """A finite coordinate, which is within the input unless the padding is zeros."""
    if padding_mode == "zeros":
        return net.where(net.lt(net.unary("ABS", at), 2.0**30), at, _FAR_OUTSIDE)
    if padding_mode == "reflection":
        edge, span = (0.0, larger(length - 1, 1)) if is_aligned else (-0.5, length)
        distance = net.unary("ABS", net.sub(at, edge))
        turns = net.unary("FLOOR", net.div(distance, span * 2))
        phase = net.unary("ABS", net.sub(distance, net.mul(turns, span * 2)))
        at = net.add(net.where(net.gt(phase, span), net.sub(span * 2, phase), phase), edge)
    return net.where(net.gt(at, 0.0), net.minimum(at, length - 1), 0.0)  # NaN goes to 0


@converter(AFFINE_GRID, precision=Precision.FLOAT32)
def affine_grid(net: Net, theta: Tensor, size: Sequence[Dim], align_corners: bool) -> Tensor:
    """Sums of products, since a matrix product may round its operands to TF32."""
    batch, rank = size[0], len(size) - 2

    def column(number: int) -> Tensor:
        return net.reshape(net.narrow(theta, 2, number, 1), [batch, *[1] * rank, rank])

    grid = column(rank)
    for axis, length in enumerate(size[2:], 1):
        doubled = net.cast(net.sub(net.mul(net.positions(length), 2), length - 1), torch.float32)
        base = net.div(doubled, larger(length - 1, 1) if align_corners else length)
        grid = net.add(grid, net.mul(net.along(base, axis, rank + 2), column(rank - axis)))
    return grid
