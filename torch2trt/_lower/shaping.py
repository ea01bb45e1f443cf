"""The vocabulary for sizes, and for moving data without changing it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Sequence

import torch

from .. import _trt
from .._base.errors import Refused
from .._ir.dtypes import INT32
from .._ir.sizes import Dim, Size, evaluate
from .integer_sizes import integer_form
from .layers import Layers, Tensor, is_narrowed

_ARITHMETIC = {"+": "SUM", "*": "PROD", "//": "FLOOR_DIV", "max": "MAX", "min": "MIN"}
_TESTS = {"==": "EQUAL", "<": "LESS", "and": "AND", "or": "OR"}


def size_handle(layers: Layers, size: Any) -> Any:
    """A shape tensor of one element."""
    return layers.once(("size", size), lambda: _lower_size(layers, size))


def dynamic_shape(layers: Layers, shape: Sequence[Dim]) -> Any:
    """A shape tensor, or None for a fixed shape.

    Call it before adding the layer that takes it: it asks TensorRT for shapes, which a half-made layer upsets.
    """
    if is_fixed(shape):
        return None
    layer = layers.network.add_concatenation([size_handle(layers, length) for length in shape])
    layer.axis = 0
    return layers.result(layer, torch.int64, shape=[len(shape)]).handle


def size_tensor(layers: Layers, size: Size) -> Tensor:
    """An integer size as a tensor with no axes."""
    limit = max(map(abs, extremes(layers, size)))
    if limit > INT32.max and is_narrowed(torch.int64):
        raise Refused(f"{size} can reach {limit}, which does not fit this TensorRT's 32-bit integers")
    return reshape(layers, Tensor(torch.int64, (1,), size_handle(layers, size), limit=limit), ())


def extremes(layers: Layers, size: Dim) -> tuple[int, int]:
    """The least and greatest value over the shape range."""
    if isinstance(size, Size) and not _has_range(layers, size):
        return 0, INT32.max
    return layers.ranges.extremes(size)


def is_at_most(layers: Layers, a: Dim, b: Dim) -> bool:
    """Whether a <= b is known to hold over the whole shape range."""
    if a == b or extremes(layers, a)[1] <= extremes(layers, b)[0]:
        return True
    gap = b - a
    if not isinstance(gap, Size) or not _has_range(layers, gap):
        return False
    lengths, is_exhaustive = layers.ranges.grid(gap)
    gaps = evaluate(gap, lengths)
    return bool((gaps >= 0).all() if is_exhaustive else not gaps.any())  # a sample shows only two spellings equal


def may_be_zero(layers: Layers, size: Size) -> bool:
    if not _has_range(layers, size):
        return True
    lengths, is_exhaustive = layers.ranges.grid(size)
    return not (is_exhaustive and evaluate(size, lengths).all())


def reshape(layers: Layers, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    if tuple(shape) == x.shape:
        return x
    if x.constant is not None and is_fixed(shape):
        return layers.constant(x.constant.reshape([n for n in shape if isinstance(n, int)]))
    computed = dynamic_shape(layers, shape)
    layer = layers.network.add_shuffle(layers.handle(x))
    layer.zero_is_placeholder = False
    if computed is None:
        layer.reshape_dims = tuple(shape)
    else:
        layer.set_input(1, computed)
    return layers.moved(layer, x, shape)


def with_rank(layers: Layers, x: Tensor, rank: int) -> Tensor:
    """Puts axes in front until it has at least `rank`."""
    return reshape(layers, x, (1,) * (rank - x.ndim) + x.shape)


def permute(layers: Layers, x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == list(range(x.ndim)):
        return x
    layer = layers.network.add_shuffle(layers.handle(x))
    layer.first_transpose = tuple(order)
    return layers.moved(layer, x, [x.shape[axis] for axis in order])


def transpose(layers: Layers, x: Tensor, first: int, second: int) -> Tensor:
    return permute(layers, x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def expand(layers: Layers, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    x = with_rank(layers, x, len(shape))
    steps = [0 if length == 1 and wanted != 1 else 1 for length, wanted in zip(x.shape, shape)]
    return x if all(steps) else _slice(layers, x, [0] * x.ndim, shape, steps)


def narrow(layers: Layers, x: Tensor, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
    if start == 0 and step == 1 and length == x.shape[axis]:
        return x
    starts, steps = with_item([0] * x.ndim, axis, start), with_item([1] * x.ndim, axis, step)
    return _slice(layers, x, starts, with_item(x.shape, axis, length), steps)


def concat(layers: Layers, tensors: Sequence[Tensor], axis: int) -> Tensor:
    parts = [x for x in tensors if x.shape[axis] != 0] or tensors[:1]
    if len(parts) == 1:
        return parts[0]
    layer = layers.network.add_concatenation([layers.handle(x) for x in parts])
    layer.axis = axis
    return layers.result(layer, parts[0].dtype, max(x.limit for x in parts))


def gather(layers: Layers, x: Tensor, axis: int, index: Tensor) -> Tensor:
    """`torch.gather`, for indices that are known to be in range."""
    layer = layers.network.add_gather_v2(layers.handle(x), layers.handle(index), layers.trt.GatherMode.ELEMENT)
    layer.axis = axis
    return layers.moved(layer, x, index.shape)


def take(layers: Layers, x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Puts the axes of `index` in the place of `axis`, for indices that are known to be in range."""
    layer = layers.network.add_gather(layers.handle(x), layers.handle(index), axis)
    return layers.moved(layer, x, [*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]])


