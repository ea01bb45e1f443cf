"""torchvision's `deform_conv2d`: the samples of each window as one row, and then one matrix product.

Pixels are gathered with their channels last. So an index and a weight are worked out once for all of a group's
channels, and each read is of one run of memory.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple, Sequence

import torch

from torch2trt._ir.ops import define
from torch2trt._ir.registry import decomposition

from ._vocabulary import Dim, Net, Tensor, Window, converter, fixed, windows_of

_JUST_ABOVE_MINUS_ONE = 2.0**-24 - 1


def _by_torchvision(x: torch.Tensor, offsets: torch.Tensor, scales: Any, size: list[int], *geometry: list[int]) -> Any:
    """Each kernel picks one sample of one channel."""
    channels, taps = x.shape[1], size[0] * size[1]
    picks = torch.eye(taps, dtype=x.dtype, device=x.device).view(taps, 1, *size).repeat(channels, 1, 1, 1)
    dilation, padding, stride = geometry
    operands = x, picks, offsets, x.new_zeros(len(x), 1) if scales is None else scales, x.new_zeros(len(picks))
    groups = channels, offsets.shape[1] // (2 * taps)
    samples = torch.ops.torchvision.deform_conv2d(*operands, *stride, *padding, *dilation, *groups, scales is not None)
    return samples.unflatten(1, (channels, taps)).permute(0, 3, 4, 2, 1).contiguous()


# Gives [image, row, column, tap, channel].
DEFORMED_WINDOWS = define(
    "deformed_windows(Tensor x, Tensor offsets, Tensor? scales, int[] size, int[] dilation, int[] padding, "
    "int[] stride) -> Tensor",
    _by_torchvision,
    lambda x, offsets, _, size, *rest: x.new_empty([x.shape[0], *offsets.shape[2:], size[0] * size[1], x.shape[1]]),
)


@decomposition("torchvision::deform_conv2d")
def deform_conv2d(
    x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, mask: torch.Tensor, bias: torch.Tensor, *options: Any
) -> torch.Tensor:
    stride, padding, dilation, (groups, _, has_mask) = options[:2], options[2:4], options[4:6], options[6:]
    windows = DEFORMED_WINDOWS(x, offsets, mask if has_mask else None, weight.shape[2:], dilation, padding, stride)
    kernels = weight.permute(0, 2, 3, 1).flatten(1)
    if groups == 1:
        y = torch.addmm(bias, windows.flatten(3).flatten(0, 2), kernels.t())
    else:
        rows = windows.flatten(0, 2).unflatten(2, (groups, -1)).permute(2, 0, 1, 3).flatten(2)
        y = rows.bmm(kernels.unflatten(0, (groups, -1)).mT).transpose(0, 1).flatten(1) + bias
    return y.view(*windows.shape[:3], weight.shape[0]).permute(0, 3, 1, 2)


class _Neighbour(NamedTuple):
    """One of the two pixels around each sample, along one axis."""

    pixel: Tensor
    weight: Tensor
    is_outside: Tensor  # false for NaN, which the weight then passes on


@converter(DEFORMED_WINDOWS, uncast=(1,))
def deformed_windows(net: Net, x: Tensor, offsets: Tensor, scales: Tensor | None, *geometry: Sequence[int]) -> Tensor:
    (batch, channels, height, width), windows = x.shape, windows_of(2, *geometry)
    places, taps = list(map(Window.how_many, windows, (height, width))), windows[0].size * windows[1].size
    groups = offsets.shape[1] // (2 * taps)

    def by_place(y: Tensor, *last: int) -> Tensor:
        """[image, row, column, tap, group, *last]"""
        y = net.reshape(y, [batch, groups, taps, *last, *places])
        return net.permute(y, [0, y.ndim - 2, y.ndim - 1, 2, 1, *[3] * len(last)])

    shifts = by_place(offsets, 2)
    rows, columns = (_neighbours(net, shifts, windows, axis, x.shape[2 + axis]) for axis in (0, 1))
    images = net.along(net.positions(batch), 0, 6)
    first_rows = net.mul(net.add(net.mul(images, groups), net.along(net.positions(groups), 4, 6)), height)
    planes = net.reshape(x, [batch * groups, channels // groups, height * width])
    pixels = net.reshape(net.transpose(planes, 1, 2), [batch * groups * height * width, channels // groups])
    factors = [net.cast(by_place(scales, 1), torch.float32)] if scales else []

    def term(row: _Neighbour, column: _Neighbour) -> Tensor:
        index = net.add(net.mul(net.add(row.pixel, first_rows), width), column.pixel)
        values = net.take(pixels, 0, net.reshape(index, index.shape[:-1]))
        is_outside = net.logical("OR", row.is_outside, column.is_outside)
        weight = functools.reduce(net.mul, factors, net.where(is_outside, 0.0, net.mul(row.weight, column.weight)))
        values = net.where(is_outside, 0.0, values) if net.meets_non_finite() else values
        return net.mul(values, net.cast(weight, x.dtype))

    terms = itertools.starmap(term, itertools.product(rows, columns))
    return net.reshape(functools.reduce(net.add, terms), net.result_shape)


def _neighbours(net: Net, shifts: Tensor, windows: Sequence[Window], axis: int, length: Dim) -> list[_Neighbour]:
    window, taps = windows[axis], torch.arange(net.extremes(shifts.shape[3])[0], dtype=torch.int32, device="cpu")
    width = fixed(windows[1].size, "window")
    taps = taps % width if axis else taps // width
    starts = net.along(net.mul(net.positions(shifts.shape[1 + axis]), window.stride), 1 + axis, 6)
    plain = net.add(starts, net.along(net.constant(taps * window.dilation - window.padding), 3, 6))
    # The sum is in eager's dtype, since a model in half rounds its coordinates.
    at = net.cast(net.add(net.cast(plain, shifts.dtype), net.narrow(shifts, 5, axis, 1)), torch.float32)
    lower = net.unary("FLOOR", at)
    share = net.sub(at, lower)

    def neighbour(place: Tensor, weight: Tensor, least: float) -> _Neighbour:
        pixel = net.cast(net.where(net.gt(place, 0.0), net.minimum(place, length - 1), 0.0), torch.int32)
        return _Neighbour(pixel, weight, net.logical("OR", net.lt(at, least), net.gt(place, length - 1)))

    return [neighbour(lower, net.sub(1.0, share), 0.0), neighbour(net.add(lower, 1.0), share, _JUST_ABOVE_MINUS_ONE)]
