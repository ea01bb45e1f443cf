"""What sorted values answer: `searchsorted`, `bucketize`, medians, `kthvalue` and `bincount`."""

from __future__ import annotations

import math

import torch

from torch2trt._ir.counting import BINCOUNT, TOO_FEW_BINS
from torch2trt._ir.registry import decomposition

from .._vocabulary import Dim, Net, Operand, Precision, Refused, Tensor, aten, axis_of, converter, with_item
from ..scattering import index_reduce
from .ranking import in_order

_MOST_PAIRS = 1 << 22  # beyond which a sort counts faster than comparing each value with each bin


@converter(aten.searchsorted.Tensor, aten.searchsorted.Scalar, precision=Precision.EAGER)
def searchsorted(
    net: Net,
    edges: Tensor,
    x: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    edges, values = map(net.as_number, net.promote(edges, x))
    if 0 in (*edges.shape, *values.shape):
        return net.expand(net.cast(0, net.result_dtype), net.result_shape)
    if sorter:
        edges = net.gather(edges, edges.ndim - 1, net.checked_indices(sorter, edges.shape[-1]))
    places = _bisected(net, edges, net.with_rank(values, 1), right or side == "right")
    return net.cast(net.reshape(places, net.result_shape), net.result_dtype)


@decomposition(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: torch.Tensor, edges: torch.Tensor, out_int32: bool = False, right: bool = False) -> torch.Tensor:
    """For what PyTorch's own does not cover, such as a dynamic number of edges."""
    return torch.searchsorted(edges, x, out_int32=out_int32, right=right)


def _bisected(net: Net, edges: Tensor, x: Tensor, passes_equals: bool) -> Tensor:
    """It looks at the edges that eager does, and so agrees with it for NaN and for edges that are out of order."""
    length = edges.shape[-1]
    low, high = (net.expand(net.cast(end, torch.int32), x.shape) for end in (0, length))
    for _ in range(net.extremes(length)[1].bit_length()):
        middle = net.quotient(net.add(low, high), 2)
        index = net.minimum(middle, length - 1)
        edge = net.take(edges, 0, index) if edges.ndim == 1 else net.gather(edges, edges.ndim - 1, index)
        is_above = net.gt(edge, x) if passes_equals else net.logical("OR", net.gt(edge, x), net.eq(edge, x))
        low, high = net.where(is_above, low, net.minimum(net.add(middle, 1), high)), net.where(is_above, middle, high)
    return net.as_indices(low, length + 1)


@converter(aten.median.default, aten.median.dim, skips_nan=False)
@converter(aten.nanmedian.default, aten.nanmedian.dim, skips_nan=True)
def median(net: Net, x: Tensor, dim: int | None = None, keepdim: bool = False, *, skips_nan: bool) -> list[Tensor]:
    """The lower of the two middle values. NaN sorts last."""
    if dim is None or not x.ndim:
        x, dim = net.reshape(x, [math.prod(x.shape)]), 0
    axis, length = axis_of(x, dim), x.shape[dim]
    if length == 0:
        raise Refused("it has no values")
    place = net.cast((length - 1) // 2, torch.int32)
    if x.dtype.is_floating_point:
        numbers = net.sub(length, net.sum(net.cast(net.isnan(x), torch.int32), [axis], keepdim=True))
        middle = net.quotient(net.maximum(net.sub(numbers, 1), 0), 2)
        place = middle if skips_nan else net.where(net.lt(numbers, length), numbers, middle)
    return _at_rank(net, x, axis, place)


@converter(aten.kthvalue.default)
def kthvalue(net: Net, x: Tensor, k: Dim, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    x, axis = net.with_rank(x, 1), axis_of(x, dim)
    if not net.is_at_most(k, x.shape[axis]):
        return _at_rank(net, x, axis, net.checked_indices(net.cast(k - 1, torch.int32), x.shape[axis]))
    return _at_rank(net, x, axis, net.cast(k - 1, torch.int32))


def _at_rank(net: Net, x: Tensor, axis: int, place: Tensor) -> list[Tensor]:
    place = net.expand(place, with_item(x.shape, axis, 1))
    return [net.reshape(net.gather(y, axis, place), net.result_shape) for y in in_order(net, x, axis)]


@converter(BINCOUNT, precision=Precision.EAGER)
def bincount(net: Net, labels: Tensor, weights: Tensor | None, bins: Dim) -> Tensor:
    zeros = net.expand(net.cast(0, net.result_dtype), [bins])
    if 0 in labels.shape:
        return zeros
    labels = net.cast(labels, torch.int32) if labels.dtype == torch.uint8 else labels
    safe = net.clip(labels, 0, bins - 1)
    net.fail_where(net.ne(labels, safe), f"{TOO_FEW_BINS},")
    safe = net.as_indices(net.cast(safe, torch.int32), bins)
    if weights or net.extremes(bins)[1] * net.extremes(labels.shape[0])[1] <= _MOST_PAIRS:
        return index_reduce(net, zeros, 0, safe, weights or 1, "sum", include_self=False)
    below = _bisected(net, in_order(net, safe, 0)[0], net.positions(bins + 1), passes_equals=False)
    return net.cast(net.sub(net.narrow(below, 0, 1, bins), net.narrow(below, 0, 0, bins)), torch.int64)
