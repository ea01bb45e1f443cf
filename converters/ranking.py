"""topk, with eager's values: NaN above infinity, and never TensorRT's index -1 for a masked score.

ITopKLayer is shown only finite, normal keys that rank as the scores do. What it cannot take is sorted.
"""

from __future__ import annotations

import math

import torch

from torch2trt._probes import first_doubt, witness

from . import assumptions
from ._vocabulary import Dim, Net, Tensor, aten, ceil_div, converter, larger
from .sorting import padded, picked_along, stable_order

_LARGEST_K = 3840
_LARGEST_EXACT = 2**24
_SHIFTS = {torch.float32: 2.0**64, torch.float16: 2.0**11}
_SHORTEST_SPLIT_ROW = 4096
_MOST_SPLIT_ROWS = 256


@converter(aten.topk.default)
def topk(net: Net, x: Tensor, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    """The result is always sorted, which `sorted=False` allows."""
    most = net.extremes(k)[1]
    if most > _LARGEST_K:
        obstacle: str | None = f"k can exceed the layer's limit of {_LARGEST_K}"
    elif x.dtype in (torch.int32, torch.int64) and x.limit > _LARGEST_EXACT:
        obstacle = "the layer ranks floats, which may round these integers"
    else:
        obstacle = first_doubt(net, assumptions.of_the_topk_layer(x.dtype))
    net.note_route(*(("exact-layers", obstacle) if obstacle else ("layer", f"it was probed on {witness(net)}")))

    def pick(rows: Tensor) -> Tensor:
        ranked = stable_order(net, rows, largest) if obstacle else _ranked(net, rows, max(most, 1), largest)
        return net.narrow(ranked, 1, 0, k)

    return picked_along(net, x, dim, pick)


def _ranked(net: Net, rows: Tensor, k: int, largest: bool) -> Tensor:
    if not rows.dtype.is_floating_point:
        return _best_keys(net, net.cast(rows, torch.float32), k, largest)[1]
    # A float type has no keys to spare, so scores are ranked twice: with ties among the huge and among the tiny ones,
    # and with just those scaled into range and the rest at ±1. Each place comes from the ranking that knows it.
    limit, shift = assumptions.KEY_LIMITS[rows.dtype], _SHIFTS[rows.dtype]
    is_nan, magnitude = net.isnan(rows), net.unary("ABS", rows)
    is_tiny = net.lt(magnitude, 1 / limit)
    ordinary = net.where(is_nan, limit, net.where(is_tiny, 0.0, net.clip(rows, -limit, limit)))
    huge = net.where(is_nan, 2 * limit, net.clip(net.mul(rows, 1 / shift), -limit, limit))
    sign = net.where(net.gt(rows, 0.0), net.cast(1, rows.dtype), net.cast(-1, rows.dtype))
    extreme = net.where(net.lt(magnitude, limit), net.where(is_tiny, net.mul(rows, shift), sign), huge)
    # The layer ranks rows side by side, so one layer for both takes little longer than for one.
    count, length = rows.shape
    keys, index = _best_keys(net, net.with_shape(net.concat([ordinary, extreme], 0), [count * 2, length]), k, largest)
    is_ordinary = net.eq(net.unary("ABS", net.narrow(keys, 0, count, count)), 1.0)
    return net.where(is_ordinary, net.narrow(index, 0, 0, count), net.narrow(index, 0, count, count))


def _best_keys(net: Net, keys: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    """A row shorter than k, which a dynamic k allows, is padded with keys that rank last."""
    count, length = keys.shape
    worst = assumptions.KEY_LIMITS[keys.dtype] * (-4 if largest else 4)
    longest = net.extremes(length)[1]
    if k == 1 or longest < max(_SHORTEST_SPLIT_ROW, 16 * k) or net.extremes(count)[0] > _MOST_SPLIT_ROWS:
        enough = length if net.is_at_most(k, length) else larger(length, k)
        return net.topk(padded(net, keys, enough, worst), k, 1, largest)
    # A few long rows would leave most of the GPU idle. Rank pieces of them, and then the pieces' winners.
    piece = math.isqrt(longest * k)
    pieces = ceil_div(length, piece)
    keys = net.reshape(padded(net, keys, pieces * piece, worst), [count * pieces, piece])
    keys, within_piece = (net.reshape(y, [count, pieces * k]) for y in net.topk(keys, k, 1, largest))
    keys, winners = net.topk(keys, k, 1, largest)
    return keys, net.add(net.mul(net.quotient(winners, k), piece), net.gather(within_piece, 1, winners))
