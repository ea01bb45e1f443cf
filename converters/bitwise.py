"""Logic, and bitwise ops. TensorRT has none for integers, so those are taken apart into their bits."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import torch

from torch2trt._lower.layers import is_narrowed, storage_dtype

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


def _shifted(net: Net, x: Operand, other: Operand) -> tuple[Tensor, Tensor, int]:
    """The operands, and the result's number of bits. Any count that is out of range becomes that number."""
    eagers = net.node.outputs[0].dtype
    bits = torch.iinfo(eagers).bits
    x, count = (net.cast(net.cast(y, eagers), torch.int64 if bits == 64 else torch.int32) for y in (x, other))
    return x, net.cast(net.where(net.lt(count, 0), bits, net.minimum(count, bits)), torch.int32), bits


def _looked_up(net: Net, table: Sequence[float], index: Tensor, dtype: torch.dtype) -> Tensor:
    values = torch.tensor(table, dtype=dtype, device="cpu")
    if index.constant is not None:
        return net.constant(values[index.constant.long()])
    return net.reshape(net.take(net.constant(values), 0, net.with_rank(index, 1)), index.shape)


def shift_left(net: Net, x: Operand, other: Operand) -> Tensor:
    """A product, which wraps as the shift does."""
    x, count, bits = _shifted(net, x, other)
    top = torch.iinfo(storage_dtype(x.dtype)).bits - 1
    powers = [2**n for n in range(bits)] + [0]
    factor = _looked_up(net, [n if n < 2**top else -n if n == 2**top else 0 for n in powers], count, x.dtype)
    most = x.limit * (factor.limit if count.constant is not None and factor.limit else 2**bits) if x.limit else 0
    if is_narrowed(x.dtype) and most >= 2**top:
        net.watch(net.mul(net.cast(x, torch.float32), _looked_up(net, list(map(float, powers)), count, torch.float32)))
    return net.cast(replace(net.elementwise("PROD", x, factor), limit=most), net.result_dtype)


def shift_right(net: Net, x: Operand, other: Operand) -> Tensor:
    """A quotient, rounded down. A power of two that is beyond the type leaves only the sign."""
    x, count, bits = _shifted(net, x, other)
    top = torch.iinfo(storage_dtype(x.dtype)).bits - 1
    divisor, is_negative = (
        _looked_up(net, [2 ** min(n, top - 1) for n in range(bits + 1)], count, x.dtype),
        net.lt(x, 0),
    )
    size = net.where(net.lt(count, top), net.quotient(net.where(is_negative, _complement(net, x), x), divisor), 0)
    return net.cast(replace(net.where(is_negative, _complement(net, size), size), limit=x.limit), net.result_dtype)


for _side, _function in {"left": shift_left, "right": shift_right}.items():
    _named, _operator = getattr(aten, f"bitwise_{_side}_shift"), getattr(aten, f"__{_side[0]}shift__")
    converter(_named.Tensor, _named.Tensor_Scalar, _named.Scalar_Tensor, _operator.Tensor, _operator.Scalar)(_function)

for _name in ("and", "or", "xor"):
    _packet = getattr(aten, f"bitwise_{_name}")
    _ops = getattr(aten, f"logical_{_name}").default, _packet.Tensor, _packet.Scalar, _packet.Scalar_Tensor
    converter(*_ops, operation=_name.upper())(bitwise)
