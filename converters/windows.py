"""Which source pixels each output pixel of a pooling or a filter reads, along one axis."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch

from ._vocabulary import Dim, Net, Refused, Size, Tensor, Window, ceil_div, smaller

_PIECE = 8


class Round(NamedTuple):
    """One round of gathering and then reducing over the places."""

    pixels: Tensor  # [place, window]; a short window repeats the pixels at its ends
    is_inside: Tensor  # false at those repeats
    owners: Tensor | None = None  # the output pixel of each window, where those are split into pieces


def spans(net: Net, start: Tensor, end: Tensor, widest: Dim, source: Dim, overlap: int) -> list[Round]:
    """The rounds that reduce each start:end. `overlap` bounds how many source lengths the spans add up to.

    The builder plans memory for the widest window and the most windows at once, even if no call has both. Where that
    would be a dense matrix, windows are reduced in pieces of a fixed width, whose number has a tight bound.
    """
    (target,) = start.shape
    rounds: list[Round] = []
    most_windows = net.extremes(target)[1]
    most_places = overlap * net.extremes(source)[1] + (overlap + 2) * most_windows
    while isinstance(widest, Size) and isinstance(target, Size) and net.extremes(widest)[1] > _PIECE:
        if not rounds and net.extremes(widest)[1] * most_windows <= _PIECE * most_places:
            break
        widest, most_places = ceil_div(widest, _PIECE), most_places // _PIECE + most_windows
        pieces = net.positions(smaller(target * widest, most_places))
        owners, piece = net.divmod(pieces, net.cast(widest, torch.int32))
        first = net.add(net.take(start, 0, owners), net.mul(piece, _PIECE))
        rounds.append(_round(net, first, net.take(end, 0, owners), _PIECE)._replace(owners=owners))
        start = net.mul(net.positions(target), widest)
        end = net.add(start, widest)
    return [*rounds, _round(net, start, end, net.extremes(widest)[1] if rounds else widest)]


def _round(net: Net, start: Tensor, end: Tensor, width: Dim) -> Round:
    pixels = net.add(net.reshape(net.positions(width), [width, 1]), start)
    return Round(net.minimum(pixels, net.sub(end, 1)), net.lt(pixels, end))


def summed(net: Net, x: Tensor, axis: int, rounds: Sequence[Round], weights: Tensor | None = None) -> Tensor:
    """`weights` are for the pixels of the first round."""
    for each in rounds:
        terms = net.take(x, axis, each.pixels)
        if weights is not None:
            terms, weights = net.mul(terms, net.along(weights, axis, terms.ndim)), None
        x = net.sum(net.where(net.along(each.is_inside, axis, terms.ndim), terms, 0.0), [axis], keepdim=False)
    return x


def adaptive_windows(net: Net, source: Dim, target: Dim) -> tuple[list[Round], Tensor]:
    """The rounds, and the length of each window."""
    if isinstance(source, int) and isinstance(target, int):
        widest: Dim = max(-(-(n + 1) * source // target) - n * source // target for n in range(target))
    else:
        widest = smaller(ceil_div(source, target) + 1, source)
    scaled = net.mul(net.cast(net.positions(target), torch.int64), source)  # int64, so that an overflow is caught
    start = net.cast(net.quotient(scaled, target), torch.int32)
    end = net.cast(net.quotient(net.add(scaled, source + target - 1), target), torch.int32)
    return spans(net, start, end, widest, source, overlap=1), net.sub(end, start)


def sliding_pixels(net: Net, source: Dim, target: Dim, window: Window) -> Tensor:
    """[place, window], with the nearest pixel of the window in the place of padding."""
    size, dilation, padding, stride = window
    if padding and net.extremes(source)[0] < dilation:
        raise Refused(f"a dilation of {dilation} can step over an input of length {net.extremes(source)[0]}")
    start = net.sub(net.mul(net.positions(target), stride), padding)
    first = net.quotient(net.add(net.maximum(net.sub(0, start), 0), dilation - 1), dilation)
    last = net.quotient(net.sub(source - 1, start), dilation)
    return net.add(start, net.mul(net.clip(net.reshape(net.positions(size), [size, 1]), first, last), dilation))
