"""Writing at indices. Where two values go to one place, eager on CUDA keeps either, and so does the layer."""

from __future__ import annotations

import math
from typing import Sequence

import torch

from ._vocabulary import Dim, Net, Operand, Refused, Tensor, aten, axis_of, converter, taken, with_item
from .indexing import joined
from .layout import slice_scatter
from .reduction import extreme, product_along
from .scans import trues_so_far

_MOST_PAIRS = 1 << 28
_OPPOSITES = {"amax": "MIN", "amin": "MAX"}
_OLD_NAMES = {"add": "sum", "multiply": "prod"}


def _written(
    net: Net, x: Tensor, axis: int, index: Tensor, values: Tensor, reduce: str | None, include_self: bool = True
) -> Tensor:
    """`index` is known to be in range, and broadcasts against `values`, which are like `x` but along `axis`."""
    numbers, values = net.as_number(x), net.as_number(net.cast(values, x.dtype))
    if reduce is None:
        return net.cast(net.scatter(numbers, axis, net.expand(index, values.shape), values), x.dtype)
    dtype = torch.float32 if x.dtype.is_floating_point else numbers.dtype
    numbers, values = net.cast(numbers, dtype), net.cast(values, dtype)
    return net.cast(_reduced(net, numbers, values, axis, index, reduce, include_self), x.dtype)


def _reduced(net: Net, x: Tensor, values: Tensor, axis: int, index: Tensor, reduce: str, include_self: bool) -> Tensor:
    """The layer cannot accumulate, so each place is compared with each index."""
    if math.prod(net.extremes(length)[1] for length in (*x.shape, values.shape[axis])) > _MOST_PAIRS:
        raise Refused(f"accumulating compares every place with every index, and is limited to {_MOST_PAIRS:,} pairs")

    def spread(y: Tensor) -> Tensor:
        return net.reshape(y, [*y.shape[: axis + 1], 1, *y.shape[axis + 1 :]])

    hits = net.eq(spread(index), net.along(net.positions(x.shape[axis]), axis + 1, x.ndim + 1))
    filler = net.cast(int(reduce == "prod"), x.dtype)
    if reduce in _OPPOSITES:  # the worst of the values changes no extreme
        filler = spread(net.best(_OPPOSITES[reduce], values, [axis], keepdim=True))
    terms = net.where(hits, spread(values), filler)
    if include_self:
        terms = net.concat([terms, net.reshape(x, with_item(terms.shape, axis, 1))], axis)
    if reduce in _OPPOSITES:
        result = extreme(net, terms, [axis], operation=reduce[1:].upper())
    elif reduce == "prod":
        result = net.reshape(product_along(net, terms, axis), x.shape)
    else:
        result = net.sum(terms, [axis], keepdim=False)
    if reduce == "sum" and include_self:
        return result
    counts = net.sum(net.cast(hits, torch.int32), [axis], keepdim=False)
    if reduce == "mean":
        divisor = net.cast(net.maximum(net.add(counts, int(include_self)), 1), x.dtype)
        if x.dtype.is_floating_point:
            result = net.div(result, divisor)
        else:  # the sum wraps in eager's dtype before it is divided
            result = net.divmod(net.cast(net.cast(result, net.node.outputs[0].dtype), x.dtype), divisor, True)[0]
    return net.where(net.gt(counts, 0), result, x)


@converter(aten.scatter.src, aten.scatter.value)
@converter(aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two)
@converter(aten.scatter_add.default, reduce="sum")
def scatter(
    net: Net, x: Tensor, dim: int, index: Tensor, source: Operand, reduce: str | None = None, include_self: bool = True
) -> Tensor:
    if 0 in index.shape:
        return x
    axis, rank = axis_of(x, dim), max(x.ndim, 1)
    index, values = net.with_rank(index, rank), net.with_rank(net.cast(source, x.dtype), rank)
    # torch lets the index be shorter than the others, and TensorRT does not.
    corners = [net.with_rank(x, rank)]
    for other, length in enumerate(index.shape):
        values = net.narrow(values, other, 0, length) if isinstance(source, Tensor) else values
        corners.append(corners[-1] if other == axis else net.narrow(corners[-1], other, 0, length))
    safe, values = net.checked_indices(index, corners[0].shape[axis]), net.expand(values, index.shape)
    y = _written(net, corners.pop(), axis, safe, values, _OLD_NAMES.get(reduce or "", reduce), include_self)
    for other in reversed(range(rank)):
        y = slice_scatter(net, corners[other], y, other)
    return net.reshape(y, x.shape)


