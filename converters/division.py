"""Quotients and remainders, rounded as eager rounds them."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from torch2trt._ir.graph import Value
from torch2trt._lower.layers import is_narrowed
from torch2trt._trt import quirks

from ._vocabulary import Dim, Net, Operand, Precision, Size, Tensor, aten, ceil_div, converter
from .pointwise import trunc

_QUOTIENT_BITS, _DIGIT_BITS = 30, 10  # few digits, since the graph compiler's time triples with each
_MOST_EXPONENT = 100
_BEYOND = f"A remainder of floats needs a quotient below 2**{_QUOTIENT_BITS} and a divisor above 2**-{_MOST_EXPONENT}"


@converter(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(net: Net, x: Operand, other: Operand, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return floor_divide(net, x, other)
    if not net.result_dtype.is_floating_point:
        return _integer_quotient(net, x, other, rounds_down=False)
    is_plain, dtype = rounding_mode is None or net.env.options.has_first_layers, net.result_dtype
    x, other = (net.cast(x, dtype), net.cast(other, dtype)) if is_plain else _quotients_operands(net, x, other)
    if rounding_mode is None:
        return _true_quotient(net, x, other)
    quotient = net.div(x, other)
    eagers = net.node.outputs[0].dtype
    if eagers.itemsize == 2 and not (is_plain or _divides_by_a_number(net)):  # eager then rounds the quotient first
        quotient = net.rounded(quotient, eagers)
    nearest = net.unary("ROUND", quotient)  # the layer may round a whole quotient down
    return net.where(net.eq(net.mul(nearest, other), x), nearest, trunc(net, quotient))


def _true_quotient(net: Net, x: Tensor, other: Tensor) -> Tensor:
    is_one_number = other.constant is not None and other.constant.numel() == 1 and other.ndim <= x.ndim
    may_crash = is_one_number and x.constant is None and x.ndim > 2 and not net.env.options.has_first_layers
    if not (may_crash and quirks.CRASHES_ON_A_DIVIDED_CONVOLUTION):
        return net.div(x, other)
    assert other.constant is not None
    lengths = [(n, axis) for axis, n in enumerate(x.shape) if isinstance(n, int) and n > 1]
    if not lengths:
        return net.cast(net.mul(net.cast(x, torch.float32), net.constant(1 / other.constant.float())), x.dtype)
    length, axis = min(lengths)
    return net.div(x, net.along(net.constant(other.constant.flatten().repeat(length)), axis, x.ndim))


@converter(aten.floor_divide.default, precision=Precision.FLOAT32)
def floor_divide(net: Net, x: Operand, other: Operand) -> Tensor:
    if not net.result_dtype.is_floating_point:
        return _integer_quotient(net, x, other, rounds_down=True)
    x, other = _quotients_operands(net, x, other)
    if _is_power_of_two(other):
        return net.where(_is_infinite(net, x), math.nan, net.unary("FLOOR", net.div(x, other)))
    rest = _float_rest(net, x, other)
    whole = net.unary("ROUND", net.div(net.sub(x, rest), other))
    quotient = net.where(_has_other_sign(net, rest, other), net.sub(whole, 1), whole)
    return net.where(net.eq(other, 0), net.div(x, other), quotient)


@converter(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, precision=Precision.FLOAT32)
@converter(aten.fmod.Tensor, aten.fmod.Scalar, precision=Precision.FLOAT32, rounds_down=False)
def remainder(net: Net, x: Operand, other: Operand, *, rounds_down: bool = True) -> Tensor:
    """It has the divisor's sign if the quotient is rounded down, and otherwise the dividend's."""
    if not net.result_dtype.is_floating_point:
        return _integer_rest(net, x, other, rounds_down)
    x, other = _operands(net, x, other)
    rest = _float_rest(net, x, other)
    return net.where(_has_other_sign(net, rest, other), net.add(rest, other), rest) if rounds_down else rest


def _operands(net: Net, x: Operand, other: Operand) -> tuple[Tensor, Tensor]:
    """In a type that the layers divide. A number is first rounded to the result's type, as in eager."""
    eagers = net.node.outputs[0].dtype
    dtype = torch.float32 if eagers.is_floating_point else torch.int32 if eagers == torch.uint8 else eagers
    return net.cast(net.cast(x, eagers), dtype), net.cast(net.cast(other, eagers), dtype)


def _quotients_operands(net: Net, x: Operand, other: Operand) -> tuple[Tensor, Tensor]:
    """For a quotient of floats, unlike a remainder, eager takes a number in float32."""
    if net.env.options.has_first_layers or not _divides_by_a_number(net):
        return _operands(net, x, other)
    return net.cast(net.cast(x, net.node.outputs[0].dtype), torch.float32), net.cast(other, torch.float32)


def _divides_by_a_number(net: Net) -> bool:
    """To eager, a scalar tensor on the CPU is one too."""
    divisor = net.node.args[1]
    return not isinstance(divisor, Value) or (not divisor.shape and divisor.device.type == "cpu")


