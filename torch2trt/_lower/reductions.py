"""The vocabulary for reducing along axes. An integer that the layer might round is reduced digit by digit."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Sequence

import torch

from .._base.errors import Refused
from .._ir.dtypes import INT32, LARGEST_EXACT
from .._trt import quirks
from .arithmetic import cast, divmod, elementwise, eq, reduce_layer, unary, watch, where
from .layers import Layers, Tensor, is_narrowed, storage_dtype
from .shaping import extremes, reshape


def mean(layers: Layers, x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    """Of floats."""
    return reduce_layer(layers, "AVG", x, axes, keepdim)


def best(layers: Layers, operation: str, x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    """`operation` is "MAX" or "MIN". NaN is skipped."""
    if not _may_round(x, x.limit):
        return replace(reduce_layer(layers, operation, x, axes, keepdim), limit=x.limit)
    base = -INT32.min // LARGEST_EXACT
    high, low = _digits(layers, x, base)
    best_high = reduce_layer(layers, operation, high, axes, keepdim=True)
    contenders = where(layers, eq(layers, high, best_high), low, 0 if operation == "MAX" else base)
    joined = _from_digits(layers, best_high, reduce_layer(layers, operation, contenders, axes, keepdim=True), base)
    return _drop(layers, replace(joined, limit=x.limit), axes, keepdim)


def sum(layers: Layers, x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    if x.dtype.is_floating_point:
        return reduce_layer(layers, "SUM", x, axes, keepdim)
    if x.dtype in (torch.bool, torch.uint8):
        return cast(layers, sum(layers, cast(layers, x, torch.int32), axes, keepdim), x.dtype)
    limit = x.limit * math.prod(extremes(layers, x.shape[axis])[1] for axis in axes)
    if not _may_round(x, limit):
        return replace(reduce_layer(layers, "SUM", x, axes, keepdim), limit=limit)
    if is_narrowed(x.dtype) and limit > INT32.max:
        watch(layers, reduce_layer(layers, "SUM", unary(layers, "ABS", cast(layers, x, torch.float32)), axes, keepdim))
    for axis in axes:
        x = _sum_of_digits(layers, x, axis)
    return _drop(layers, x, axes, keepdim)


def _sum_of_digits(layers: Layers, x: Tensor, axis: int) -> Tensor:
    length = extremes(layers, x.shape[axis])[1]
    limit = x.limit * length
    if not _may_round(x, limit):
        return replace(reduce_layer(layers, "SUM", x, [axis], keepdim=True), limit=limit)
    base = LARGEST_EXACT >> (length - 1).bit_length()
    if base < 2:
        raise Refused(f"integers can be summed along an axis of up to {LARGEST_EXACT // 2}, not {length}")
    high, low = (_sum_of_digits(layers, digit, axis) for digit in _digits(layers, x, base))
    return replace(_from_digits(layers, high, low, base), limit=limit)


def _digits(layers: Layers, x: Tensor, base: int) -> tuple[Tensor, Tensor]:
    high, low = divmod(layers, x, cast(layers, base, x.dtype), has_negatives=True)
    return replace(high, limit=math.ceil(min(x.limit, -INT32.min) / base)), replace(low, limit=base - 1)


def _from_digits(layers: Layers, high: Tensor, low: Tensor, base: int) -> Tensor:
    return elementwise(layers, "SUM", elementwise(layers, "PROD", high, cast(layers, base, high.dtype)), low)


def _drop(layers: Layers, x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    return reshape(layers, x, [length for axis, length in enumerate(x.shape) if keepdim or axis not in axes])


def _may_round(x: Tensor, limit: float) -> bool:
    return storage_dtype(x.dtype) == torch.int32 and limit > LARGEST_EXACT and bool(quirks.REDUCES_INT32_IN_FLOAT32)
