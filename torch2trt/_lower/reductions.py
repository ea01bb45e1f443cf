"""The vocabulary for reducing along axes.

TensorRT 8.5 reduces int32 by way of float32, so an integer that float32 might round is reduced digit by digit.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Sequence

import torch

from .._base.errors import Refused
from .._ir.signature import INT32
from .arithmetic import Arithmetic
from .layers import Tensor, storage_dtype

LARGEST_EXACT = 2**24


class Reductions(Arithmetic):
    def mean(self, x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
        """Of floats."""
        return self.reduce_layer("AVG", x, axes, keepdim)

    def best(self, operation: str, x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
        """`operation` is "MAX" or "MIN". NaN is skipped."""
        if not _may_round(x, x.limit):
            return replace(self.reduce_layer(operation, x, axes, keepdim), limit=x.limit)
        base = -INT32.min // LARGEST_EXACT
        high, low = self._digits(x, base)
        best_high = self.reduce_layer(operation, high, axes, keepdim=True)
        contenders = self.where(self.eq(high, best_high), low, 0 if operation == "MAX" else base)
        best = self._from_digits(best_high, self.reduce_layer(operation, contenders, axes, keepdim=True), base)
        return self._drop(replace(best, limit=x.limit), axes, keepdim)

    def sum(self, x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
        if x.dtype.is_floating_point:
            return self.reduce_layer("SUM", x, axes, keepdim)
        if x.dtype in (torch.bool, torch.uint8):
            return self.cast(self.sum(self.cast(x, torch.int32), axes, keepdim), x.dtype)
        limit = x.limit * math.prod(self.extremes(x.shape[axis])[1] for axis in axes)
        if not _may_round(x, limit):
            return replace(self.reduce_layer("SUM", x, axes, keepdim), limit=limit)
        if self.is_narrowed(x.dtype) and limit > INT32.max:
            self.watch(self.reduce_layer("SUM", self.unary("ABS", self.cast(x, torch.float32)), axes, keepdim))
        for axis in axes:
            x = self._sum_of_digits(x, axis)
        return self._drop(x, axes, keepdim)

    def _sum_of_digits(self, x: Tensor, axis: int) -> Tensor:
        length = self.extremes(x.shape[axis])[1]
        limit = x.limit * length
        if not _may_round(x, limit):
            return replace(self.reduce_layer("SUM", x, [axis], keepdim=True), limit=limit)
        base = LARGEST_EXACT >> (length - 1).bit_length()
        if base < 2:
            raise Refused(f"integers can be summed along an axis of up to {LARGEST_EXACT // 2}, not {length}")
        high, low = (self._sum_of_digits(digit, axis) for digit in self._digits(x, base))
        return replace(self._from_digits(high, low, base), limit=limit)

    def _digits(self, x: Tensor, base: int) -> tuple[Tensor, Tensor]:
        high, low = self.divmod(x, self.cast(base, x.dtype), has_negatives=True)
        return replace(high, limit=math.ceil(min(x.limit, -INT32.min) / base)), replace(low, limit=base - 1)

    def _from_digits(self, high: Tensor, low: Tensor, base: int) -> Tensor:
        return self.elementwise("SUM", self.elementwise("PROD", high, self.cast(base, high.dtype)), low)

    def _drop(self, x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
        return self.reshape(x, [length for axis, length in enumerate(x.shape) if keepdim or axis not in axes])


def _may_round(x: Tensor, limit: float) -> bool:
    return storage_dtype(x.dtype) == torch.int32 and limit > LARGEST_EXACT
