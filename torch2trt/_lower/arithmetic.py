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
from .._ir.dtypes import INT32
from .._ir.sizes import Size, is_float
from .._trt import quirks
from .folding import folded
from .layers import Layers, Tensor, is_narrowed, storage_dtype
from .shaping import reshape, size_tensor, take, with_rank

Operand = Union[Tensor, Size, bool, int, float]
Binary = Callable[[Layers, Operand, Operand], Tensor]

_GROWTH: dict[str, Callable[[float, float], float]] = {"SUM": operator.add, "SUB": operator.add, "PROD": operator.mul}
# The bits after the point, and the least exponent. Below it, a step of bfloat16 is too small for a normal float32.
_DIGITS = {torch.bfloat16: (7, -119), torch.float16: (10, -14)}
_FINITE_IN_HALF = 65520 - 2**-8  # the largest float32 that rounds to 65504
_FLOAT_SIZE_OPS = {"+": "SUM", "*": "PROD", "/": "DIV", "**": "POW", "max": "MAX", "min": "MIN"}


def cast(layers: Layers, x: Operand, dtype: torch.dtype) -> Tensor:
    """For a dtype that has a carrier, the result is of the carrier, with only values that the dtype holds."""
    if isinstance(x, Size):
        x = _float_size(layers, x) if is_float(x) else size_tensor(layers, x)
    elif not isinstance(x, Tensor):
        x = layers.constant(torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None, device="cpu"))
    if dtype in layers.carriers:
        return _carried(layers, x, dtype)
    if x.dtype == dtype:
        return x
    if x.constant is not None:
        return layers.constant(x.constant.to(dtype))
    if dtype == torch.bool:
        return ne(layers, x, 0)
    if x.dtype == torch.bool and quirks.MISCOUNTS_CAST_BOOLS:
        return where(layers, x, cast(layers, 1, dtype), cast(layers, 0, dtype))
    if dtype == torch.uint8:
        return _wrap_to_byte(layers, cast(layers, x, torch.int32))
    limit = {torch.bool: 1, torch.uint8: 255, torch.int32: min(x.limit, -INT32.min)}.get(x.dtype, x.limit)
    if dtype.is_floating_point:
        limit, x = math.inf, replace(x, within=None)
    if x.dtype == torch.float32 and is_narrowed(dtype):
        watch(layers, x)
    return replace(x, dtype=dtype, handle=layers.convert(layers.handle(x), storage_dtype(dtype)), limit=limit)


def as_number(layers: Layers, x: Tensor) -> Tensor:
    """Few layers take bools."""
    return cast(layers, x, torch.int32) if x.dtype == torch.bool else x


