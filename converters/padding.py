"""Padding. torch builds the circular mode from slices."""

from __future__ import annotations

from typing import Sequence

from ._vocabulary import Dim, Net, Operand, Tensor, aten, converter, taken, with_item


def padded_along(net: Net, x: Tensor, axis: int, before: Dim, after: Dim, value: Operand = 0) -> Tensor:
    """A negative amount crops."""
    length, filler = x.shape[axis], net.cast(value, x.dtype)
    shape = with_item(x.shape, axis, length + before + after)
    if isinstance(before, int) and isinstance(after, int):
        kept = length + min(before, 0) + min(after, 0)
        x = net.narrow(x, axis, max(-before, 0), kept)
        ends = [[net.expand(filler, with_item(x.shape, axis, n))] if n > 0 else [] for n in (before, after)]
        return net.with_shape(net.concat([*ends[0], x, *ends[1]], axis), shape)
    # An amount that varies may be 0 or less, and a gather needs no empty tensor for that.
    places = net.sub(net.positions(shape[axis]), before)
    inside = net.clip(places, 0, length - 1)
    return net.where(net.along(net.eq(places, inside), axis, x.ndim), taken(net, x, axis, inside), filler)


def _amounts(x: Tensor, pad: Sequence[Dim]) -> list[tuple[int, Dim, Dim]]:
    triples = zip(reversed(range(x.ndim)), pad[::2], pad[1::2])
    return [(axis, before, after) for axis, before, after in triples if (before, after) != (0, 0)]


@converter(aten.constant_pad_nd.default)
def constant_pad(net: Net, x: Tensor, pad: Sequence[Dim], value: Operand = 0) -> Tensor:
    if 0 in x.shape:
        return net.expand(net.cast(value, x.dtype), net.result_shape)
    for axis, before, after in _amounts(x, pad):
        x = padded_along(net, x, axis, before, after, value)
    return x


def pad_with_pixels(net: Net, x: Tensor, padding: Sequence[Dim], *, reflects: bool) -> Tensor:
    for axis, before, _ in _amounts(x, padding):
        places, last = net.sub(net.positions(net.result_shape[axis]), before), x.shape[axis] - 1
        if reflects:
            places = net.maximum(places, net.sub(0, places))
            places = net.minimum(places, net.sub(last * 2, places))
        x = taken(net, x, axis, net.clip(places, 0, last))
    return x


for _rank in (1, 2, 3):
    converter(getattr(aten, f"reflection_pad{_rank}d").default, reflects=True)(pad_with_pixels)
    converter(getattr(aten, f"replication_pad{_rank}d").default, reflects=False)(pad_with_pixels)
