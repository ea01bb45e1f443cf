"""Powers, logarithms and trigonometry. All of them compute in float32."""

from __future__ import annotations

import math
from functools import partial
from typing import Sequence

import torch

from torch2trt._trt import quirks

from ._vocabulary import Net, Operand, Precision, Refused, Tensor, aten, converter

_LARGEST_MULTIPLIED_OUT = 64
_SERIES_RANGE = 1 / 16  # nearer to 0, adding 1 would lose digits
_FLOAT_MAX = torch.finfo(torch.float32).max
_PARTS_OF_PI = 3.140625, 2029 / 2**21, math.pi - 3.140625 - 2029 / 2**21  # the first two multiply exactly
in_float32 = partial(converter, precision=Precision.FLOAT32)


@in_float32(aten.rsqrt.default, steps=("SQRT", "RECIP"))
@in_float32(aten.reciprocal.default, steps=("RECIP",))
def unary(net: Net, x: Tensor, *, steps: tuple[str, ...]) -> Tensor:
    x = net.cast(x, net.result_dtype)
    for operation in steps:
        x = net.unary(operation, x)
    return x


for _name in "exp log sqrt erf sin cos sinh cosh asin acos atan asinh acosh atanh".split():  # noqa: SIM905
    in_float32(getattr(aten, _name).default, steps=(_name.upper(),))(unary)


@in_float32(aten.tan.default)
def tan(net: Net, x: Tensor) -> Tensor:
    x = net.cast(x, net.result_dtype)
    y = net.unary("TAN", x)
    if net.env.options.has_first_layers or not quirks.TAN_LOSES_DIGITS_AT_POLES:
        return y
    turns, rest = net.add(net.unary("FLOOR", net.mul(x, 1 / math.pi)), 0.5), x
    for part in _PARTS_OF_PI:
        rest = net.sub(rest, net.mul(turns, part))
    series = net.sub(net.mul(rest, net.add(net.mul(net.mul(rest, rest), 1 / 45), 1 / 3)), net.unary("RECIP", rest))
    is_near = net.all_of([net.lt(net.unary("ABS", rest), 1 / 8), net.lt(net.unary("ABS", turns), 2**11)])
    return net.where(is_near, series, y)


def _near_zero(net: Net, x: Tensor, terms: Sequence[float], otherwise: Tensor) -> Tensor:
    """`terms` are the coefficients of x, x**2 and so on."""
    series = net.mul(x, terms[-1])
    for term in reversed(terms[:-1]):
        series = net.mul(x, net.add(series, term))
    return net.where(net.lt(net.unary("ABS", x), _SERIES_RANGE), series, otherwise)


@in_float32(aten.expm1.default)
def expm1(net: Net, x: Tensor) -> Tensor:
    x = net.cast(x, torch.float32)
    return _near_zero(net, x, [1 / math.factorial(n) for n in range(1, 6)], net.sub(net.unary("EXP", x), 1))


@in_float32(aten.log1p.default)
def log1p(net: Net, x: Tensor) -> Tensor:
    x = net.cast(x, torch.float32)
    return _near_zero(net, x, [-((-1) ** n) / n for n in range(1, 7)], net.unary("LOG", net.add(x, 1)))


@in_float32(aten.log2.default, base=2)
@in_float32(aten.log10.default, base=10)
def logarithm(net: Net, x: Tensor, *, base: int) -> Tensor:
    """Models take the floor of these, so a power of the base must give a whole number."""
    y = net.mul(net.unary("LOG", net.cast(x, torch.float32)), 1 / math.log(base))
    whole = net.unary("ROUND", y)
    return net.where(net.lt(net.unary("ABS", net.sub(y, whole)), net.mul(net.unary("ABS", y), 2.0**-22)), whole, y)


@in_float32(aten.exp2.default)
def exp2(net: Net, x: Tensor) -> Tensor:
    return pow_(net, 2, x)


