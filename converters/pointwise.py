"""Arithmetic, element by element."""

from __future__ import annotations

import torch

from ._vocabulary import Net, Operand, Precision, Tensor, aten, converter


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


@converter(aten.neg.default, aten._neg_view.default)
def neg(net: Net, x: Tensor) -> Tensor:
    return net.unary("NEG", x) if x.dtype.is_floating_point else net.sub(0, x)


@converter(aten.abs.default)
def abs_(net: Net, x: Tensor) -> Tensor:
    if x.dtype.is_floating_point:
        return net.magnitude(x)
    return x if x.dtype in (torch.uint8, torch.bool) else net.maximum(x, neg(net, x))


@converter(aten.maximum.default, aten.clamp_min.default, aten.clamp_min.Tensor, largest=True)
@converter(aten.minimum.default, aten.clamp_max.default, aten.clamp_max.Tensor, largest=False)
def extreme(net: Net, x: Operand, other: Operand, *, largest: bool) -> Tensor:
    x, other = _operands(net, x, other)
    result = net.maximum(x, other) if largest else net.minimum(x, other)
    for operand in (x, other) if x.dtype.is_floating_point else ():
        if operand.constant is None or operand.constant.isnan().any():
            result = net.where(net.isnan(operand), operand, result)  # eager lets NaN through
    return result


@converter(aten.clamp.default, aten.clamp.Tensor)
def clamp(net: Net, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = x if min is None else extreme(net, x, min, largest=True)
    return x if max is None else extreme(net, x, max, largest=False)


@converter(aten.fmax.default, largest=True)
@converter(aten.fmin.default, largest=False)
def extreme_number(net: Net, x: Tensor, other: Tensor, *, largest: bool) -> Tensor:
    """NaN gives way to a number."""
    x, other = _operands(net, x, other)
    result = net.maximum(x, other) if largest else net.minimum(x, other)
    if not x.dtype.is_floating_point:
        return result
    return net.where(net.isnan(x), other, net.where(net.isnan(other), x, result))


@converter(aten.sign.default, aten.sgn.default)
def sign(net: Net, x: Tensor) -> Tensor:
    """NaN gives 0, as in eager."""
    if x.dtype == torch.bool:
        return x
    return net.sub(net.cast(net.gt(x, 0), x.dtype), net.cast(net.lt(x, 0), x.dtype))


@converter(aten.floor.default, operation="FLOOR")
@converter(aten.ceil.default, operation="CEIL")
@converter(aten.round.default, operation="ROUND")
def rounded(net: Net, x: Tensor, *, operation: str) -> Tensor:
    return net.unary(operation, x) if x.dtype.is_floating_point else x


@converter(aten.round.decimals, precision=Precision.FLOAT32)
def round_to_decimals(net: Net, x: Tensor, decimals: int) -> Tensor:
    there, back = (net.div, net.mul) if decimals < 0 else (net.mul, net.div)
    return back(net.unary("ROUND", there(x, 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


@converter(aten.trunc.default)
def trunc(net: Net, x: Tensor) -> Tensor:
    return net.where(net.lt(x, 0), net.unary("CEIL", x), net.unary("FLOOR", x)) if x.dtype.is_floating_point else x


@converter(aten.frac.default)
def frac(net: Net, x: Tensor) -> Tensor:
    return net.sub(x, trunc(net, x))
