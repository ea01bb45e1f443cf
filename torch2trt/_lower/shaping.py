"""The vocabulary for sizes, and for moving data without changing it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Sequence

import torch

from .. import _trt
from .._base.errors import Refused
from .._ir.signature import INT32
from .._ir.sizes import AxisRanges, Dim, Size, evaluate
from .integer_sizes import integer_form
from .layers import Layers, Tensor, storage_dtype

_ELEMENTWISE = {
    "+": "SUM",
    "*": "PROD",
    "//": "FLOOR_DIV",
    "max": "MAX",
    "min": "MIN",
    "==": "EQUAL",
    "<": "LESS",
    "and": "AND",
    "or": "OR",
}


class Shaping(Layers):
    def __init__(self, network: Any, uses_half: bool, messages: list[str], ranges: AxisRanges) -> None:
        super().__init__(network, uses_half, messages)
        self.ranges = ranges
        self._lowered: dict[Any, Any] = {}

    def size_handle(self, size: Any) -> Any:
        """A shape tensor of one element."""
        if size not in self._lowered:
            self._lowered[size] = self._lower_size(size)
        return self._lowered[size]

    def dynamic_shape(self, shape: Sequence[Dim]) -> Any:
        """A shape tensor, or None for a fixed shape.

        Call it before adding the layer that takes it: it asks TensorRT for shapes, which a half-made layer upsets.
        """
        if is_fixed(shape):
            return None
        layer = self.network.add_concatenation([self.size_handle(length) for length in shape])
        layer.axis = 0
        return self.result(layer, torch.int64, shape=[len(shape)]).handle

    def size_tensor(self, size: Size) -> Tensor:
        """An integer size as a tensor with no axes."""
        limit = max(map(abs, self.extremes(size)))
        if limit > INT32.max and storage_dtype(torch.int64) == torch.int32:
            raise Refused(f"{size} can reach {limit}, which does not fit this TensorRT's 32-bit integers")
        return self.reshape(Tensor(torch.int64, (1,), self.size_handle(size), limit=limit), ())

    def extremes(self, size: Dim) -> tuple[int, int]:
        """The least and greatest value over the shape range."""
        if isinstance(size, Size) and not self._has_range(size):
            return 0, INT32.max
        return self.ranges.extremes(size)

    def is_at_most(self, a: Dim, b: Dim) -> bool:
        """Whether a <= b is known to hold over the whole shape range."""
        if a == b or self.extremes(a)[1] <= self.extremes(b)[0]:
            return True
        gap = b - a
        if not isinstance(gap, Size) or not self._has_range(gap):
            return False
        lengths, is_exhaustive = self.ranges.grid(gap)
        gaps = evaluate(gap, lengths)
        return bool((gaps >= 0).all() if is_exhaustive else not gaps.any())  # a sample shows only two spellings equal

    def may_be_zero(self, size: Size) -> bool:
        if not self._has_range(size):
            return True
        lengths, is_exhaustive = self.ranges.grid(size)
        return not (is_exhaustive and evaluate(size, lengths).all())

    def require(self, test: Size, message: str) -> None:
        """Makes the engine itself fail on shapes for which `test` is false."""
        self.finish(self.network.add_assertion(self.size_handle(test), message))

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        if tuple(shape) == x.shape:
            return x
        if x.constant is not None and is_fixed(shape):
            return self.constant(x.constant.reshape(_ints(shape)))
        dynamic_shape = self.dynamic_shape(shape)
        layer = self.network.add_shuffle(self.handle(x))
        layer.zero_is_placeholder = False
        if dynamic_shape is None:
            layer.reshape_dims = tuple(shape)
        else:
            layer.set_input(1, dynamic_shape)
        return self.moved(layer, x, shape)

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        return self.reshape(x, (1,) * (rank - x.ndim) + x.shape)

    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if list(order) == list(range(x.ndim)):
            return x
        layer = self.network.add_shuffle(self.handle(x))
        layer.first_transpose = tuple(order)
        return self.moved(layer, x, [x.shape[axis] for axis in order])

    def transpose(self, x: Tensor, first: int, second: int) -> Tensor:
        return self.permute(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])

    def expand(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        x = self.with_rank(x, len(shape))
        steps = [0 if length == 1 and wanted != 1 else 1 for length, wanted in zip(x.shape, shape)]
        return x if all(steps) else self._slice(x, [0] * x.ndim, shape, steps)

    def narrow(self, x: Tensor, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
        if start == 0 and step == 1 and length == x.shape[axis]:
            return x
        starts, steps = with_item([0] * x.ndim, axis, start), with_item([1] * x.ndim, axis, step)
        return self._slice(x, starts, with_item(x.shape, axis, length), steps)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        parts = [x for x in tensors if x.shape[axis] != 0] or tensors[:1]
        if len(parts) == 1:
            return parts[0]
        layer = self.network.add_concatenation([self.handle(x) for x in parts])
        layer.axis = axis
        return self.result(layer, parts[0].dtype, max(x.limit for x in parts))

    def gather(self, x: Tensor, axis: int, index: Tensor) -> Tensor:
        """`torch.gather`, for indices that are known to be in range."""
        layer = self.network.add_gather_v2(self.handle(x), self.handle(index), self.trt.GatherMode.ELEMENT)
        layer.axis = axis
        return self.moved(layer, x, index.shape)

    def take(self, x: Tensor, axis: int, index: Tensor) -> Tensor:
        """Puts the axes of `index` in the place of `axis`, for indices that are known to be in range."""
        layer = self.network.add_gather(self.handle(x), self.handle(index), axis)
        return self.moved(layer, x, [*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]])

    def scatter(self, x: Tensor, axis: int, index: Tensor, values: Tensor) -> Tensor:
        """`torch.scatter`, for indices that are known to be in range."""
        handles = [self.handle(operand) for operand in (x, index, values)]
        layer = self.network.add_scatter(*handles, self.trt.ScatterMode.ELEMENT)
        layer.axis = axis
        return self.result(layer, x.dtype, max(x.limit, values.limit), x.shape)

    def along(self, x: Tensor, axis: int, rank: int) -> Tensor:
        """Shapes `x` to broadcast against a tensor of `rank` axes, starting at `axis`."""
        return self.reshape(x, (1,) * axis + x.shape + (1,) * (rank - axis - x.ndim))

    def as_indices(self, x: Tensor, length: Dim) -> Tensor:
        """Declares that 0 <= x < length."""
        return replace(x, limit=self.extremes(length)[1], within=length)

    def positions(self, length: Dim) -> Tensor:
        """0, 1, ... length - 1 as int32."""
        if isinstance(length, int):
            return self.constant(torch.arange(length, dtype=torch.int32, device="cpu"))
        start, step = (self.constant(torch.tensor(v, dtype=torch.int32, device="cpu")) for v in (0, [1]))
        operands = [self.size_handle(length), self.handle(start), self.handle(step)]
        layer = _trt.add_integer_fill(self.network)
        for index, operand in enumerate(operands):
            layer.set_input(index, operand)
        return self.as_indices(self.result(layer, torch.int32, shape=[length]), length)

    def _has_range(self, size: Size) -> bool:
        """A length that only TensorRT knows has none."""
        return size.axes <= self.ranges.bounds.keys()

    def _slice(self, x: Tensor, starts: Sequence[Dim], shape: Sequence[Dim], steps: Sequence[int]) -> Tensor:
        fixed = [tuple(part) if is_fixed(part) else (0,) * x.ndim for part in (starts, shape)]
        dynamic = [self.dynamic_shape(part) for part in (starts, shape)]
        layer = self.network.add_slice(self.handle(x), *fixed, tuple(steps))
        for index, part in enumerate(dynamic, 1):
            if part is not None:
                layer.set_input(index, part)
        return self.moved(layer, x, shape)

    def _lower_size(self, size: Any) -> Any:
        if not isinstance(size, Size):
            return self.handle(self.constant(torch.tensor([size], dtype=torch.int64, device="cpu")))
        if size in self.sources:
            handle, axis = self.sources[size]
            layer = self.network.add_shape(handle)
            self.finish(layer)
            shape = self.wrap(self.convert(layer.get_output(0), torch.int64), torch.int64)
            return self.narrow(shape, 0, axis, 1).handle
        if size.op == "axis":
            raise Refused(f"{size} is needed, but the tensor that has this axis is not used")
        if (exact := integer_form(size, self.ranges)) != size:
            return self.size_handle(exact)
        operands = [self.size_handle(arg) for arg in size.args] if size.op in (*_ELEMENTWISE, "not") else []
        if size.op == "not":
            return self.result(self.network.add_unary(*operands, self.trt.UnaryOperation.NOT), torch.bool).handle
        if operands:
            operation = getattr(self.trt.ElementWiseOperation, _ELEMENTWISE[size.op])
            return self.result(self.network.add_elementwise(*operands, operation), torch.int64, shape=[1]).handle
        raise Refused(f"an engine cannot compute the size {size}", "Compute sizes with +, -, *, // and %.")


def with_item(items: Sequence[Any], index: int, item: Any) -> list[Any]:
    return [*items[:index], item, *items[index + 1 :]]


def is_fixed(shape: Sequence[Dim]) -> bool:
    return not any(isinstance(length, Size) for length in shape)


def _ints(shape: Sequence[Dim]) -> list[int]:
    return [length for length in shape if isinstance(length, int)]
