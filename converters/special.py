"""Special functions. Each is made smooth on a bounded range, where a polynomial is fitted to torch's own."""

from __future__ import annotations

import functools
import math
from typing import Callable

import numpy as np
import torch

from ._vocabulary import Net, Tensor, aten
from .functions import in_float32, log1p

Function = Callable[[torch.Tensor], torch.Tensor]
_DEGREE = 14


@functools.lru_cache(maxsize=None)
def _coefficients(function: Function) -> list[float]:
    """From the highest power down, for the range from -1 to 1."""
    points = np.polynomial.chebyshev.chebpts1(_DEGREE + 1)
    series = np.polynomial.chebyshev.chebfit(points, function(torch.from_numpy(points)).numpy(), _DEGREE)
    return list(map(float, np.polynomial.chebyshev.cheb2poly(series)[::-1]))


def _fitted(net: Net, function: Function, t: Tensor) -> Tensor:
    first, *others = _coefficients(function)
    return functools.reduce(lambda total, term: net.add(net.mul(total, t), term), others, net.cast(first, t.dtype))


def _of_any_size(net: Net, function: Function, size: Tensor) -> Tensor:
    """For a function that `_from_zero_up` has made."""
    return _fitted(net, function, net.sub(1.0, net.div(8.0, net.add(size, 4.0))))


def _from_zero_up(function: Function) -> Function:
    """Brings all that lies between 0 and infinity into the range from -1 to 1."""
    return lambda t: function(8 / (1 - t) - 4)


_ERFCX = _from_zero_up(lambda x: torch.special.erfcx(x) * (1 + x))
_I0E = _from_zero_up(lambda x: torch.special.i0e(x) * (1 + x).sqrt())


def _floats(net: Net, x: Tensor) -> tuple[Tensor, Tensor]:
    """In float32, and its magnitude."""
    x = net.cast(x, torch.float32)
    return x, net.unary("ABS", x)


def _scaled_tail(net: Net, size: Tensor) -> Tensor:
    """erfcx, from 0 up."""
    return net.div(_of_any_size(net, _ERFCX, size), net.add(size, 1.0))


def _tail(net: Net, size: Tensor) -> Tensor:
    """erfc, from 0 up. 1 - erf would have no digits left there."""
    return net.div(_scaled_tail(net, size), net.unary("EXP", net.mul(size, size)))


@in_float32(aten.erfc.default)
def erfc(net: Net, x: Tensor) -> Tensor:
    x, size = _floats(net, x)
    tail = _tail(net, size)
    return net.where(net.lt(x, 0), net.sub(2.0, tail), tail)


@in_float32(aten.special_erfcx.default)
def erfcx(net: Net, x: Tensor) -> Tensor:
    x, size = _floats(net, x)
    tail = _scaled_tail(net, size)
    return net.where(net.lt(x, 0), net.sub(net.mul(net.unary("EXP", net.mul(x, x)), 2.0), tail), tail)


@in_float32(aten.special_log_ndtr.default)
def log_ndtr(net: Net, x: Tensor) -> Tensor:
    x, size = _floats(net, x)
    size = net.mul(size, math.sqrt(0.5))
    below = net.sub(net.unary("LOG", net.mul(_scaled_tail(net, size), 0.5)), net.mul(size, size))
    return net.where(net.lt(x, 0), below, log1p(net, net.mul(_tail(net, size), -0.5)))


def _erfinv_over_x(depth: torch.Tensor) -> torch.Tensor:
    """`depth` is the root of -log(1 - x²), which stays below 4 in float32."""
    x = (-torch.expm1(-(depth**2))).sqrt()
    return x.erfinv() / x


_NEAR_ERFINV, _FAR_ERFINV = (lambda t: _erfinv_over_x(t + 1)), (lambda t: _erfinv_over_x(t + 3))


@in_float32(aten.erfinv.default)
def erfinv(net: Net, x: Tensor) -> Tensor:
    x, size = _floats(net, x)
    depth = net.unary("SQRT", net.unary("ABS", net.unary("LOG", net.mul(net.sub(1.0, x), net.add(x, 1.0)))))
    near, far = _fitted(net, _NEAR_ERFINV, net.sub(depth, 1.0)), _fitted(net, _FAR_ERFINV, net.sub(depth, 3.0))
    return net.mul(x, net.where(net.eq(size, 1), math.inf, net.where(net.lt(depth, 2), near, far)))


@in_float32(aten.special_i0e.default)
def i0e(net: Net, x: Tensor) -> Tensor:
    size = _floats(net, x)[1]
    return net.div(_of_any_size(net, _I0E, size), net.unary("SQRT", net.add(size, 1.0)))


@in_float32(aten.i0.default, aten.special_modified_bessel_i0.default)
def i0(net: Net, x: Tensor) -> Tensor:
    return net.mul(i0e(net, x), net.unary("EXP", _floats(net, x)[1]))
