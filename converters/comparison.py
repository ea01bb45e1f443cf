"""Comparisons, and what a model does with them: choosing by a mask, and asserting."""

from __future__ import annotations

from torch2trt._ir.ops import ASSERTED, CHOSEN
from torch2trt._ir.sizes import Shape

from ._vocabulary import Net, Operand, Tensor, aten, converter

converter(aten.eq.Tensor, aten.eq.Scalar)(Net.eq)
converter(aten.ne.Tensor, aten.ne.Scalar)(Net.ne)
converter(aten.lt.Tensor, aten.lt.Scalar)(Net.lt)
converter(aten.gt.Tensor, aten.gt.Scalar)(Net.gt)
converter(aten.isnan.default)(Net.isnan)


@converter(aten.le.Tensor, aten.le.Scalar)
def le(net: Net, x: Operand, other: Operand) -> Tensor:
    return net.logical("OR", net.lt(x, other), net.eq(x, other))  # "not greater" would be true for NaN


@converter(aten.ge.Tensor, aten.ge.Scalar)
def ge(net: Net, x: Operand, other: Operand) -> Tensor:
    return le(net, other, x)


@converter(aten.where.self)
def where(net: Net, condition: Tensor, x: Operand, other: Operand) -> Tensor:
    return net.where(condition, net.cast(x, net.result_dtype), net.cast(other, net.result_dtype))


@converter(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(net: Net, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(net, mask, value, x)


@converter(CHOSEN)
def chosen(net: Net, condition: Tensor, a: Tensor, b: Tensor, size: Shape) -> Tensor:
    """A side with no elements has no rows that count, so the other's will do for it."""
    if a is b or 0 in a.shape or 0 in b.shape:
        return b if 0 in a.shape else a
    return where(net, condition, a, b)


@converter(ASSERTED)
def asserted(net: Net, holds: Tensor, reason: str) -> Tensor:
    net.fail_where(net.unary("NOT", holds), reason)
    return holds
