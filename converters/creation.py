"""Copies, and new tensors whose shape is dynamic or another tensor's. The rest are folded into constants."""

from __future__ import annotations

from typing import Any

import torch

from ._vocabulary import Net, Operand, Precision, Tensor, aten, converter


@converter(aten.clone.default, aten.alias.default, aten.detach.default)
def identity(net: Net, x: Tensor, memory_format: Any = None) -> Tensor:
    return x


@converter(aten._to_copy.default, precision=Precision.EAGER)
def to(net: Net, x: Tensor, **dtype_and_placement: Any) -> Tensor:
    return net.cast(x, net.result_dtype)


@converter(aten.copy.default)
def copy(net: Net, x: Tensor, source: Operand, non_blocking: bool = False) -> Tensor:
    return net.expand(net.cast(source, x.dtype), x.shape)


@converter(aten.ones.default, aten.ones_like.default, aten.new_ones.default, value=1)
@converter(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default, value=0)
@converter(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default, value=0)
def filled(net: Net, *shape_arguments: Any, value: Operand, **dtype_and_placement: Any) -> Tensor:
    return net.expand(net.cast(value, net.result_dtype), net.result_shape)


@converter(aten.full.default, aten.full_like.default, aten.new_full.default, aten.scalar_tensor.default)
@converter(aten.fill.Scalar, aten.fill.Tensor)
def full(net: Net, *shape_and_value: Any, **dtype_and_placement: Any) -> Tensor:
    return filled(net, value=shape_and_value[-1])


@converter(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(
    net: Net, start: Operand, end: Operand | None = None, step: Operand = 1, **dtype_and_placement: Any
) -> Tensor:
    start = 0 if end is None else start  # a single number is the end
    dtype = torch.float32 if net.result_dtype.is_floating_point else torch.int64
    values = net.cast(net.positions(net.result_shape[0]), dtype)
    values = values if step == 1 else net.mul(values, net.cast(step, dtype))
    return net.cast(values if start == 0 else net.add(values, net.cast(start, dtype)), net.result_dtype)
