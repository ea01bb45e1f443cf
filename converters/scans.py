"""Running sums and products. TensorRT has no layer for them before 10.8.

Within a block, each place reduces the values up to it. A product with a triangle of ones would spread NaN backwards.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from ._vocabulary import Net, Precision, Tensor, aten, axis_of, ceil_div, converter
from .padding import padded_along
from .reduction import product_along

_BLOCK = 32


def running(net: Net, x: Tensor, axis: int, multiplies: bool = False) -> Tensor:
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    rows = net.reshape(x, [outer, length, inner])
    return net.reshape(_scanned(net, rows, net.extremes(length)[1], multiplies), x.shape)


def trues_so_far(net: Net, mask: Tensor) -> Tensor:
    """For each element of the flattened mask, how many up to it are true."""
    return running(net, net.cast(net.reshape(mask, [math.prod(mask.shape)]), torch.int32), 0)


def _scanned(net: Net, rows: Tensor, longest: int, multiplies: bool) -> Tensor:
    """Along the middle of three axes."""
    (outer, length, inner), neutral = rows.shape, net.cast(int(multiplies), rows.dtype)
    block = min(longest, _BLOCK)
    blocks = 1 if longest <= _BLOCK else ceil_div(length, block)
    if blocks * block != length:
        rows = padded_along(net, rows, 1, 0, blocks * block - length, neutral)
    is_before = net.constant(torch.ones(block, block, dtype=torch.bool, device="cpu").tril().unsqueeze(-1))
    terms = net.where(is_before, net.reshape(rows, [outer * blocks, 1, block, inner]), neutral)
    within = product_along(net, terms, 2) if multiplies else net.sum(terms, [2], keepdim=True)
    within = net.reshape(within, [outer, blocks, block, inner])
    if longest > _BLOCK:
        totals = net.reshape(net.narrow(within, 2, block - 1, 1), [outer, blocks, inner])
        earlier = net.narrow(padded_along(net, totals, 1, 1, 0, neutral), 1, 0, blocks)
        carried = net.reshape(_scanned(net, earlier, -(-longest // block), multiplies), [outer, blocks, 1, inner])
        within = net.mul(within, carried) if multiplies else net.add(within, carried)
    return net.narrow(net.reshape(within, [outer, blocks * block, inner]), 1, 0, length)


@converter(aten.cumsum.default, precision=Precision.FLOAT32, multiplies=False)
@converter(aten.cumprod.default, precision=Precision.FLOAT32, multiplies=True)
def cumulative(net: Net, x: Tensor, dim: int, dtype: Any = None, *, multiplies: bool) -> Tensor:
    total_dtype = torch.float32 if net.result_dtype.is_floating_point else net.result_dtype
    x = net.cast(net.cast(x, dtype or x.dtype), total_dtype)
    return running(net, x, axis_of(x, dim), multiplies) if x.ndim else x
