"""Where torch's CUDA kernels place each output pixel of a resize, in their own float32 arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from torch2trt._lower.integer_sizes import tabulated

from .._vocabulary import Dim, Net, Refused, Size, Tensor, larger, smaller
from .layer import float32_step

_MANTISSA_BITS = 24


@dataclass(frozen=True)
class Axis:
    number: int
    source: Dim
    target: Dim
    is_aligned: bool
    scale: float | None = None  # where the target is int(source * scale), and that scale is fixed
    factor: Any = None  # where the step is 1 / factor, whatever the lengths. A float, or a Size

    @property
    def ratio(self) -> tuple[Dim, Dim]:
        """The step as a fraction, unless a factor sets it."""
        return (self.source - 1, self.target - 1) if self.is_aligned else (self.source, self.target)


def step(net: Net, axis: Axis) -> Tensor:
    """The distance in source pixels from one output pixel to the next."""
    top, bottom = axis.ratio
    if isinstance(axis.factor, Size):  # torch inverts it in double, which an engine does not have
        place, steps = tabulated(Size("/", (1.0, axis.factor)), net.ranges)
        return net.take(net.constant(torch.from_numpy(steps).float()), 0, net.cast(place, torch.int32))
    if axis.factor:
        return net.cast(1 / axis.factor, torch.float32)
    if isinstance(top, int) and isinstance(bottom, int):
        return net.cast(float(float32_step(top, bottom)) if bottom else 0.0, torch.float32)
    quotient = _rounded_quotient(net, larger(top, 1), larger(bottom, 1))
    if not axis.is_aligned:
        return quotient
    return net.mul(quotient, net.cast(smaller(smaller(top, bottom), 1), torch.float32))  # 0 for a single pixel


def centres(net: Net, axis: Axis) -> Tensor:
    """0.5, 1.5 and so on, made from integers so that no builder can fold the half into a later product."""
    return net.mul(net.cast(net.add(net.mul(net.positions(axis.target), 2), 1), torch.float32), 0.5)


def nearest_pixels(net: Net, axis: Axis, from_centres: bool) -> Tensor:
    places = centres(net, axis) if from_centres else net.cast(net.positions(axis.target), torch.float32)
    return net.minimum(net.cast(net.mul(places, step(net, axis)), torch.int32), axis.source - 1)


def blend_coordinates(net: Net, axis: Axis) -> Tensor:
    if axis.is_aligned:
        return net.mul(net.cast(net.positions(axis.target), torch.float32), step(net, axis))
    return net.multiply_add(centres(net, axis), step(net, axis), -0.5)


def _rounded_quotient(net: Net, top: Dim, bottom: Dim) -> Tensor:
    """top / bottom to the nearest float32, by long division: TensorRT does not promise the last bit of its own."""
    width = max(net.extremes(top)[1], net.extremes(bottom)[1]).bit_length()
    if width >= _MANTISSA_BITS:
        raise Refused(f"a dynamic length must stay below {2 ** (_MANTISSA_BITS - 1)}")
    powers = net.constant(2 ** torch.arange(width + 1, dtype=torch.int32, device="cpu"))

    def power_of_two_within(bound: Dim) -> Tensor:
        return net.reduce_layer("MAX", net.where(net.gt(powers, bound), 1, powers), [0], keepdim=False)

    # These bring the quotient into [1, 2).
    up, down = power_of_two_within((bottom * 2 - 1) // top), power_of_two_within(top // bottom)
    divisor = net.mul(net.cast(bottom, torch.int32), down)
    digits, remainder = net.cast(1, torch.int32), net.sub(net.mul(net.cast(top, torch.int32), up), divisor)
    for done in range(0, _MANTISSA_BITS, 30 - width):
        base = 2 ** min(30 - width, _MANTISSA_BITS - done)
        digit, remainder = net.divmod(net.mul(remainder, base), divisor)
        digits = net.add(net.mul(digits, base), digit)
    mantissa = net.quotient(net.add(digits, 1), 2)  # such short operands never make a tie
    inverse_up = net.quotient(net.cast(2**width, torch.int32), up)
    exponent = net.mul(net.cast(inverse_up, torch.float32), net.cast(down, torch.float32))
    return net.mul(net.cast(mantissa, torch.float32), net.mul(exponent, 2.0 ** (1 - _MANTISSA_BITS - width)))
