"""The vocabulary that converters speak. This part adds the layers that have attributes."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any, Callable, Collection, Sequence

import torch

from .._ir.environment import Environment
from .._ir.graph import Node, Value
from .._ir.routes import Route
from .._ir.sizes import Dim, Shape, Size
from .._trt import weak_typing
from .._trt.plugins import library
from .._trt.plugins.settings import Settings
from .layers import Tensor, storage_dtype
from .quantizing import Quantizing
from .shaping import with_item


@dataclass(frozen=True)
class ResizeForm:
    """The settings of an IResizeLayer, under TensorRT's names."""

    mode: str
    coordinates: str
    rounding: str = "FLOOR"
    cubic_coefficient: float = -0.75
    excludes_outside: bool = False


class Net(Quantizing):
    node: Node  # the one being converted
    used: set[Value]
    conversion: Any
    own_plugin_layers = 0
    has_loops = False

    @property
    def env(self) -> Environment:
        return self.conversion

    @property
    def result_shape(self) -> Shape:
        """The shape of the op's first result in eager."""
        return self.node.outputs[0].shape

    @property
    def result_dtype(self) -> torch.dtype:
        """The dtype of the op's first result: eager's, or for floats the precision chosen for this op."""
        dtype = self.node.outputs[0].dtype
        return self.node.precision if self.node.precision and dtype.is_floating_point else dtype

    def is_used(self, result: int) -> bool:
        return self.node.outputs[result] in self.used

    def note_route(self, route: str, reason: str) -> None:
        """Tells the user how the op was built."""
        self.conversion.routes.append(Route(str(self.node), str(self.node.location), route, reason))

    def meets_non_finite(self) -> bool:
        """Whether the op needs a form that is exact for NaN and infinities. Otherwise it is kept from them."""
        return self._meets(self.conversion.safeguards.non_finite)

    def meets_infinities(self) -> bool:
        """Likewise, for a form that is cheaper with NaN alone."""
        return self._meets(self.conversion.safeguards.infinite)

    def _meets(self, locations: Collection[int]) -> bool:
        if self.node.origin not in locations:
            self.conversion.assume_finite(self.node)
        return self.node.origin in locations

    def activation(self, kind: str, x: Tensor, alpha: float | None = None, beta: float | None = None) -> Tensor:
        if not x.ndim:
            return self.reshape(self.activation(kind, self.with_rank(x, 1), alpha, beta), ())
        layer = self.network.add_activation(self.handle(x), getattr(self.trt.ActivationType, kind))
        if alpha is not None:
            layer.alpha = alpha
        if beta is not None:
            layer.beta = beta
        return self.result(layer, x.dtype, shape=x.shape)

    def prelu(self, x: Tensor, slopes: Tensor) -> Tensor:
        layer = self.network.add_parametric_relu(self.handle(x), self.handle(self.with_rank(slopes, x.ndim)))
        return self.result(layer, x.dtype, shape=x.shape)

    def softmax(self, x: Tensor, axis: int) -> Tensor:
        layer = self.network.add_softmax(self.handle(x))
        layer.axes = 1 << axis
        return self.result(layer, x.dtype, shape=x.shape)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        plain = self.trt.MatrixOperation.NONE
        b = self._quantized_weights(b.constant, a.dtype, b.ndim - 1) if a.is_quantized and b.constant is not None else b
        layer = self.network.add_matrix_multiply(self.handle(a), plain, self.handle(b), plain)
        is_plain = a.shape[:-2] == b.shape[:-2]
        return self.result(layer, a.dtype, shape=[*a.shape[:-1], b.shape[-1]] if is_plain else None)

    def convolution(
        self,
        x: Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
    ) -> Tensor:
        kernel = self._quantized_weights(weight, x.dtype, 0) if x.is_quantized else None
        weights = self.weights(None if kernel else weight, x.dtype), self.weights(bias, x.dtype)
        layer = self.network.add_convolution_nd(self.handle(x), len(weight), tuple(weight.shape[2:]), *weights)
        if kernel:
            layer.set_input(1, kernel.handle)
        layer.stride_nd, layer.padding_nd, layer.dilation_nd = tuple(stride), tuple(padding), tuple(dilation)
        layer.num_groups = groups
        settings = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation)
        lengths = [(n + 2 * pad - (size - 1) * gap - 1) // step + 1 for n, size, step, pad, gap in settings]
        return self.result(layer, x.dtype, shape=[x.shape[0], len(weight), *lengths])

    def deconvolution(
        self,
        x: Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        stride: Sequence[int],
        crops: tuple[Sequence[int], Sequence[int]],
        dilation: Sequence[int],
        groups: int,
    ) -> Tensor:
        """`crops` are taken off the result, before and after."""
        kernel = self._quantized_weights(weight, x.dtype, 1) if x.is_quantized and groups == 1 else None
        weights = self.weights(None if kernel else weight, x.dtype), self.weights(bias, x.dtype)
        channels, window = weight.shape[1] * groups, tuple(weight.shape[2:])
        layer = self.network.add_deconvolution_nd(self.handle(x), channels, window, *weights)
        if kernel:
            layer.set_input(1, kernel.handle)
        layer.stride_nd, layer.dilation_nd, layer.num_groups = tuple(stride), tuple(dilation), groups
        layer.pre_padding, layer.post_padding = map(tuple, crops)
        return self.result(layer, x.dtype)

    def pool(
        self,
        kind: str,
        x: Tensor,
        window: Sequence[int],
        stride: Sequence[int],
        before: Sequence[int],
        after: Sequence[int],
        counts_padding: bool = False,
    ) -> Tensor:
        layer = self.network.add_pooling_nd(self.handle(x), getattr(self.trt.PoolingType, kind), tuple(window))
        layer.stride_nd, layer.pre_padding, layer.post_padding = tuple(stride), tuple(before), tuple(after)
        layer.average_count_excludes_padding = not counts_padding
        return self.result(layer, x.dtype)

    def resize(self, x: Tensor, shape: Sequence[Dim], form: ResizeForm, scales: Sequence[int] | None = None) -> Tensor:
        """One IResizeLayer. Only whole `scales` may stand for the shape: float32 rounds the others unlike torch."""
        dynamic_shape = None if scales else self.dynamic_shape(shape)
        layer = self.network.add_resize(self.handle(x))
        if scales:
            layer.scales = [float(scale) for scale in scales]
        elif dynamic_shape is None:
            layer.shape = tuple(shape)
        else:
            layer.set_input(1, dynamic_shape)
        layer.resize_mode = getattr(self.trt.InterpolationMode, form.mode)
        layer.coordinate_transformation = getattr(self.trt.ResizeCoordinateTransformation, form.coordinates)
        layer.nearest_rounding = getattr(self.trt.ResizeRoundMode, form.rounding)
        layer.cubic_coeff, layer.exclude_outside = form.cubic_coefficient, int(form.excludes_outside)
        # For a single pixel with aligned corners the formula would divide by zero; torch takes the first.
        selector = self.trt.ResizeSelector
        layer.selector_for_single_pixel = selector.UPPER if form.coordinates == "ALIGN_CORNERS" else selector.FORMULA
        return self.result(layer, x.dtype, shape=shape)

    def topk(self, x: Tensor, k: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
        """One ITopKLayer, with int32 indices. It can be trusted only with finite, normal numbers."""
        operation = self.trt.TopKOperation.MAX if largest else self.trt.TopKOperation.MIN
        layer = self.network.add_topk(self.handle(x), operation, k, 1 << axis)
        values = self.with_shape(self.result(layer, x.dtype), with_item(x.shape, axis, k))
        limit = self.extremes(x.shape[axis])[1]
        return values, replace(values, dtype=torch.int32, handle=layer.get_output(1), limit=limit)

    def fixed_point(self, start: Tensor, step: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies `step` to floats until they no longer change."""
        self.has_loops = True
        loop, inputs = self.network.add_loop(), (self.handle(start), self.handle(self.cast(True, torch.bool)))
        value, goes_on = map(loop.add_recurrence, inputs)
        before = self.with_shape(self.wrap(value.get_output(0), start.dtype), start.shape)
        after = step(before)
        change = self.reduce_layer("MAX", self.unary("ABS", self.sub(after, before)), range(start.ndim), keepdim=False)
        value.set_input(1, self.handle(after))
        goes_on.set_input(1, self.handle(self.gt(change, 0.0)))
        limit = loop.add_trip_limit(goes_on.get_output(0), self.trt.TripLimit.WHILE)
        last = loop.add_loop_output(value.get_output(0), self.trt.LoopOutput.LAST_VALUE)
        for layer in (value, goes_on, limit, last):
            self.finish(layer, pin=lambda _: None)  # they compute nothing
        return self.with_shape(self.wrap(last.get_output(0), start.dtype), start.shape)

    def plugin(self, settings: Settings, x: Tensor, sizes: Sequence[Dim] = ()) -> list[Tensor]:
        """One of our plugins. `sizes` are those in its settings, which get another way in if any is dynamic."""
        operands = [self.handle(x)]
        if any(isinstance(length, Size) for length in sizes):
            nothing = self.constant(torch.empty(0, dtype=storage_dtype(x.dtype), device="cpu"))
            operands.append(self.reshape(nothing, [0, *sizes]).handle)
        plugin = library.create(settings)
        self.arrays.append(plugin)
        layer = self.network.add_plugin_v2(operands, plugin)
        self.finish(layer, functools.partial(weak_typing.pin_own_plugin, is_half=settings.is_half))
        self.own_plugin_layers += 1
        outputs = map(layer.get_output, range(layer.num_outputs))
        return [self.wrap(output, torch.int32 if output.dtype == self.trt.int32 else x.dtype) for output in outputs]

    def _add_constant(self, x: Tensor) -> Any:
        """TensorRT 8's graph compiler turns a uniform infinity into 1e38, even one that it has to compute.

        It cannot see through a pooling layer.
        """
        assert x.constant is not None
        values = x.constant.flatten()
        if not (values[:1].isinf().any() and (values == values[0]).all()):
            return super()._add_constant(x)
        add_constant = super()._add_constant

        def pooled() -> Tensor:
            square = self.wrap(add_constant(self.constant(values[:1].expand(1, 1, 2, 2))), x.dtype)
            return self.pool("AVERAGE", square, (2, 2), (2, 2), (0, 0), (0, 0))

        infinity = self.once(("infinity", x.dtype, float(values[0])), pooled)
        return self.expand(self.reshape(infinity, [1] * x.ndim), x.shape).handle
