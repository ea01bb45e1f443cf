"""topk and sort, with eager's values: NaN above infinity, and never TensorRT's index -1 for a masked score.

Floats go through a plugin where that pays. Otherwise ITopKLayer is shown only finite, normal keys that rank as the
scores do, and what it cannot take is merge-sorted.
"""

from __future__ import annotations

import math
from typing import Sequence

import torch

from torch2trt._build.probes import first_doubt, tried_on
from torch2trt._ir.dtypes import LARGEST_EXACT
from torch2trt._trt.plugins.settings import TopK

from .. import plugin_routes
from .._vocabulary import Dim, Net, Tensor, aten, axis_of, ceil_div, converter, larger
from .assumptions import KEY_LIMITS, LARGEST_K, of_the_topk_layer
from .merge_sort import padded, stable_order

_SHIFTS = {torch.float32: 2.0**64, torch.float16: 2.0**11}
_SHORTEST_SPLIT_ROW = 4096
_MOST_SPLIT_ROWS = 256
_LONGEST_COMPARED_ROW = 64


@converter(aten.topk.default)
def topk(net: Net, x: Tensor, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    """The result is always sorted, which `sorted=False` allows."""
    return _first(net, x, k, dim, largest, is_stable=False)


@converter(aten.sort.default, aten.sort.stable)
def sort(net: Net, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Tensor]:
    """The sort is always stable."""
    return _first(net, x, x.shape[dim] if x.ndim else 1, dim, descending, is_stable=True)


@converter(aten.argsort.stable)
def argsort(net: Net, x: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    return sort(net, x, dim, descending)[1]


def in_order(net: Net, x: Tensor, axis: int) -> list[Tensor]:
    """A stable, rising sort, as one step of another op."""
    return _first(net, x, x.shape[axis], axis, largest=False, is_stable=True, shape=x.shape)


def _first(
    net: Net, x: Tensor, k: Dim, dim: int, largest: bool, is_stable: bool, shape: Sequence[Dim] = ()
) -> list[Tensor]:
    """The first k values in order, and their indices."""
    axis, rank = axis_of(x, dim), max(x.ndim, 1)
    turned = net.transpose(net.with_rank(net.as_number(x), rank), axis, rank - 1)
    *others, length = turned.shape
    if x.dtype.is_floating_point and not plugin_routes.obstacle(net.env, TopK, [*turned.shape, k]):
        plugin_routes.note(net, "it is faster than the topk layer")
        settings = TopK(x.dtype == torch.float16, k if isinstance(k, int) else 0, largest)
        values, index = (net.with_shape(y, [*others, k]) for y in net.plugin(settings, turned, [k]))
    else:
        obstacle = _obstacle_to_the_layer(net, x, k, is_stable)
        reason = obstacle or f"it was probed on {tried_on(net.env)}"
        net.note_route("exact-layers" if obstacle else "layer", reason)
        rows, most = net.reshape(turned, [math.prod(others), length]), max(net.extremes(k)[1], 1)
        index = net.narrow(stable_order(net, rows, largest) if obstacle else _ranked(net, rows, most, largest), 1, 0, k)
        values = net.gather(rows, 1, index)

    def restored(y: Tensor, dtype: torch.dtype) -> Tensor:
        y = net.transpose(net.reshape(y, [*others, k]), axis, rank - 1)
        return net.cast(net.reshape(y, shape or net.result_shape), dtype)

    return [restored(values, x.dtype), restored(net.as_indices(index, length), torch.int64)]


def _obstacle_to_the_layer(net: Net, x: Tensor, k: Dim, is_stable: bool) -> str | None:
    if is_stable and net.extremes(k)[1] <= _LONGEST_COMPARED_ROW:
        return "comparing is faster on short rows"
    if net.extremes(k)[1] > LARGEST_K:
        return f"the topk layer gives at most {LARGEST_K} results"
    if x.dtype in (torch.int32, torch.int64) and x.limit > LARGEST_EXACT:
        return "the topk layer ranks floats, which may round these integers"
    return first_doubt(net.env, of_the_topk_layer(x.dtype, is_stable))


def _ranked(net: Net, rows: Tensor, k: int, largest: bool) -> Tensor:
    if not rows.dtype.is_floating_point:
        return _best_keys(net, net.cast(rows, torch.float32), k, largest)[1]
    # A float type has no keys to spare, so scores are ranked twice: with ties among the huge and among the tiny ones,
    # and with just those scaled into range and the rest at ±1. Each place comes from the ranking that knows it.
    limit, shift = KEY_LIMITS[rows.dtype], _SHIFTS[rows.dtype]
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
    worst = KEY_LIMITS[keys.dtype] * (-4 if largest else 4)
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
