"""Every resize without IResizeLayer: axis by axis, gathers with torch's own indices and weights."""

from __future__ import annotations

import functools
import math
from typing import Sequence

import torch

from .._vocabulary import Net, Size, Tensor, larger, smaller
from ..windows import spans, summed
from .coordinates import Axis, blend_coordinates, centres, nearest_pixels, step


def nearest(net: Net, x: Tensor, axes: Sequence[Axis], from_centres: bool) -> Tensor:
    for axis in axes:
        # Only the 2-D kernel leaves an axis alone when a factor does not change its length.
        may_copy = len(axes) == 2 or not axis.factor
        if may_copy and axis.source == axis.target:
            continue
        index = nearest_pixels(net, axis, from_centres)
        if may_copy and axis.factor and (is_same := _is_unchanged(net, [axis])) is not None:
            index = net.where(is_same, net.positions(axis.target), index)
        x = net.take(x, axis.number, index)
    return x


def blend(net: Net, x: Tensor, axes: Sequence[Axis], is_cubic: bool) -> Tensor:
    """Taps of weight 0 are kept, since in eager they turn an infinity into NaN."""
    y, is_copy = net.cast(x, torch.float32), _is_unchanged(net, axes)
    for axis in reversed(axes):
        at = blend_coordinates(net, axis)
        at = at if is_cubic else net.maximum(at, 0.0)
        floor = net.unary("FLOOR", at)
        fraction, base = net.sub(at, floor), net.cast(floor, torch.int32)
        weights = cubic_weights(net, fraction) if is_cubic else [net.sub(1.0, fraction), fraction]
        terms = []
        for tap, weight in enumerate(weights):
            index = net.clip(net.add(base, tap - is_cubic), 0, axis.source - 1)
            if is_copy is not None:  # every tap reads the pixel itself, in shares whose running sum is exact
                index = net.where(is_copy, net.positions(axis.target), index)
                weight = net.where(is_copy, 2.0 ** (max(tap, 1) - len(weights)), weight)
            terms.append(net.mul(net.take(y, axis.number, index), net.along(weight, axis.number, y.ndim)))
        y = functools.reduce(net.add, terms)
    return net.cast(y, x.dtype)


def antialiased(net: Net, x: Tensor, axes: Sequence[Axis], is_cubic: bool) -> Tensor:
    y = net.cast(x, torch.float32)
    # An engine may round a window's ends otherwise than eager, which shows if a pixel of weight 0 is not finite.
    is_dynamic = any(isinstance(length, Size) for axis in axes for length in (axis.source, axis.target))
    if is_dynamic and net.meets_non_finite():
        net.fail_where(net.is_beyond(y), "NaN or an infinity needs fixed shapes, or the plugins, to be antialiased")
    for axis in reversed(axes):
        y = _filtered(net, y, axis, is_cubic)
    return net.cast(y, x.dtype)


def _filtered(net: Net, x: Tensor, axis: Axis, is_cubic: bool) -> Tensor:
    radius, spacing, places = 1 + is_cubic, step(net, axis), centres(net, axis)
    stretch = net.maximum(spacing, 1.0)
    start, end = (
        net.cast(net.add(net.multiply_add(places, spacing, net.mul(stretch, float(reach))), 0.5), torch.int32)
        for reach in (-radius, radius)
    )
    top, bottom = axis.ratio
    least = net.extremes(axis.factor)[0] if isinstance(axis.factor, Size) else axis.factor
    width = math.floor(2 * radius / least) if least else top * 2 * radius // larger(bottom, 1)
    widest = smaller(larger(width, 2 * radius) + 2, axis.source)
    overlap = 2 * radius * (1 + axis.is_aligned)
    rounds = spans(net, net.maximum(start, 0), net.minimum(end, axis.source), widest, axis.source, overlap)
    pixels, is_inside, owners = rounds[0]
    places = places if owners is None else net.take(places, 0, owners)
    offset = net.multiply_add(places, net.sub(0.0, spacing), net.add(net.cast(pixels, torch.float32), 0.5))
    distance = net.unary("ABS", net.div(offset, stretch))
    weights = _cubic(net, distance) if is_cubic else net.maximum(net.sub(1.0, distance), 0.0)
    total = summed(net, net.sum(net.where(is_inside, weights, 0.0), [0], keepdim=False), 0, rounds[1:])
    return net.div(summed(net, x, axis.number, rounds, weights), net.along(total, axis.number, x.ndim))


def cubic_weights(net: Net, fraction: Tensor) -> list[Tensor]:
    """For the pixels at -1, 0, 1 and 2 from the one that a coordinate rounds down to."""
    rest, a = net.sub(1.0, fraction), -0.75
    inner = [_near_lobe(net, distance, a) for distance in (fraction, rest)]
    return [_far_lobe(net, net.add(fraction, 1.0), a), *inner, _far_lobe(net, net.add(rest, 1.0), a)]


def _cubic(net: Net, distance: Tensor) -> Tensor:
    """Antialiasing has another coefficient than plain bicubic resizing."""
    far = _far_lobe(net, net.minimum(distance, 2.0), -0.5)
    return net.where(net.lt(distance, 1.0), _near_lobe(net, distance, -0.5), far)


def _near_lobe(net: Net, distance: Tensor, a: float) -> Tensor:
    return _polynomial(net, distance, [a + 2, -(a + 3), 0.0, 1.0])


def _far_lobe(net: Net, distance: Tensor, a: float) -> Tensor:
    return _polynomial(net, distance, [a, -5 * a, 8 * a, -4 * a])


def _polynomial(net: Net, x: Tensor, coefficients: Sequence[float]) -> Tensor:
    total = net.cast(coefficients[0], torch.float32)
    for coefficient in coefficients[1:]:
        total = net.multiply_add(total, x, coefficient)
    return total


def _is_unchanged(net: Net, axes: Sequence[Axis]) -> Tensor | None:
    """Whether the axes keep their lengths in this call, or None if they never all do."""
    gaps = [axis.source - axis.target for axis in axes if axis.source != axis.target]
    if not gaps or not all(isinstance(gap, Size) and net.may_be_zero(gap) for gap in gaps):
        return None
    return net.all_of([net.eq(net.cast(gap, torch.int32), 0) for gap in gaps])
