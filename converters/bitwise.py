"""Logic, and bitwise ops. TensorRT has none for integers, so those are taken apart into their bits."""

from __future__ import annotations

from dataclasses import replace

import torch

from torch2trt._lower.layers import storage_dtype

from ._vocabulary import Net, Operand, Tensor, aten, converter


@converter(aten.logical_not.default, aten.bitwise_not.default)
def logical_not(net: Net, x: Tensor) -> Tensor:
    if net.result_dtype == torch.bool:
        return net.unary("NOT", net.cast(x, torch.bool))
    return net.sub(255, x) if x.dtype == torch.uint8 else _complement(net, x)


def _complement(net: Net, x: Tensor) -> Tensor:
    return replace(net.elementwise("SUB", net.cast(-1, x.dtype), x), limit=x.limit + 1)  # it cannot overflow


def bitwise(net: Net, x: Operand, other: Operand, *, operation: str) -> Tensor:
    if net.result_dtype == torch.bool:
        return net.logical(operation, x, other)
    dtype = torch.int32 if net.result_dtype == torch.uint8 else net.result_dtype
    operands = [net.cast(net.cast(y, net.result_dtype), dtype) for y in (x, other)]
    most = int(min(max(y.limit for y in operands), torch.iinfo(storage_dtype(dtype)).max))
    weights = net.constant(2 ** torch.arange(max(most.bit_length(), 1), dtype=dtype, device="cpu"))
    (first_sign, first), (second_sign, second) = (_sign_and_bits(net, y, weights) for y in operands)
    sign = net.logical(operation, first_sign, second_sign)
    terms = net.where(net.logical("XOR", net.logical(operation, first, second), sign), weights, 0)
    size = net.sum(terms, [terms.ndim - 1], keepdim=True)
    return net.cast(net.reshape(net.where(sign, _complement(net, size), size), net.result_shape), net.result_dtype)


def _sign_and_bits(net: Net, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """In two's complement, along a new last axis."""
    x = net.reshape(x, [*x.shape, 1])
    sign = net.lt(x, 0)
    shifted = net.quotient(net.where(sign, _complement(net, x), x), weights)
    return sign, net.logical("XOR", net.eq(net.divmod(shifted, net.cast(2, x.dtype))[1], 1), sign)


for _name in ("and", "or", "xor"):
    _packet = getattr(aten, f"bitwise_{_name}")
    _ops = getattr(aten, f"logical_{_name}").default, _packet.Tensor, _packet.Scalar, _packet.Scalar_Tensor
    converter(*_ops, operation=_name.upper())(bitwise)