def scatter(layers: Layers, x: Tensor, axis: int, index: Tensor, values: Tensor) -> Tensor:
    """`torch.scatter`, for indices that are known to be in range."""
    handles = [layers.handle(operand) for operand in (x, index, values)]
    layer = layers.network.add_scatter(*handles, layers.trt.ScatterMode.ELEMENT)
    layer.axis = axis
    return layers.result(layer, x.dtype, max(x.limit, values.limit), x.shape)


def along(layers: Layers, x: Tensor, axis: int, rank: int) -> Tensor:
    """Shapes `x` to broadcast against a tensor of `rank` axes, starting at `axis`."""
    return reshape(layers, x, (1,) * axis + x.shape + (1,) * (rank - axis - x.ndim))


def as_indices(layers: Layers, x: Tensor, length: Dim) -> Tensor:
    """Declares that 0 <= x < length."""
    return replace(x, limit=extremes(layers, length)[1], within=length)


def positions(layers: Layers, length: Dim) -> Tensor:
    """0, 1, ... length - 1 as int32."""
    if isinstance(length, int):
        return layers.constant(torch.arange(length, dtype=torch.int32, device="cpu"))
    start, step = (layers.constant(torch.tensor(v, dtype=torch.int32, device="cpu")) for v in (0, [1]))
    operands = [size_handle(layers, length), layers.handle(start), layers.handle(step)]
    layer = _trt.add_integer_fill(layers.network)
    for index, operand in enumerate(operands):
        layer.set_input(index, operand)
    return as_indices(layers, layers.result(layer, torch.int32, shape=[length]), length)


def _has_range(layers: Layers, size: Size) -> bool:
    """A length that only TensorRT knows has none."""
    return size.axes <= layers.ranges.bounds.keys()


def _slice(layers: Layers, x: Tensor, starts: Sequence[Dim], shape: Sequence[Dim], steps: Sequence[int]) -> Tensor:
    fixed = [tuple(part) if is_fixed(part) else (0,) * x.ndim for part in (starts, shape)]
    dynamic = [dynamic_shape(layers, part) for part in (starts, shape)]
    layer = layers.network.add_slice(layers.handle(x), *fixed, tuple(steps))
    for index, part in enumerate(dynamic, 1):
        if part is not None:
            layer.set_input(index, part)
    return layers.moved(layer, x, shape)


def _lower_size(layers: Layers, size: Any) -> Any:
    if not isinstance(size, Size):
        return layers.handle(layers.constant(torch.tensor([size], dtype=torch.int64, device="cpu")))
    if size in layers.sources:
        handle, axis = layers.sources[size]
        layer = layers.network.add_shape(handle)
        layers.finish(layer)
        shape = layers.wrap(layers.convert(layer.get_output(0), torch.int64), torch.int64)
        return narrow(layers, shape, 0, axis, 1).handle
    if size.op == "axis":
        raise Refused(f"{size} is needed, but the tensor that has this axis is not used")
    if (exact := integer_form(size, layers.ranges)) != size:
        return size_handle(layers, exact)
    if size.op not in (*_ARITHMETIC, *_TESTS, "not"):
        raise Refused(f"an engine cannot compute the size {size}", "Compute sizes with +, -, *, // and %.")
    operands = [size_handle(layers, arg) for arg in size.args]
    if size.op == "not":
        return layers.result(layers.network.add_unary(*operands, layers.trt.UnaryOperation.NOT), torch.bool).handle
    operation = getattr(layers.trt.ElementWiseOperation, _ARITHMETIC.get(size.op) or _TESTS[size.op])
    return layers.result(layers.network.add_elementwise(*operands, operation), torch.int64, shape=[1]).handle


def with_item(items: Sequence[Any], index: int, item: Any) -> list[Any]:
    return [*items[:index], item, *items[index + 1 :]]


def is_fixed(shape: Sequence[Dim]) -> bool:
    return not any(isinstance(length, Size) for length in shape)
