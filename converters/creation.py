"""New tensors whose shape is dynamic or comes from another tensor. The rest are folded into constants."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ._vocabulary import Net, Operand, Tensor, aten, converter


def _filled(net: Net, *shape_arguments: Any, value: Operand, **dtype_and_placement: Any) -> Tensor:
    return net.expand(net.cast(value, net.result_dtype), net.result_shape)


@converter(aten.full.default, aten.full_like.default, aten.new_full.default, aten.scalar_tensor.default)
@converter(aten.fill.Scalar, aten.fill.Tensor)
def full(net: Net, *shape_and_value: Any, **dtype_and_placement: Any) -> Tensor:
    return _filled(net, value=shape_and_value[-1])


converter(aten.ones.default, aten.ones_like.default, aten.new_ones.default)(partial(_filled, value=1))
converter(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)(
    partial(_filled, value=0)
)
converter(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)(partial(_filled, value=0))


@converter(aten.arange.start, aten.arange.start_step)
def arange(net: Net, start: Operand, end: Operand, step: Operand = 1, **dtype_and_placement: Any) -> Tensor:
    dtype = torch.float32 if net.result_dtype.is_floating_point else torch.int64
    values = net.cast(net.positions(net.result_shape[0]), dtype)
    values = values if step == 1 else net.mul(values, net.cast(step, dtype))
    return net.cast(values if start == 0 else net.add(values, net.cast(start, dtype)), net.result_dtype)


@converter(aten.arange.default)
def arange_from_zero(net: Net, end: Operand, **dtype_and_placement: Any) -> Tensor:
    return arange(net, 0, end)