@converter(aten.index_copy.default, aten.index_reduce.default)
@converter(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor, counts_from_end=True)
def index_reduce(
    net: Net,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
    counts_from_end: bool = False,
) -> Tensor:
    values = net.cast(source, x.dtype)
    if 0 in index.shape:
        return x
    axis, target, index = axis_of(x, dim), net.with_rank(x, 1), net.with_rank(index, 1)
    safe = net.along(net.checked_indices(index, target.shape[axis], counts_from_end), axis, target.ndim)
    values = net.expand(values, with_item(target.shape, axis, index.shape[0]))
    return net.reshape(_written(net, target, axis, safe, values, reduce, include_self), x.shape)


@converter(aten.index_add.default)
def index_add(net: Net, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Operand = 1) -> Tensor:
    return index_reduce(net, x, dim, index, net.mul(source, net.cast(alpha, source.dtype)), "sum")


@converter(aten.index_put.default, "aten::_unsafe_index_put")  # by name, as JetPack 5's torch may lack it
def index_put(
    net: Net, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    given, values = {axis: index for axis, index in enumerate(indices) if index}, net.cast(values, x.dtype)
    if any(0 in index.shape for index in given.values()):
        return x
    if len(given) == 1 and next(iter(given.values())).dtype in (torch.bool, torch.uint8):
        return _put_by_mask(net, x, *given.popitem(), values, accumulate)
    source, axis, flat, order = joined(net, x, indices)
    before, after, count = source.shape[:axis], source.shape[axis + 1 :], math.prod(flat.shape)
    values = _broadcast(net, values, [*before, *flat.shape[: max(index.ndim for index in given.values())], *after])
    index = net.along(net.reshape(flat, [count]), axis, source.ndim)
    values = net.cast(net.reshape(values, [*before, count, *after]), source.dtype)
    y = _written(net, source, axis, index, values, "sum" if accumulate else None)
    y = net.reshape(y, [x.shape[n] for n in order])
    return net.cast(net.permute(y, [order.index(n) for n in range(x.ndim)]), x.dtype)


def _broadcast(net: Net, values: Tensor, shape: Sequence[Dim]) -> Tensor:
    """An assignment also drops leading axes of length 1."""
    return net.expand(net.reshape(values, values.shape[max(values.ndim - len(shape), 0) :]), shape)


def _put_by_mask(net: Net, x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
    is_chosen, length = net.cast(mask, torch.bool), math.prod(mask.shape)
    count = values.shape[-len(after) - 1] if values.ndim > len(after) else 1
    values = _broadcast(net, values, [*before, count, *after])
    if count == 1:
        values = net.reshape(values, [*before, *[1] * mask.ndim, *after])
    else:
        ranks = trues_so_far(net, is_chosen)
        chosen = net.narrow(ranks, 0, length - 1, 1)
        net.fail_where(net.ne(chosen, count), "A mask does not choose one place for each value")
        values = net.reshape(taken(net, values, axis, net.clip(net.sub(ranks, 1), 0, count - 1)), x.shape)
    return net.where(net.along(is_chosen, axis, x.ndim), net.add(x, values) if accumulate else values, x)


@converter(aten.masked_scatter.default)
def masked_scatter(net: Net, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape, count = net.result_shape, math.prod(source.shape)
    is_chosen = net.expand(net.cast(mask, torch.bool), shape)
    ranks = trues_so_far(net, is_chosen)
    places = net.checked_indices(net.maximum(net.sub(ranks, 1), 0), count)
    return net.where(is_chosen, net.reshape(taken(net, net.reshape(source, [count]), 0, places), shape), x)


@converter(aten.put.default)
def put(net: Net, x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat, index, source = (net.reshape(y, [math.prod(y.shape)]) for y in (x, index, source))
    return net.reshape(index_put(net, flat, [index], source, accumulate), x.shape)