@in_float32(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def pow_(net: Net, x: Operand, exponent: Operand) -> Tensor:
    dtype = torch.float32 if net.result_dtype.is_floating_point else net.result_dtype
    return power(net, net.cast(x, dtype), exponent)


def power(net: Net, x: Tensor, exponent: Operand) -> Tensor:
    if isinstance(exponent, (int, float)):
        if abs(exponent) <= _LARGEST_MULTIPLIED_OUT and exponent == int(exponent):
            return _whole_power(net, x if exponent >= 0 else net.unary("RECIP", x), abs(int(exponent)))
        if abs(exponent) == 0.5:
            return net.unary("SQRT", x) if exponent > 0 else net.unary("RECIP", net.unary("SQRT", x))
        if math.isfinite(exponent) and exponent != int(exponent):
            return net.elementwise("POW", x, net.cast(exponent, x.dtype))
    if not x.dtype.is_floating_point:
        raise Refused(f"an integer's exponent must be a number up to {_LARGEST_MULTIPLIED_OUT}", "Use floats.")
    return _any_power(net, x, net.cast(exponent, x.dtype))


def _whole_power(net: Net, x: Tensor, exponent: int) -> Tensor:
    if exponent < 2:
        return x if exponent else net.expand(net.cast(1, x.dtype), x.shape)
    root = _whole_power(net, x, exponent // 2)
    return net.mul(x, net.mul(root, root)) if exponent % 2 else net.mul(root, root)


def _any_power(net: Net, x: Tensor, exponent: Tensor) -> Tensor:
    """The layer is shown no negative base, and its rounding is kept out of powers of whole numbers."""

    def is_whole(y: Tensor) -> Tensor:
        return net.eq(net.unary("FLOOR", y), y)

    base = net.magnitude(x)
    size = net.elementwise("POW", base, exponent)
    is_exact = net.all_of([is_whole(base), is_whole(exponent), net.gt(exponent, 0)])
    size = net.where(is_exact, net.unary("ROUND", size), size)
    size = net.where(net.logical("OR", net.eq(exponent, 0), net.eq(base, 1)), 1.0, size)
    if x.constant is not None and bool((x.constant > 0).all()):
        return size
    is_odd = net.logical("AND", is_whole(exponent), net.unary("NOT", is_whole(net.mul(exponent, 0.5))))
    signed = net.where(net.logical("AND", is_odd, _has_sign(net, x)), net.unary("NEG", size), size)
    tests_of_complex = [net.lt(x, 0), net.unary("NOT", net.gt(base, _FLOAT_MAX)), net.unary("NOT", is_whole(exponent))]
    return net.where(net.all_of(tests_of_complex), math.nan, signed)


def _has_sign(net: Net, x: Tensor) -> Tensor:
    """True for -0 too."""
    return net.logical("OR", net.lt(x, 0), net.lt(net.unary("RECIP", x), 0))


@in_float32(aten.atan2.default)
def atan2(net: Net, y: Tensor, x: Tensor) -> Tensor:
    y, x = net.cast(y, torch.float32), net.cast(x, torch.float32)
    rise, run = net.magnitude(y), net.magnitude(x)
    slope = net.where(net.eq(rise, run), net.cast(net.gt(rise, 0), torch.float32), net.div(rise, run))  # 0/0, inf/inf
    angle = net.unary("ATAN", slope)
    angle = net.where(_has_sign(net, x), net.sub(math.pi, angle), angle)
    return net.where(_has_sign(net, y), net.unary("NEG", angle), angle)


@in_float32(aten.signbit.default)
def signbit(net: Net, x: Operand) -> Tensor:
    return _sign_bit(net, x)


@in_float32(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(net: Net, x: Tensor, other: Operand) -> Tensor:
    size = net.magnitude(net.cast(x, torch.float32))
    return net.where(_sign_bit(net, other, onto=size), net.unary("NEG", size), size)


def _sign_bit(net: Net, operand: Operand, onto: Tensor | None = None) -> Tensor:
    """No layer shows the sign of NaN, which an x86 CPU sets in 0 / 0. It does not matter if it goes `onto` NaN."""
    x = net.cast(operand, torch.float32)
    if x.constant is not None:
        return net.constant(x.constant.signbit())
    if isinstance(operand, Tensor) and operand.dtype.is_floating_point:
        is_read = net.isnan(x)
        if onto is not None:
            is_read = net.logical("AND", is_read, net.unary("NOT", net.isnan(onto)))
        net.fail_where(is_read, "An engine cannot read the sign of NaN. Put nan_to_num before the operation")
    return _has_sign(net, x)


@in_float32(aten.angle.default)
def angle(net: Net, x: Tensor) -> Tensor:
    x = net.cast(x, torch.float32)
    return net.where(net.isnan(x), x, net.where(net.lt(x, 0), math.pi, 0.0))


@in_float32(aten.hypot.default)
def hypot(net: Net, a: Tensor, b: Tensor) -> Tensor:
    a, b = (net.magnitude(net.cast(x, torch.float32)) for x in (a, b))
    is_first = net.logical("OR", net.gt(a, b), net.gt(a, _FLOAT_MAX))
    long, short = net.where(is_first, a, b), net.where(is_first, b, a)
    ratio = net.div(short, long)
    length = net.mul(long, net.unary("SQRT", net.add(net.mul(ratio, ratio), 1)))
    return net.where(net.logical("OR", net.eq(short, 0), net.gt(long, _FLOAT_MAX)), long, length)
