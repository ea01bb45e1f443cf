"""Running sums, products and extremes. TensorRT has no layer for them before 10.8.

Within a block, each place reduces the values up to it. A product with a triangle of ones would spread NaN backwards.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from torch2trt._lower.layers import storage_dtype

from ._vocabulary import Net, Precision, Tensor, aten, axis_of, ceil_div, converter
from .padding import padded_along
from .reduction import product_along

_BLOCK = 32


def running(net: Net, x: Tensor, axis: int, operation: str = "SUM") -> Tensor:
    """`operation` is "SUM", "PROD", "MAX" or "MIN". The last two skip NaN."""
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    rows = net.reshape(x, [outer, length, inner])
    return net.reshape(_scanned(net, rows, net.extremes(length)[1], operation), x.shape)


def trues_so_far(net: Net, mask: Tensor) -> Tensor:
    """For each element of the flattened mask, how many up to it are true."""
    return running(net, net.cast(net.reshape(mask, [math.prod(mask.shape)]), torch.int32), 0)


def _scanned(net: Net, rows: Tensor, longest: int, operation: str) -> Tensor:
    """Along the middle of three axes."""
    (outer, length, inner), neutral = rows.shape, net.cast(_neutral(rows, operation), rows.dtype)
    block = min(longest, _BLOCK)
    blocks = 1 if longest <= _BLOCK else ceil_div(length, block)
    if blocks * block != length:
        rows = padded_along(net, rows, 1, 0, blocks * block - length, neutral)
    is_before = net.constant(torch.ones(block, block, dtype=torch.bool, device="cpu").tril().unsqueeze(-1))
    terms = net.where(is_before, net.reshape(rows, [outer * blocks, 1, block, inner]), neutral)
    within = net.reshape(_reduced(net, terms, operation), [outer, blocks, block, inner])
    if longest > _BLOCK:
        totals = net.reshape(net.narrow(within, 2, block - 1, 1), [outer, blocks, inner])
        earlier = net.narrow(padded_along(net, totals, 1, 1, 0, neutral), 1, 0, blocks)
        carried = net.reshape(_scanned(net, earlier, -(-longest // block), operation), [outer, blocks, 1, inner])
        within = {"SUM": net.add, "PROD": net.mul, "MAX": net.maximum, "MIN": net.minimum}[operation](within, carried)
    return net.narrow(net.reshape(within, [outer, blocks * block, inner]), 1, 0, length)


def _neutral(x: Tensor, operation: str) -> float:
    if operation in ("SUM", "PROD"):
        return int(operation == "PROD")
    if x.dtype.is_floating_point:
        return -math.inf if operation == "MAX" else math.inf
    held = torch.iinfo(storage_dtype(x.dtype))
    return int(max(-x.limit, held.min) if operation == "MAX" else min(x.limit, held.max))


def _reduced(net: Net, terms: Tensor, operation: str) -> Tensor:
    if operation in ("MAX", "MIN"):
        return net.best(operation, terms, [2], keepdim=True)
    return product_along(net, terms, 2) if operation == "PROD" else net.sum(terms, [2], keepdim=True)


@converter(aten.cumsum.default, precision=Precision.FLOAT32, operation="SUM")
@converter(aten.cumprod.default, precision=Precision.FLOAT32, operation="PROD")
def cumulative(net: Net, x: Tensor, dim: int, dtype: Any = None, *, operation: str) -> Tensor:
    total_dtype = torch.float32 if net.result_dtype.is_floating_point else net.result_dtype
    x = net.cast(net.cast(x, dtype or x.dtype), total_dtype)
    return running(net, x, axis_of(x, dim), operation) if x.ndim else x


@converter(aten.cummax.default, operation="MAX")
@converter(aten.cummin.default, operation="MIN")
def running_best(net: Net, x: Tensor, dim: int, *, operation: str) -> list[Tensor]:
    """The last NaN so far, or else the last best value."""
    is_small = x.dtype in (torch.bool, torch.uint8)
    numbers, axis = net.with_rank(net.cast(x, torch.int32) if is_small else x, 1), axis_of(x, dim)
    length = numbers.shape[axis]
    places = net.along(net.positions(length), axis, numbers.ndim)
    bids = net.where(net.eq(numbers, running(net, numbers, axis, operation)), places, 0)
    if x.dtype.is_floating_point:
        bids = net.where(net.isnan(numbers), net.add(places, length), bids)
    index = running(net, bids, axis, "MAX")
    index = net.as_indices(net.where(net.lt(index, length), index, net.sub(index, length)), length)
    results = (net.gather(numbers, axis, index), x.dtype), (index, torch.int64)
    return [net.cast(net.reshape(y, x.shape), dtype) for y, dtype in results]
