"""The vocabulary for computing element by element, with torch's promotion, broadcasting and integer ranges."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace
from typing import Any, Callable, Sequence, Union

import torch

from .. import _trt
from .._base.errors import Refused
from .._ir.signature import INT32
from .._ir.sizes import AxisRanges, Size, is_float
from .folding import folded
from .layers import Tensor, storage_dtype
from .shaping import Shaping

Operand = Union[Tensor, Size, bool, int, float]

_GROWTH: dict[str, Callable[[float, float], float]] = {"SUM": operator.add, "SUB": operator.add, "PROD": operator.mul}
_FLOAT_SIZE_OPS = {"+": "SUM", "*": "PROD", "/": "DIV", "**": "POW", "max": "MAX", "min": "MIN"}


class Arithmetic(Shaping):
    def __init__(self, network: Any, uses_half: bool, messages: list[str], ranges: AxisRanges) -> None:
        super().__init__(network, uses_half, messages, ranges)
        self.magnitudes: list[Tensor] = []  # of int64 results that may not fit in 32 bits; each call checks them

    def cast(self, x: Operand, dtype: torch.dtype) -> Tensor:
        if isinstance(x, Size):
            x = self._float_size(x) if is_float(x) else self.size_tensor(x)
        elif not isinstance(x, Tensor):
            x = self.constant(torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None, device="cpu"))
        if x.dtype == dtype:
            return x
        if x.constant is not None:
            return self.constant(x.constant.to(dtype))
        if dtype == torch.bool:
            return self.ne(x, 0)
        if x.dtype == torch.bool:  # through a plain cast, TensorRT 8.5 miscounts x[:, None] < x[None]
            return self.where(x, self.cast(1, dtype), self.cast(0, dtype))
        if dtype == torch.uint8:
            return self._wrap_to_byte(self.cast(x, torch.int32))
        limit = {torch.uint8: 255, torch.int32: min(x.limit, -INT32.min)}.get(x.dtype, x.limit)
        if dtype.is_floating_point:
            limit, x = math.inf, replace(x, within=None)
        if x.dtype == torch.float32 and self.is_narrowed(dtype):
            self.watch(x)
        return replace(x, dtype=dtype, handle=self.convert(self.handle(x), storage_dtype(dtype)), limit=limit)

    def as_number(self, x: Tensor) -> Tensor:
        """Few layers take bools."""
        return self.cast(x, torch.int32) if x.dtype == torch.bool else x

    def promote(self, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
        dtype = torch.result_type(_like(a), _like(b))
        return self.cast(a, dtype), self.cast(b, dtype)

    def elementwise(self, operation: str, a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """TensorRT's own operation on tensors of one dtype, with broadcasting and nothing else."""
        if (known := folded(operation, a, b)) is not None:
            return self.constant(known)
        handles = self._same_rank([a, b])
        layer = self.network.add_elementwise(*handles, getattr(self.trt.ElementWiseOperation, operation))
        return self._broadcast(layer, dtype or a.dtype, [a, b])

    def unary(self, operation: str, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if (known := folded(operation, x)) is not None:
            return self.constant(known)
        if not x.ndim:  # TensorRT 8's layer wants an axis
            return self.reshape(self.unary(operation, self.with_rank(x, 1), dtype), ())
        layer = self.network.add_unary(self.handle(x), getattr(self.trt.UnaryOperation, operation))
        return self.result(layer, dtype or x.dtype, shape=x.shape)

    def magnitude(self, x: Tensor) -> Tensor:
        """Of floats, where the sign of a zero may matter. TensorRT 8's graph compiler gives -0 for ABS of 0."""
        return self.where(self.eq(x, 0), self.cast(0, x.dtype), self.unary("ABS", x))

    def add(self, a: Operand, b: Operand) -> Tensor:
        return self._arithmetic("SUM", a, b)

    def sub(self, a: Operand, b: Operand) -> Tensor:
        return self._arithmetic("SUB", a, b)

    def mul(self, a: Operand, b: Operand) -> Tensor:
        return self._arithmetic("PROD", a, b)

    def div(self, a: Operand, b: Operand) -> Tensor:
        """Of floats."""
        return self.elementwise("DIV", *self.promote(a, b))

    def multiply_add(self, a: Operand, b: Operand, c: Operand) -> Tensor:
        """a * b + c in float32. Constants are rounded once, as CUDA does it; an engine may round twice."""
        operands = [self.cast(x, torch.float32) for x in (a, b, c)]
        known = folded("MULTIPLY_ADD", *operands)
        return self.add(self.mul(*operands[:2]), operands[2]) if known is None else self.constant(known)

    def quotient(self, x: Tensor, divisor: Operand) -> Tensor:
        """Of integers, rounded towards 0. FLOOR_DIV is no use: TensorRT 8's graph compiler does it in float32."""
        if isinstance(divisor, int) and divisor == 1:
            return x
        return replace(self.elementwise("DIV", x, self.cast(divisor, x.dtype)), limit=x.limit)

    def divmod(self, x: Tensor, divisor: Tensor, has_negatives: bool = False) -> tuple[Tensor, Tensor]:
        """Python's divmod, for integers of one dtype. Pass `has_negatives` if either operand may be below 0."""
        quotient = self.quotient(x, divisor)
        remainder = self.elementwise("SUB", x, self.elementwise("PROD", quotient, divisor))
        if has_negatives:
            is_above = self.where(self.lt(divisor, 0), self.gt(remainder, 0), self.lt(remainder, 0))
            quotient = self.elementwise("SUB", quotient, self.cast(is_above, x.dtype))
            remainder = self.elementwise("SUM", remainder, self.where(is_above, divisor, self.cast(0, x.dtype)))
        return replace(quotient, limit=x.limit), replace(remainder, limit=divisor.limit)

    def maximum(self, a: Operand, b: Operand) -> Tensor:
        """TensorRT does not say what this gives for NaN."""
        return self._arithmetic("MAX", a, b)

    def minimum(self, a: Operand, b: Operand) -> Tensor:
        """TensorRT does not say what this gives for NaN."""
        return self._arithmetic("MIN", a, b)

    def clip(self, x: Tensor, low: Operand, high: Operand) -> Tensor:
        """TensorRT does not say what this gives for NaN."""
        return self.minimum(self.maximum(x, low), high)

    def eq(self, a: Operand, b: Operand) -> Tensor:
        return self._compare("EQUAL", a, b)

    def ne(self, a: Operand, b: Operand) -> Tensor:
        if a is b and isinstance(a, Tensor):
            return self.isnan(a)
        return self.unary("NOT", self.eq(a, b))

    def lt(self, a: Operand, b: Operand) -> Tensor:
        return self._compare("LESS", a, b)

    def gt(self, a: Operand, b: Operand) -> Tensor:
        return self._compare("GREATER", a, b)

    def logical(self, operation: str, a: Operand, b: Operand) -> Tensor:
        return self.elementwise(operation, self.cast(a, torch.bool), self.cast(b, torch.bool))

    def all_of(self, tests: Sequence[Tensor]) -> Tensor:
        return functools.reduce(functools.partial(self.logical, "AND"), tests)

    def isnan(self, x: Tensor) -> Tensor:
        if x.dtype.is_floating_point and _trt.has_isnan():
            return self.unary("ISNAN", x, torch.bool)
        # The builder may simplify x == x, but every number is above 0 or below 1.
        return self.unary("NOT", self.logical("OR", self.gt(x, 0), self.lt(x, 1)))

    def is_beyond(self, x: Tensor, magnitude: float = math.inf) -> Tensor:
        """Of floats. NaN and the infinities always are."""
        return self.logical(
            "OR", self.isnan(x), self.gt(self.unary("ABS", x), min(magnitude, torch.finfo(x.dtype).max))
        )

    def where(self, condition: Tensor, a: Operand, b: Operand) -> Tensor:
        a, b = self.promote(a, b)
        if a.dtype == torch.bool:
            return self.cast(self.where(condition, self.as_number(a), self.as_number(b)), torch.bool)
        condition = self.cast(condition, torch.bool)
        if (known := folded("SELECT", condition, a, b)) is not None:
            return self.constant(known)
        layer = self.network.add_select(*self._same_rank([condition, a, b]))
        return replace(self._broadcast(layer, a.dtype, [condition, a, b]), limit=max(a.limit, b.limit))

    def reduce_layer(self, operation: str, x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
        """TensorRT's own reduction, which may round an integer beyond 2**24."""
        if not axes:
            return x
        mask = sum(1 << axis for axis in axes)
        layer = self.network.add_reduce(self.handle(x), getattr(self.trt.ReduceOperation, operation), mask, keepdim)
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes]
        return self.result(layer, x.dtype, shape=shape)

    def is_narrowed(self, dtype: torch.dtype) -> bool:
        return dtype == torch.int64 and storage_dtype(dtype) == torch.int32

    def watch(self, estimate: Tensor) -> None:
        """Has each call fail if this float32 estimate of an int64 result is beyond int32."""
        magnitude = self.reduce_layer("MAX", self.unary("ABS", estimate), range(estimate.ndim), keepdim=False)
        self.magnitudes.append(self.reshape(magnitude, [1]))

    def _arithmetic(self, operation: str, a: Operand, b: Operand) -> Tensor:
        a, b = self.promote(a, b)
        if a.dtype.is_floating_point:
            return self.elementwise(operation, a, b)
        if a.dtype in (torch.bool, torch.uint8):
            wide = self.elementwise(operation, self.cast(a, torch.int32), self.cast(b, torch.int32))
            return self.cast(wide, a.dtype)
        limit = _GROWTH.get(operation, max)(a.limit, b.limit) if a.limit and b.limit else max(a.limit, b.limit)
        if self.is_narrowed(a.dtype) and operation in _GROWTH and limit > INT32.max:
            self.watch(self.elementwise(operation, self.cast(a, torch.float32), self.cast(b, torch.float32)))
        return replace(self.elementwise(operation, a, b), limit=limit)

    def _compare(self, operation: str, a: Operand, b: Operand) -> Tensor:
        a, b = map(self.as_number, self.promote(a, b))
        return self.elementwise(operation, a, b, torch.bool)

    def _same_rank(self, tensors: Sequence[Tensor]) -> list[Any]:
        rank = max(x.ndim for x in tensors)
        return [self.handle(self.with_rank(x, rank)) for x in tensors]

    def _broadcast(self, layer: Any, dtype: torch.dtype, operands: Sequence[Tensor]) -> Tensor:
        """Names the result's dynamic lengths after its operands', whose ranges are known."""
        axes = range(-max(x.ndim for x in operands), 0)
        lengths = [{x.shape[axis] for x in operands if x.ndim >= -axis} - {1} or {1} for axis in axes]
        if all(len(own) == 1 for own in lengths):
            return self.result(layer, dtype, shape=[own.pop() for own in lengths])
        result = self.result(layer, dtype)
        return self.with_shape(result, [own.pop() if len(own) == 1 else n for own, n in zip(lengths, result.shape)])

    def _wrap_to_byte(self, x: Tensor) -> Tensor:
        _, byte = self.divmod(x, self.cast(256, torch.int32), has_negatives=True)
        return replace(self.cast(byte, torch.float32), dtype=torch.uint8)

    def _float_size(self, size: Any) -> Tensor:
        if not isinstance(size, Size) or not is_float(size):
            return self.cast(size, torch.float32)
        operands = [self._float_size(arg) for arg in size.args]
        if size.op == "float":
            return operands[0]
        if size.op not in _FLOAT_SIZE_OPS:
            raise Refused(f"an engine cannot compute {size}")
        return self.elementwise(_FLOAT_SIZE_OPS[size.op], operands[0], operands[1])


def _like(operand: Operand) -> Any:
    """Something that promotes as the operand does."""
    if isinstance(operand, Size):
        return 0.0 if is_float(operand) else 0
    if isinstance(operand, Tensor):
        return torch.empty((1,) * min(operand.ndim, 1), dtype=operand.dtype, device="meta")
    return operand
