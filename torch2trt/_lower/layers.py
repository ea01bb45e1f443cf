"""Adds layers to a TensorRT network, and keeps track of the torch dtype that each tensor stands for."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Callable, Hashable, Sequence, TypeVar

import numpy as np
import torch

from .. import _trt
from .._base.errors import Refused, dtype_name
from .._ir.dtypes import CARRIERS, INT32, PLAIN_DTYPES, beyond_int32
from .._ir.sizes import AxisRanges, Dim, Shape, Size
from .._trt import quirks, weak_typing

T = TypeVar("T")
_LEAST_SHARED = 1 << 16  # values, in weights that are kept once however many layers have them


@dataclass(eq=False)
class Tensor:
    """A tensor of the network. A constant gets its layer only when one is needed, so it can be cast for free."""

    dtype: torch.dtype
    shape: Shape
    handle: Any = None
    constant: torch.Tensor | None = None
    limit: float = math.inf  # for integers, a bound on the magnitude where one is known
    within: Dim | None = None  # for indices, a length along which each of them is known to be valid

    @property
    def ndim(self) -> int:
        return len(self.shape)


def storage_dtype(dtype: torch.dtype) -> torch.dtype:
    """TensorRT cannot compute with uint8, and before version 10 has no int64."""
    if dtype not in PLAIN_DTYPES:
        raise Refused(f"TensorRT cannot compute with {dtype_name(dtype)}")
    if dtype == torch.uint8:
        return torch.float32  # holds every sum and product of two bytes, and is the only type uint8 casts to
    return torch.int32 if is_narrowed(dtype) else dtype


def is_narrowed(dtype: torch.dtype) -> bool:
    return dtype == torch.int64 and not _trt.has_int64()


def may_be_equal(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(m == n or isinstance(m, Size) or isinstance(n, Size) for m, n in zip(a, b))


class Layers:
    """What the functions of the vocabulary share: the network, and what has been added to it so far."""

    def __init__(self, network: Any, uses_half: bool, messages: list[str], ranges: AxisRanges) -> None:
        self.trt = _trt.library()
        self.network, self.ranges = network, ranges
        self.label = ""  # starts the name of each new layer
        self.arrays: list[Any] = []  # TensorRT borrows weights, so they must live as long as the network
        self.sources: dict[Size, tuple[Any, int]] = {}  # a tensor and axis that have each dynamic length
        self.magnitudes: list[Tensor] = []  # of int64 results that may not fit in 32 bits; each call checks them
        self.unconfirmed: list[Tensor] = []  # their shapes were not asked of TensorRT
        self.pins_precisions = uses_half and not _trt.is_strongly_typed()
        self.unpinned: tuple[str, ...] = ()  # the types of layer whose precision is now left to the builder
        self.has_plain_views = False  # with no care for `quirks.MISLAYS_DYNAMIC_VIEWS`, as 1.0.0 had from TensorRT 10
        self.edges_between_fences: int | None = None  # if it is to get fences
        self.shares_weights = True  # those that are equal
        self.bounds_indices = True  # also those that come from a constant or a sum
        self.least_shielded = math.inf  # for now, floats with this many values are kept from the graph compiler
        self.take_weights: Callable[[torch.Tensor], Any] | None = None  # makes those an inner engine's inputs
        self.hides_nan = False  # for now, so is a constant NaN
        self.carriers = dict(CARRIERS)  # an inner engine has one for half precision too
        self.has_bfloat16 = False  # TensorRT and the GPU both
        self.multiplies_in_bfloat16 = False  # for now, products take their float32 operands as that
        self._messages = messages
        self._made_once: dict[Hashable, Any] = {}
        self._numbers = itertools.count(1)  # TensorRT 8 refuses two layers of one name

    def carrier(self, dtype: torch.dtype) -> torch.dtype:
        return self.carriers.get(dtype, dtype)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """For layers that several ops can share."""
        if key not in self._made_once:
            self._made_once[key] = make()
        return self._made_once[key]  # type: ignore[no-any-return]

    def constant(self, value: torch.Tensor) -> Tensor:
        is_integer = value.dtype in (torch.int64, torch.int32) and value.numel()
        limit = float(value.double().abs().max()) if is_integer else math.inf
        are_indices = self.bounds_indices and limit < INT32.max and bool(value.min() >= 0)
        within = int(limit) + 1 if are_indices else None
        return Tensor(value.dtype, tuple(value.shape), constant=value.detach(), limit=limit, within=within)

    def weights(self, value: torch.Tensor | None, dtype: torch.dtype) -> Any:
        if value is None or not value.numel():
            return self.trt.Weights(_trt.to_trt_dtype(dtype))
        array = torch.empty(value.shape, dtype=dtype, device="cpu").copy_(value.detach()).view(-1).numpy()
        if array.size >= _LEAST_SHARED and self.shares_weights:  # as for a layer that is called in a loop
            alike = self.once((dtype, array.size, array[:: array.size // 64].tobytes()), lambda: array)
            array = alike if alike is array or np.array_equal(alike.view(np.uint8), array.view(np.uint8)) else array
        self.arrays.append(array)
        return _trt.borrowed_weights(array)

    def handle(self, x: Tensor) -> Any:
        """The ITensor, for passing to TensorRT."""
        if x.handle is None:
            assert x.constant is not None
            first = x.constant[(slice(1),) * x.constant.ndim]  # to flatten a transposed weight would copy it
            is_lost = first.isinf().any() and (x.constant == first).all() and quirks.LOSES_UNIFORM_INFINITIES
            is_nan = self.hides_nan and first.isnan().any() and x.constant.isnan().all()
            is_shielded = x.dtype.is_floating_point and x.constant.numel() >= self.least_shielded
            add = (self.take_weights or self.add_shielded) if is_shielded else self._add_constant
            x.handle = (self._add_hidden if is_lost or is_nan else add)(x.constant)
        return x.handle

    def result(
        self, layer: Any, dtype: torch.dtype, limit: float = math.inf, shape: Sequence[Dim] | None = None
    ) -> Tensor:
        """Finishes a layer whose attributes are all set, and gives its first output.

        Pass its `shape` if that is known. Asked for one, TensorRT 8 goes over the whole network again.
        """
        self.finish(layer)
        if shape is None:
            return self.wrap(layer.get_output(0), dtype, limit)
        self.unconfirmed.append(self.with_shape(Tensor(dtype, (), layer.get_output(0), limit=limit), shape))
        return self.unconfirmed[-1]

    def confirm(self, x: Tensor) -> None:
        """Raises unless TensorRT accepts the layer that makes `x`, and agrees with its shape."""
        own = self.wrap(x.handle, x.dtype).shape
        if not may_be_equal(own, x.shape):
            raise Refused(f"one of its layers has the shape {x.handle.shape}, where its converter expects {x.shape}")

    def finish(self, layer: Any, pin: Callable[[Any], None] = weak_typing.pin) -> None:
        if layer is None:
            raise self._rejection()
        layer.name = f"{self.label} #{next(self._numbers)}"
        if self.pins_precisions and _trt.layer_type(layer) not in self.unpinned:
            pin(layer)

    def wrap(self, handle: Any, dtype: torch.dtype, limit: float = math.inf) -> Tensor:
        try:
            lengths = list(handle.shape)
        except (RuntimeError, ValueError, TypeError) as error:  # an invalid layer's output has no rank
            raise self._rejection() from error
        shape = [Size.axis(f"#{len(self.sources)}.{axis}") if n < 0 else n for axis, n in enumerate(lengths)]
        return self.with_shape(Tensor(dtype, (), handle, limit=limit), shape)

    def with_shape(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        """The same tensor, with what is known of its shape."""
        for axis, length in enumerate(shape):
            if isinstance(length, Size):
                self.sources.setdefault(length, (x.handle, axis))
        return replace(x, shape=tuple(shape))

    def moved(self, layer: Any, x: Tensor, shape: Sequence[Any]) -> Tensor:
        """Finishes a layer whose output holds only values of `x`."""
        return replace(self.result(layer, x.dtype, x.limit, shape), within=x.within)

    def identity(self, x: Tensor) -> Tensor:
        return self.moved(self.network.add_identity(self.handle(x)), x, x.shape)

    def convert(self, handle: Any, dtype: torch.dtype) -> Any:
        """TensorRT's own cast, where the ITensor is not yet of this type."""
        wanted = _trt.to_trt_dtype(dtype)
        if handle.dtype == wanted:
            return handle
        layer = _trt.add_cast(self.network, handle, wanted)
        self.finish(layer)
        return layer.get_output(0)

    def add_shielded(self, constant: torch.Tensor) -> Any:
        rows = constant.reshape(1, -1, 1, constant.shape[-1] if constant.ndim else 1)
        return self.through_pooling(Tensor(rows.dtype, tuple(rows.shape), self._add_constant(rows)), constant.shape)

    def through_pooling(self, rows: Tensor, shape: Sequence[int]) -> Any:
        """Each value is the average of a window that holds only itself and padding, which no builder takes away.

        The third of the four axes of `rows` has the length 1.
        """
        layer = self.network.add_pooling_nd(self.handle(rows), self.trt.PoolingType.AVERAGE, (3, 1))
        layer.stride_nd, layer.pre_padding, layer.post_padding = (1, 1), (1, 0), (1, 0)
        layer.average_count_excludes_padding = True
        layer = self.network.add_shuffle(self.result(layer, rows.dtype, shape=rows.shape).handle)
        layer.zero_is_placeholder, layer.reshape_dims = False, tuple(shape)
        return self.result(layer, rows.dtype, shape=shape).handle

    def _add_constant(self, value: torch.Tensor) -> Any:
        storage = storage_dtype(value.dtype)
        if storage == torch.int32 and (number := beyond_int32(value)) is not None:
            raise Refused(f"{number} does not fit this TensorRT's 32-bit integers")
        stored = torch.int32 if storage == torch.bool else storage  # TensorRT 8 has no bool weights
        layer = self.network.add_constant(tuple(value.shape), self.weights(value, stored))
        self.finish(layer)
        return self.convert(layer.get_output(0), storage)

    def _add_hidden(self, constant: torch.Tensor) -> Any:
        """A constant of one value, which comes out of a pooling layer so that the graph compiler cannot see it."""
        value, shape = constant.flatten()[0], tuple(constant.shape)

        def pooled() -> Any:
            square = self._add_constant(value.expand(1, 1, 2, 2))
            layer = self.network.add_pooling_nd(square, self.trt.PoolingType.AVERAGE, (2, 2))
            layer.stride_nd, layer.pre_padding, layer.post_padding = (2, 2), (0, 0), (0, 0)
            return self.result(layer, value.dtype).handle

        handle, ones = self.once(("hidden", value.dtype, str(value.item())), pooled), (1,) * len(shape)
        if len(shape) != 4:
            layer = self.network.add_shuffle(handle)
            layer.zero_is_placeholder, layer.reshape_dims = False, ones
            handle = self.result(layer, value.dtype, shape=ones).handle
        if shape != ones:
            layer = self.network.add_slice(handle, (0,) * len(shape), shape, tuple(int(n == 1) for n in shape))
            handle = self.result(layer, value.dtype, shape=shape).handle
        return handle

    def _rejection(self) -> Refused:
        return Refused(f"TensorRT rejected its layers:{_trt.quoted(self._messages[-3:])}")
