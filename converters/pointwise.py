"""Arithmetic, element by element."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from ._vocabulary import Dim, Net, Operand, Precision, Refused, Size, Tensor, aten, ceil_div, converter


def _operands(net: Net, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    return net.cast(a, net.result_dtype), net.cast(b, net.result_dtype)


@converter(aten.add.Tensor, aten.add.Scalar)
def add(net: Net, x: Operand, other: Operand, alpha: Operand = 1) -> Tensor:
    x, other = _operands(net, x, other)
    return net.add(x, other if alpha == 1 else net.mul(other, net.cast(alpha, other.dtype)))


@converter(aten.sub.Tensor, aten.sub.Scalar)
def sub(net: Net, x: Operand, other: Operand, alpha: Operand = 1) -> Tensor:
    x, other = _operands(net, x, other)
    return net.sub(x, other if alpha == 1 else net.mul(other, alpha))


@converter(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(net: Net, x: Operand, other: Operand, alpha: Operand = 1) -> Tensor:
    return sub(net, other, x, alpha)


@converter(aten.mul.Tensor, aten.mul.Scalar)
def mul(net: Net, x: Operand, other: Operand) -> Tensor:
    return net.mul(*_operands(net, x, other))


@converter(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(net: Net, x: Operand, other: Operand, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode:
        return _integer_quotient(net, x, other, rounds_down=rounding_mode == "floor")
    return net.div(*_operands(net, x, other))


@converter(aten.floor_divide.default)
def _integer_quotient(net: Net, x: Operand, other: Operand, rounds_down: bool = True) -> Tensor:
    length = _as_length(net, other)
    x, other = _integer_operands(net, x, other)
    if length is not None and x.within is not None:
        return replace(net.quotient(x, other), within=ceil_div(x.within, length))
    if net.is_narrowed(x.dtype) and (other.constant is None or bool((other.constant == -1).any())):
        net.watch(net.div(net.cast(x, torch.float32), net.cast(other, torch.float32)))
    return net.divmod(x, other, has_negatives=True)[0] if rounds_down else net.quotient(x, other)


@converter(aten.remainder.Tensor, aten.remainder.Scalar)
def remainder(net: Net, x: Operand, other: Operand) -> Tensor:
    length = _as_length(net, other)
    x, other = _integer_operands(net, x, other)
    return replace(net.divmod(x, other, has_negatives=length is None or x.within is None)[1], within=length)


def _as_length(net: Net, divisor: Operand) -> Dim | None:
    """A flat index that is split by a positive length gives indices whose range is known too."""
    return divisor if isinstance(divisor, (int, Size)) and net.extremes(divisor)[0] > 0 else None


def _integer_operands(net: Net, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    if net.result_dtype not in (torch.int32, torch.int64):
        raise Refused("it is supported only for int32 and int64")
    return _operands(net, a, b)


@converter(aten.neg.default)
def neg(net: Net, x: Tensor) -> Tensor:
    return net.unary("NEG", x) if x.dtype.is_floating_point else net.sub(0, x)


@converter(aten.abs.default)
def abs_(net: Net, x: Tensor) -> Tensor:
    if x.dtype.is_floating_point:
        return net.unary("ABS", x)
    return x if x.dtype in (torch.uint8, torch.bool) else net.maximum(x, neg(net, x))


def _extreme(net: Net, x: Operand, other: Operand, *, largest: bool) -> Tensor:
    x, other = _operands(net, x, other)
    result = net.maximum(x, other) if largest else net.minimum(x, other)
    for operand in (x, other) if x.dtype.is_floating_point else ():
        if operand.constant is None or operand.constant.isnan().any():
            result = net.where(net.isnan(operand), operand, result)  # eager lets NaN through
    return result


converter(aten.maximum.default, aten.clamp_min.default, aten.clamp_min.Tensor)(partial(_extreme, largest=True))
converter(aten.minimum.default, aten.clamp_max.default, aten.clamp_max.Tensor)(partial(_extreme, largest=False))


@converter(aten.clamp.default, aten.clamp.Tensor)
def clamp(net: Net, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = x if min is None else _extreme(net, x, min, largest=True)
    return x if max is None else _extreme(net, x, max, largest=False)


@converter(aten.pow.Tensor_Scalar, precision=Precision.FLOAT32)
def pow_(net: Net, x: Tensor, exponent: Operand) -> Tensor:
    x = net.cast(x, net.result_dtype)
    if exponent in (1, 2, 3):
        return x if exponent == 1 else net.mul(x, x if exponent == 2 else net.mul(x, x))
    if not isinstance(exponent, (int, float)) or exponent == int(exponent):
        raise Refused("the only whole exponents supported are 1, 2 and 3")
    return net.unary("SQRT", x) if exponent == 0.5 else net.elementwise("POW", x, net.cast(exponent, x.dtype))


def _function(net: Net, x: Tensor, *, steps: tuple[str, ...]) -> Tensor:
    x = net.cast(x, net.result_dtype)
    for operation in steps:
        x = net.unary(operation, x)
    return x


def _rounding(net: Net, x: Tensor, *, operation: str) -> Tensor:
    return net.unary(operation, x) if x.dtype.is_floating_point else x


for _op, _steps in {
    aten.exp: ("EXP",),
    aten.log: ("LOG",),
    aten.sqrt: ("SQRT",),
    aten.rsqrt: ("SQRT", "RECIP"),
    aten.reciprocal: ("RECIP",),
    aten.erf: ("ERF",),
    aten.sin: ("SIN",),
    aten.cos: ("COS",),
}.items():
    converter(_op.default, precision=Precision.FLOAT32)(partial(_function, steps=_steps))
converter(aten.floor.default)(partial(_rounding, operation="FLOOR"))
converter(aten.ceil.default)(partial(_rounding, operation="CEIL"))
