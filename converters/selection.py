"""argmax, topk and their kin, with eager's ties, NaN and infinities.

ITopKLayer alone will not do: it skips NaN, gives the index -1 for a masked score, and promises nothing on ties.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import torch

from ._vocabulary import Dim, Net, Refused, Tensor, aten, axis_of, converter, fixed

_LARGEST_K = 3840
_HUGE = 2.0**100


def first_best(net: Net, x: Tensor, axis: int, largest: bool) -> Tensor:
    """The index of the first NaN, or else of the first best value, with the axis kept."""
    if x.dtype == torch.bool:
        x = net.cast(x, torch.int32)
    longest = net.extremes(x.shape[axis])[1]
    positions = net.reshape(net.positions(x.shape[axis]), [x.shape[axis]] + [1] * (x.ndim - axis - 1))
    best = net.best("MAX" if largest else "MIN", x, [axis], keepdim=True)
    # Each element bids its position if it is the best, and less than that if it is NaN. The lowest bid wins.
    bids = net.where(net.eq(x, best), positions, longest)
    if x.dtype.is_floating_point:
        bids = net.where(net.isnan(x), net.sub(positions, longest), bids)
    index = net.best("MIN", bids, [axis], keepdim=True)
    if x.dtype.is_floating_point:
        index = net.where(net.lt(index, 0), net.add(index, longest), index)
    return replace(index, limit=longest)


def _arg_best(net: Net, x: Tensor, dim: int | None = None, keepdim: bool = False, *, largest: bool) -> Tensor:
    if dim is None or x.ndim == 0:
        x, dim = net.reshape(x, [math.prod(x.shape)]), 0
    return net.cast(net.reshape(first_best(net, x, axis_of(x, dim), largest), net.result_shape), torch.int64)


def _best_with_index(net: Net, x: Tensor, dim: int, keepdim: bool = False, *, largest: bool) -> list[Tensor]:
    x = net.with_rank(x, max(x.ndim, 1))
    index = first_best(net, x, axis_of(x, dim), largest)
    values = net.gather(net.cast(x, torch.int32) if x.dtype == torch.bool else x, axis_of(x, dim), index)
    return [net.cast(net.reshape(y, net.result_shape), dtype) for y, dtype in ((values, x.dtype), (index, torch.int64))]


converter(aten.argmax.default)(partial(_arg_best, largest=True))
converter(aten.argmin.default)(partial(_arg_best, largest=False))
converter(aten.max.dim)(partial(_best_with_index, largest=True))
converter(aten.min.dim)(partial(_best_with_index, largest=False))


@converter(aten.topk.default)
def topk(net: Net, x: Tensor, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    """The result is always sorted, which `sorted=False` allows."""
    count = fixed(k, "k")
    if count > _LARGEST_K:
        raise Refused(f"k={count} is above TensorRT's limit of {_LARGEST_K}")
    if x.dtype in (torch.int32, torch.int64):
        raise Refused("topk of integers is not supported", "If they are below 2**24, take the topk of x.float().")
    # The layer wants two axes or more, and works only along the last four.
    axis = axis_of(x, dim) + max(2 - max(x.ndim, 1), 0)
    x = net.with_rank(x, max(x.ndim, 2))
    working_axis = axis if axis >= x.ndim - 4 else x.ndim - 1
    x = net.transpose(x, axis, working_axis)
    index = _ranked_indices(net, x, count, working_axis, largest)
    results = net.gather(x, working_axis, index), net.cast(index, torch.int64)
    return [net.reshape(net.transpose(y, axis, working_axis), net.result_shape) for y in results]


def _ranked_indices(net: Net, x: Tensor, k: int, axis: int, largest: bool) -> Tensor:
    """The layer sees only finite keys, in the order that torch gives the values: NaN above infinity."""
    scores = net.cast(x, torch.float32)
    is_nan = net.isnan(scores)

    def indices(keys: Tensor, nan_key: float) -> tuple[Tensor, Tensor]:
        clipped = net.minimum(net.maximum(keys, -_HUGE), _HUGE)
        return net.topk(net.where(is_nan, nan_key, clipped), k, axis, largest)

    if x.dtype != torch.float32:
        return indices(scores, 2 * _HUGE)[1]
    # Float32 has no keys to spare, so huge values tie in the first ranking. A second one orders just those,
    # scaled down. Both put the same number of them at each end, so the two can be merged place by place.
    ordinary = indices(scores, _HUGE)[1]
    is_ordinary = net.lt(net.unary("ABS", scores), _HUGE)
    huge_keys, huge = indices(net.where(is_ordinary, 0.0, net.mul(scores, 2.0**-64)), 2 * _HUGE)
    return net.where(net.eq(huge_keys, 0.0), ordinary, huge)