def _integer_operands(net: Net, x: Operand, other: Operand) -> tuple[Tensor, Tensor]:
    """For a divisor of 0, eager raises on the CPU and gives an arbitrary number on CUDA."""
    dividend, divisor = _operands(net, x, other)
    if _as_length(net, other) is None and 0 not in net.result_shape:
        is_zero = net.eq(divisor, 0)
        net.fail_where(is_zero, "An integer is divided by 0")
        divisor = net.where(is_zero, net.cast(1, divisor.dtype), divisor)
    return dividend, divisor


def _integer_quotient(net: Net, x: Operand, other: Operand, rounds_down: bool) -> Tensor:
    length = _as_length(net, other)
    x, other = _integer_operands(net, x, other)
    if length is not None and x.within is not None:
        return net.cast(replace(net.quotient(x, other), within=ceil_div(x.within, length)), net.result_dtype)
    if is_narrowed(x.dtype) and (other.constant is None or bool((other.constant == -1).any())):
        net.watch(net.div(net.cast(x, torch.float32), net.cast(other, torch.float32)))
    quotient = net.divmod(x, other, has_negatives=True)[0] if rounds_down else net.quotient(x, other)
    return net.cast(quotient, net.result_dtype)


def _integer_rest(net: Net, x: Operand, other: Operand, rounds_down: bool) -> Tensor:
    length = _as_length(net, other)
    x, other = _integer_operands(net, x, other)
    has_negatives = length is None or x.within is None
    rest = net.divmod(x, other, has_negatives=rounds_down and has_negatives)[1]
    return net.cast(replace(rest, within=length if rounds_down or not has_negatives else None), net.result_dtype)


def _as_length(net: Net, divisor: Operand) -> Dim | None:
    """A flat index that is split by a positive length gives indices whose range is known too."""
    return divisor if isinstance(divisor, (int, Size)) and net.extremes(divisor)[0] > 0 else None


def _float_rest(net: Net, x: Tensor, divisor: Tensor) -> Tensor:
    """C's fmod, by long division in which no product rounds. x - trunc(x / y) * y may be off by a whole y."""
    if _is_power_of_two(divisor):
        rest = net.sub(x, net.mul(trunc(net, net.div(x, divisor)), divisor))
        return net.where(_is_infinite(net, x), math.nan, rest)
    rest, unit = net.unary("ABS", x), net.unary("ABS", divisor)
    is_beyond = net.logical("OR", net.gt(net.div(rest, unit), 2.0**_QUOTIENT_BITS), net.lt(unit, 2.0**-_MOST_EXPONENT))
    is_defined = net.logical("AND", net.gt(unit, 0), net.unary("NOT", _is_infinite(net, x)))
    net.fail_where(net.logical("AND", is_beyond, is_defined), _BEYOND)
    high = _leading_bits(net, unit)
    low = net.sub(unit, high)
    for bit in reversed(range(0, _QUOTIENT_BITS, _DIGIT_BITS)):
        digit = net.mul(net.unary("ROUND", net.mul(net.div(rest, unit), 2.0**-bit)), 2.0**bit)
        rest = net.sub(net.sub(rest, net.mul(digit, high)), net.mul(digit, low))
    rest = net.mul(net.where(net.lt(rest, 0), net.add(rest, unit), rest), net.where(net.lt(x, 0), -1.0, 1.0))
    return net.where(is_defined, net.where(_is_infinite(net, divisor), x, rest), math.nan)


def _leading_bits(net: Net, x: Tensor) -> Tensor:
    """About 12 of them. A table gives the exact powers of two that POW does not promise."""
    exponents = torch.arange(-_MOST_EXPONENT, 128, device="cpu")
    place = net.unary("FLOOR", net.add(net.mul(net.unary("LOG", x), 1 / math.log(2)), _MOST_EXPONENT))
    place = net.clip(net.cast(net.clip(place, 0, len(exponents)), torch.int32), 0, len(exponents) - 1)
    tables = (net.constant(2.0 ** (side * (11 - exponents))) for side in (1, -1))
    up, down = (net.reshape(net.take(table, 0, net.with_rank(place, 1)), x.shape) for table in tables)
    return net.mul(net.unary("FLOOR", net.mul(x, up)), down)


def _is_power_of_two(divisor: Tensor) -> bool:
    """Then dividing is exact. From 1 up, it cannot overflow either."""
    values = divisor.constant
    return values is not None and bool(((values.frexp().mantissa == 0.5) & (values >= 1)).all())


def _is_infinite(net: Net, x: Tensor) -> Tensor:
    return net.gt(net.unary("ABS", x), torch.finfo(x.dtype).max)


def _has_other_sign(net: Net, rest: Tensor, divisor: Tensor) -> Tensor:
    return net.where(net.lt(divisor, 0), net.gt(rest, 0), net.lt(rest, 0))
