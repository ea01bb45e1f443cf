"""Exact forms of the layers that lose NaN or infinities, for operands that may hold them."""

from __future__ import annotations

import functools
import math
from typing import Callable

import torch

from ._vocabulary import Net, Tensor


def keeping_nan(net: Net, x: Tensor, y: Tensor) -> Tensor:
    """`y` is a clipped `x`."""
    return net.where(net.isnan(x), x, y) if net.meets_non_finite() else y


def max_pooled(net: Net, x: Tensor, pool: Callable[[Tensor], Tensor]) -> Tensor:
    """The layer skips NaN, and starts from the lowest finite number. A second one finds where that tells."""
    y = pool(x)
    if not net.meets_non_finite():
        return y
    zero, one, two = (net.cast(number, x.dtype) for number in (0, 1, 2))
    if not net.meets_infinities():
        return net.where(net.gt(pool(net.where(net.isnan(x), one, zero)), 0.5), math.nan, y)
    ranks = pool(net.where(net.isnan(x), two, net.where(net.lt(x, torch.finfo(x.dtype).min), zero, one)))
    return net.where(net.gt(ranks, 1.5), math.nan, net.where(net.lt(ranks, 0.5), -math.inf, y))


def weighted_sums(
    net: Net, x: Tensor, weight: Tensor, bias: Tensor | None, product: Callable[[Tensor, Tensor, Tensor | None], Tensor]
) -> Tensor:
    """With constant weights, a kernel may turn NaN into -inf, or spread it beyond its window or group.

    So it gets finite values only, and further products find the sums that have other terms.
    """
    if weight.constant is None or not net.meets_non_finite():
        return product(x, weight, bias)
    zero, one = net.cast(0, x.dtype), net.cast(1, x.dtype)

    def reached(*terms: tuple[Tensor, torch.Tensor]) -> Tensor:
        """The sums in which some value of a kind meets some weight of a kind."""
        counts = [product(net.where(a, one, zero), net.constant(b.to(weight.dtype)), None) for a, b in terms]
        return net.gt(functools.reduce(net.add, counts), 0.5)

    weights, most, is_nan = weight.constant, torch.finfo(x.dtype).max, net.isnan(x)
    if not net.meets_infinities():
        finite = product(net.where(is_nan, zero, x), weight, bias)
        return net.where(reached((is_nan, torch.ones_like(weights))), math.nan, finite)
    # NaN counts as both infinities, and a weight of 0 has both signs.
    high, low = net.logical("OR", is_nan, net.gt(x, most)), net.logical("OR", is_nan, net.lt(x, -most))
    finite = product(net.where(net.logical("OR", high, low), zero, x), weight, bias)
    rises, falls = (reached((a, weights >= 0), (b, weights <= 0)) for a, b in ((high, low), (low, high)))
    if_falling = net.where(rises, math.nan, net.cast(-math.inf, x.dtype))
    return net.where(falls, if_falling, net.where(rises, math.inf, finite))
