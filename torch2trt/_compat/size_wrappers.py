"""Sizes as a `@tensorrt_converter` sees them: the sample's numbers, each with a shape tensor as `_trt`.

Their layers are added without asking TensorRT for any shape, since the converter may have a layer half made.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import operator
from typing import Any, Callable, Iterable, Iterator, Tuple

import torch

from .. import _trt
from .._ir.converter_context import current_net

_is_wrapping = contextvars.ContextVar("is_wrapping", default=True)


@contextlib.contextmanager
def use_shape_wrapping(value: bool) -> Iterator[None]:
    """Under `use_shape_wrapping(False)`, the shapes of a converter's arguments are plain `torch.Size`s."""
    token = _is_wrapping.set(value)
    try:
        yield
    finally:
        _is_wrapping.reset(token)


def _operators(function: Callable[[int, int], int], operation: str) -> tuple[Any, Any]:
    """The method, and its reflection."""

    def combine(left: Any, right: Any) -> Any:
        if not (isinstance(left, int) and isinstance(right, int)):
            return NotImplemented
        a, b = make_int_wrapper(left), make_int_wrapper(right)

        def lower() -> Any:
            kind = getattr(_trt.library().ElementWiseOperation, operation)
            return current_net().network.add_elementwise(a._trt, b._trt, kind).get_output(0)

        value = function(int(a), int(b))
        return dynamic_int(value, lower) if a._lower or b._lower else IntWrapper(value)

    return combine, lambda right, left: combine(left, right)


class IntWrapper(int):
    """A length in a converter: an int with a shape tensor as `_trt`, which follows `+`, `-`, `*` and `//`."""

    _lower: Callable[[], Any] | None = None  # only if it is dynamic

    __add__, __radd__ = _operators(operator.add, "SUM")
    __sub__, __rsub__ = _operators(operator.sub, "SUB")
    __mul__, __rmul__ = _operators(operator.mul, "PROD")
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv, "FLOOR_DIV")

    @property
    def _trt(self) -> Any:
        if self._lower:
            return self._lower()
        net, dtype = current_net(), torch.int64 if _trt.has_int64() else torch.int32
        return net.network.add_constant((1,), net.weights(torch.tensor([int(self)]), dtype)).get_output(0)


class SizeWrapper(Tuple[Any, ...]):
    """A shape in a converter: a tuple of `IntWrapper`s, with a shape tensor as `_trt`."""

    @property
    def _trt(self) -> Any:
        layer = current_net().network.add_concatenation([make_int_wrapper(length)._trt for length in self])
        layer.axis = 0
        return layer.get_output(0)

    def numel(self) -> Any:
        return math.prod(self)


def make_int_wrapper(x: int) -> IntWrapper:
    """`x` as an `IntWrapper`."""
    return x if isinstance(x, IntWrapper) else IntWrapper(x)


def make_size_wrapper(args: Iterable[int]) -> SizeWrapper:
    """These lengths as a `SizeWrapper`."""
    return SizeWrapper(map(make_int_wrapper, args))


def dynamic_int(sample: int, lower: Callable[[], Any]) -> IntWrapper:
    number = IntWrapper(sample)
    number._lower = functools.lru_cache(maxsize=None)(lower)
    return number


class Argument(torch.Tensor):
    """A converter's argument that is computed from the inputs. What torch computes from it is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _trt: Any
    _lengths: SizeWrapper

    @staticmethod
    def of(sample: torch.Tensor, handle: Any, are_dynamic: Iterable[bool]) -> Argument:
        def length_of(axis: int) -> Any:
            network = current_net().network
            return network.add_slice(network.add_shape(handle).get_output(0), (axis,), (1,), (1,)).get_output(0)

        tensor = sample.detach().as_subclass(Argument)
        tensor._trt = handle
        tensor._lengths = make_size_wrapper(
            dynamic_int(length, functools.partial(length_of, axis)) if is_dynamic else length
            for axis, (length, is_dynamic) in enumerate(zip(sample.shape, are_dynamic))
        )
        return tensor

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self.size()

    def size(self, dim: Any = None) -> Any:
        lengths = self._lengths if _is_wrapping.get() else super().size()
        return lengths if dim is None else lengths[dim]