def promote(layers: Layers, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    dtype = torch.result_type(_like(a), _like(b))
    return cast(layers, a, dtype), cast(layers, b, dtype)


def elementwise(layers: Layers, operation: str, a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """TensorRT's own operation on tensors of one dtype, with broadcasting and nothing else."""
    if (known := folded(operation, a, b)) is not None:
        return layers.constant(known)
    handles = _same_rank(layers, [a, b])
    layer = layers.network.add_elementwise(*handles, getattr(layers.trt.ElementWiseOperation, operation))
    return _broadcast(layers, layer, dtype or a.dtype, [a, b])


def unary(layers: Layers, operation: str, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if (known := folded(operation, x)) is not None:
        return layers.constant(known)
    if not x.ndim:  # TensorRT 8's layer wants an axis
        return reshape(layers, unary(layers, operation, with_rank(layers, x, 1), dtype), ())
    layer = layers.network.add_unary(layers.handle(x), getattr(layers.trt.UnaryOperation, operation))
    return layers.result(layer, dtype or x.dtype, shape=x.shape)


def magnitude(layers: Layers, x: Tensor) -> Tensor:
    """Of floats, where the sign of a zero may matter."""
    if not quirks.ABS_GIVES_MINUS_ZERO:
        return unary(layers, "ABS", x)
    return where(layers, eq(layers, x, 0), cast(layers, 0, x.dtype), unary(layers, "ABS", x))


def _arithmetic(operation: str) -> Binary:
    def apply(layers: Layers, a: Operand, b: Operand) -> Tensor:
        a, b = promote(layers, a, b)
        if a.dtype.is_floating_point:
            return elementwise(layers, operation, a, b)
        if a.dtype in (torch.bool, torch.uint8):
            wide = elementwise(layers, operation, cast(layers, a, torch.int32), cast(layers, b, torch.int32))
            return cast(layers, wide, a.dtype)
        limit = _GROWTH.get(operation, max)(a.limit, b.limit) if a.limit and b.limit else max(a.limit, b.limit)
        if is_narrowed(a.dtype) and operation in _GROWTH and limit > INT32.max:
            estimates = cast(layers, a, torch.float32), cast(layers, b, torch.float32)
            watch(layers, elementwise(layers, operation, *estimates))
        result = replace(elementwise(layers, operation, a, b), limit=limit)
        is_bounded = layers.bounds_indices and operation == "SUM" and limit < INT32.max
        return replace(result, within=a.within + (b.within - 1)) if is_bounded and a.within and b.within else result

    return apply


add = _arithmetic("SUM")
sub = _arithmetic("SUB")
mul = _arithmetic("PROD")
maximum = _arithmetic("MAX")  # TensorRT does not say what these two give for NaN
minimum = _arithmetic("MIN")


def div(layers: Layers, a: Operand, b: Operand) -> Tensor:
    """Of floats."""
    return elementwise(layers, "DIV", *promote(layers, a, b))


def multiply_add(layers: Layers, a: Operand, b: Operand, c: Operand) -> Tensor:
    """a * b + c in float32. Constants are rounded once, as CUDA does it; an engine may round twice."""
    operands = [cast(layers, x, torch.float32) for x in (a, b, c)]
    known = folded("MULTIPLY_ADD", *operands)
    return add(layers, mul(layers, *operands[:2]), operands[2]) if known is None else layers.constant(known)


def quotient(layers: Layers, x: Tensor, divisor: Operand) -> Tensor:
    """Of integers, rounded towards 0. FLOOR_DIV is no use, for `quirks.FLOOR_DIVIDES_IN_FLOAT32`."""
    if isinstance(divisor, int) and divisor == 1:
        return x
    return replace(elementwise(layers, "DIV", x, cast(layers, divisor, x.dtype)), limit=x.limit)


def divmod(layers: Layers, x: Tensor, divisor: Tensor, has_negatives: bool = False) -> tuple[Tensor, Tensor]:
    """Python's divmod, for integers of one dtype. Pass `has_negatives` if either operand may be below 0."""
    whole = quotient(layers, x, divisor)
    remainder = elementwise(layers, "SUB", x, elementwise(layers, "PROD", whole, divisor))
    if has_negatives:
        is_above = where(layers, lt(layers, divisor, 0), gt(layers, remainder, 0), lt(layers, remainder, 0))
        whole = elementwise(layers, "SUB", whole, cast(layers, is_above, x.dtype))
        remainder = elementwise(layers, "SUM", remainder, where(layers, is_above, divisor, cast(layers, 0, x.dtype)))
    return replace(whole, limit=x.limit), replace(remainder, limit=divisor.limit)


def clip(layers: Layers, x: Tensor, low: Operand, high: Operand) -> Tensor:
    """TensorRT does not say what this gives for NaN."""
    return minimum(layers, maximum(layers, x, low), high)


def _comparison(operation: str) -> Binary:
    def apply(layers: Layers, a: Operand, b: Operand) -> Tensor:
        a, b = (as_number(layers, x) for x in promote(layers, a, b))
        return elementwise(layers, operation, a, b, torch.bool)

    return apply


eq = _comparison("EQUAL")
lt = _comparison("LESS")
gt = _comparison("GREATER")


def ne(layers: Layers, a: Operand, b: Operand) -> Tensor:
    if a is b and isinstance(a, Tensor):
        return isnan(layers, a)
    return unary(layers, "NOT", eq(layers, a, b))


def logical(layers: Layers, operation: str, a: Operand, b: Operand) -> Tensor:
    return elementwise(layers, operation, cast(layers, a, torch.bool), cast(layers, b, torch.bool))


def all_of(layers: Layers, tests: Sequence[Tensor]) -> Tensor:
    return functools.reduce(functools.partial(logical, layers, "AND"), tests)


def isnan(layers: Layers, x: Tensor) -> Tensor:
    if x.dtype.is_floating_point and _trt.has_isnan():
        return unary(layers, "ISNAN", x, torch.bool)
    # The builder may simplify x == x, but every number is above 0 or below 1.
    return unary(layers, "NOT", logical(layers, "OR", gt(layers, x, 0), lt(layers, x, 1)))


def is_beyond(layers: Layers, x: Tensor, limit: float = math.inf) -> Tensor:
    """Of floats, in magnitude. NaN and the infinities always are."""
    limit = min(limit, torch.finfo(x.dtype).max)
    return logical(layers, "OR", isnan(layers, x), gt(layers, unary(layers, "ABS", x), limit))


def where(layers: Layers, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    a, b = promote(layers, a, b)
    if a.dtype == torch.bool:
        return cast(layers, where(layers, condition, as_number(layers, a), as_number(layers, b)), torch.bool)
    condition = cast(layers, condition, torch.bool)
    if (known := folded("SELECT", condition, a, b)) is not None:
        return layers.constant(known)
    layer = layers.network.add_select(*_same_rank(layers, [condition, a, b]))
    return replace(_broadcast(layers, layer, a.dtype, [condition, a, b]), limit=max(a.limit, b.limit))


def reduce_layer(layers: Layers, operation: str, x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    """TensorRT's own reduction, which may round an integer beyond 2**24."""
    if not axes:
        return x
    mask = sum(1 << axis for axis in axes)
    layer = layers.network.add_reduce(layers.handle(x), getattr(layers.trt.ReduceOperation, operation), mask, keepdim)
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes]
    return layers.result(layer, x.dtype, shape=shape)


def watch(layers: Layers, estimate: Tensor) -> None:
    """Has each call fail if this float32 estimate of an int64 result is beyond int32."""
    largest = reduce_layer(layers, "MAX", unary(layers, "ABS", estimate), range(estimate.ndim), keepdim=False)
    layers.magnitudes.append(reshape(layers, largest, [1]))


def _same_rank(layers: Layers, tensors: Sequence[Tensor]) -> list[Any]:
    rank = max(x.ndim for x in tensors)
    return [layers.handle(with_rank(layers, x, rank)) for x in tensors]


def _broadcast(layers: Layers, layer: Any, dtype: torch.dtype, operands: Sequence[Tensor]) -> Tensor:
    """Names the result's dynamic lengths after its operands', whose ranges are known."""
    axes = range(-max(x.ndim for x in operands), 0)
    lengths = [{x.shape[axis] for x in operands if x.ndim >= -axis} - {1} or {1} for axis in axes]
    if all(len(own) == 1 for own in lengths):
        return layers.result(layer, dtype, shape=[own.pop() for own in lengths])
    result = layers.result(layer, dtype)
    return layers.with_shape(result, [own.pop() if len(own) == 1 else n for own, n in zip(lengths, result.shape)])


def _carried(layers: Layers, x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.constant is not None:
        return layers.constant(x.constant.to(dtype).to(layers.carriers[dtype]))
    x = cast(layers, x, layers.carriers[dtype])
    if dtype == torch.float16:
        return overflowing(layers, rounded(layers, x, dtype))
    if dtype.is_floating_point:
        return rounded(layers, x, dtype) if dtype == torch.bfloat16 else x
    half = -torch.iinfo(dtype).min
    if x.limit < half:
        return x
    _, rest = divmod(layers, add(layers, x, half), cast(layers, 2 * half, x.dtype), has_negatives=True)
    return replace(sub(layers, rest, half), limit=half)


def rounded(layers: Layers, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Float32 with the digits of a narrower type. The logarithm errs only beside a power of two, on both steps."""
    can_cast = layers.has_bfloat16 if dtype == torch.bfloat16 else not quirks.SKIPS_ROUND_TRIPS_THROUGH_HALF
    if can_cast:
        return replace(x, handle=layers.convert(layers.convert(layers.handle(x), dtype), x.dtype))
    bits, least = _DIGITS[dtype]
    steps = torch.tensor([2.0 ** (n - bits) for n in range(least, 128)], dtype=x.dtype, device="cpu")
    logarithm = mul(layers, unary(layers, "LOG", unary(layers, "ABS", with_rank(layers, x, 1))), 1 / math.log(2))
    place = unary(layers, "FLOOR", clip(layers, sub(layers, logarithm, least), 0, len(steps)))
    place = clip(layers, cast(layers, place, torch.int32), 0, len(steps) - 1)  # NaN may have become any integer
    table = layers.once(("steps", dtype), lambda: layers.constant(steps))
    step = reshape(layers, take(layers, table, 0, place), x.shape)
    return mul(layers, unary(layers, "ROUND", div(layers, x, step)), step)


def overflowing(layers: Layers, x: Tensor) -> Tensor:
    """Infinite where half precision would be. A product spares the constant: `quirks.LOSES_UNIFORM_INFINITIES`."""
    is_too_large = gt(layers, unary(layers, "ABS", x), _FINITE_IN_HALF)
    return where(layers, is_too_large, mul(layers, x, 2.0**127), x)


def _wrap_to_byte(layers: Layers, x: Tensor) -> Tensor:
    _, byte = divmod(layers, x, cast(layers, 256, torch.int32), has_negatives=True)
    return replace(cast(layers, byte, torch.float32), dtype=torch.uint8)


def _float_size(layers: Layers, size: Any) -> Tensor:
    if not isinstance(size, Size) or not is_float(size):
        return cast(layers, size, torch.float32)
    operands = [_float_size(layers, arg) for arg in size.args]
    if size.op == "float":
        return operands[0]
    if size.op in ("sqrt", "log", "log2"):
        result = unary(layers, "SQRT" if size.op == "sqrt" else "LOG", operands[0])
        return elementwise(layers, "DIV", result, _float_size(layers, math.log(2))) if size.op == "log2" else result
    if size.op not in _FLOAT_SIZE_OPS:
        raise Refused(f"an engine cannot compute {size}")
    return elementwise(layers, _FLOAT_SIZE_OPS[size.op], operands[0], operands[1])


def _like(operand: Operand) -> Any:
    """Something that promotes as the operand does."""
    if isinstance(operand, Size):
        return 0.0 if is_float(operand) else 0
    if isinstance(operand, Tensor):
        return torch.empty((1,) * min(operand.ndim, 1), dtype=operand.dtype, device="meta")
    return operand
