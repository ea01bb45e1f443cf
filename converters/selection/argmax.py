"""argmax and its kin, with eager's ties, NaN and infinities.

ITopKLayer will not do: making up for `quirks.TOPK_NEEDS_FINITE_KEYS` costs more than these comparisons do. Floats go
through a plugin where that pays.
"""

from __future__ import annotations

import math

import torch

from torch2trt._trt.plugins.settings import Argmax

from .. import plugin_routes
from .._vocabulary import Net, Tensor, aten, axis_of, converter

# The most that were seen to build in good time: quirks.COMPILES_LONG_SCANS_SLOWLY.
_LONGEST_SCAN = 24
_MOST_SCANNED = 21 * 2**19  # scores
_MOST_STRIPS = 4


def best_of(
    net: Net, x: Tensor, labels: Tensor, axis: int, largest: bool, takes_last_nan: bool = False
) -> tuple[Tensor, Tensor]:
    """The first NaN, or else the first best value, and its label, with the axis kept. The sign of a 0 may be lost.

    `labels` are indices that broadcast against `x`, and never fall along the axis.
    """
    assert labels.within is not None
    length = x.shape[axis]
    is_short = isinstance(length, int) and 1 < length <= _LONGEST_SCAN
    is_small = math.prod(net.extremes(n)[1] for n in x.shape) <= _MOST_SCANNED
    choose = _by_scanning if is_short and is_small and axis < x.ndim - 1 else by_reducing
    value, label = choose(net, x, labels, axis, largest, takes_last_nan)
    return value, net.as_indices(label, labels.within)


def _by_scanning(
    net: Net, x: Tensor, labels: Tensor, axis: int, largest: bool, takes_last_nan: bool
) -> tuple[Tensor, Tensor]:
    """One pass over memory, with a few layers for each place. Every NaN takes over, so the last one met stays."""
    places = range(net.extremes(x.shape[axis])[0])
    entries = [[net.narrow(y, axis, n, 1) for y in (x, labels)] for n in (places if takes_last_nan else places[::-1])]
    best, label = entries[0]
    for value, its_label in entries[1:]:
        wins = net.gt(value, best) if largest else net.lt(value, best)
        if not takes_last_nan:
            wins = net.logical("OR", wins, net.eq(value, best))
        if x.dtype.is_floating_point:
            wins = net.logical("OR", wins, net.isnan(value))
        best, label = net.where(wins, value, best), net.where(wins, its_label, label)
    return best, label


def by_reducing(
    net: Net, x: Tensor, labels: Tensor, axis: int, largest: bool, takes_last_nan: bool
) -> tuple[Tensor, Tensor]:
    """Each element bids its label if it is the best, and less than 0 if it is NaN. The lowest bid wins."""
    bound = int(labels.limit)
    best = net.best("MAX" if largest else "MIN", x, [axis], keepdim=True)
    bids = net.where(net.eq(x, best), labels, bound)
    if not x.dtype.is_floating_point:
        return best, net.best("MIN", bids, [axis], keepdim=True)
    nan_bids = net.sub(-1, labels) if takes_last_nan else net.sub(labels, bound)
    bid = net.best("MIN", net.where(net.isnan(x), nan_bids, bids), [axis], keepdim=True)
    is_nan = net.lt(bid, 0)
    nan_label = net.sub(-1, bid) if takes_last_nan else net.add(bid, bound)
    return net.where(is_nan, math.nan, best), net.where(is_nan, nan_label, bid)


def _first_best(net: Net, x: Tensor, axis: int, largest: bool, keeps_axis: bool = True) -> Tensor:
    """Without `keeps_axis` the axis may be dropped, which saves the plugin a reshape."""
    length = x.shape[axis]
    if x.dtype.is_floating_point and not plugin_routes.obstacle(net.env, Argmax, x.shape):
        plugin_routes.note(net, "it reads the scores only once")
        keeps_axis |= x.ndim == 1
        (index,) = net.plugin(Argmax(x.dtype == torch.float16, axis, largest, keeps_axis), x)
        shape = [*x.shape[:axis], *[1] * keeps_axis, *x.shape[axis + 1 :]]
        return net.as_indices(net.with_shape(index, shape), length)
    positions = net.as_indices(net.along(net.positions(length), axis, x.ndim), length)
    labels = [best_of(net, strip, positions, axis, largest)[1] for strip in _strips(net, x, axis)]
    return labels[0] if len(labels) == 1 else net.as_indices(net.concat(labels, axis + 1), length)


def _strips(net: Net, x: Tensor, axis: int) -> list[Tensor]:
    """Cuts along the next axis, where that makes the scores few enough to be scanned."""
    shape = [length for length in x.shape if isinstance(length, int)]
    if len(shape) < x.ndim or axis == x.ndim - 1 or shape[axis] > _LONGEST_SCAN or math.prod(shape) <= _MOST_SCANNED:
        return [x]
    if net.env.options.int8_mode:  # a calibration file is for one set of layers
        return [x]
    rows = shape[axis + 1]
    count = math.ceil(rows / (_MOST_SCANNED * rows // math.prod(shape) or math.inf))
    if not 1 < count <= _MOST_STRIPS:
        return [x]
    edges = [rows * number // count for number in range(count + 1)]
    return [net.narrow(x, axis + 1, start, end - start) for start, end in zip(edges, edges[1:])]


@converter(aten.argmax.default, largest=True)
@converter(aten.argmin.default, largest=False)
def arg_best(net: Net, x: Tensor, dim: int | None = None, keepdim: bool = False, *, largest: bool) -> Tensor:
    if dim is None or x.ndim == 0:
        x, dim = net.reshape(x, [math.prod(x.shape)]), 0
    index = _first_best(net, net.as_number(x), axis_of(x, dim), largest, keepdim)
    return net.cast(net.reshape(index, net.result_shape), torch.int64)


@converter(aten.max.dim, largest=True)
@converter(aten.min.dim, largest=False)
def best_with_index(net: Net, x: Tensor, dim: int, keepdim: bool = False, *, largest: bool) -> list[Tensor]:
    numbers, axis = net.as_number(net.with_rank(x, 1)), axis_of(x, dim)
    index = _first_best(net, numbers, axis, largest)
    values = net.gather(numbers, axis, index)
    return [net.cast(net.reshape(y, net.result_shape), dtype) for y, dtype in ((values, x.dtype), (index, torch.int64))]
