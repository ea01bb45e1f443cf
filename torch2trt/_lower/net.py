"""The vocabulary that converters speak. This part adds the layers that have attributes."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, Sequence

import torch

from .._graph import Node
from .._sizes import Dim, Shape
from .context import Conversion
from .layers import Tensor
from .reductions import Reductions


class Net(Reductions):
    node: Node  # the one being converted
    conversion: Conversion

    @property
    def result_shape(self) -> Shape:
        """The shape of the op's first result in eager."""
        return self.node.outputs[0].shape

    @property
    def result_dtype(self) -> torch.dtype:
        """The dtype of the op's first result: eager's, or for floats the precision chosen for this op."""
        dtype = self.node.outputs[0].dtype
        return self.node.precision if self.node.precision and dtype.is_floating_point else dtype

    def activation(self, kind: str, x: Tensor, alpha: float | None = None, beta: float | None = None) -> Tensor:
        if not x.ndim:
            return self.reshape(self.activation(kind, self.with_rank(x, 1), alpha, beta), ())
        layer = self.network.add_activation(self.handle(x), getattr(self.trt.ActivationType, kind))
        if alpha is not None:
            layer.alpha = alpha
        if beta is not None:
            layer.beta = beta
        return self.result(layer, x.dtype)

    def softmax(self, x: Tensor, axis: int) -> Tensor:
        layer = self.network.add_softmax(self.handle(x))
        layer.axes = 1 << axis
        return self.result(layer, x.dtype)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        plain = self.trt.MatrixOperation.NONE
        return self.result(self.network.add_matrix_multiply(self.handle(a), plain, self.handle(b), plain), a.dtype)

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
        weights = self.weights(weight, x.dtype), self.weights(bias, x.dtype)
        layer = self.network.add_convolution_nd(self.handle(x), len(weight), tuple(weight.shape[2:]), *weights)
        layer.stride_nd, layer.padding_nd, layer.dilation_nd = tuple(stride), tuple(padding), tuple(dilation)
        layer.num_groups = groups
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

    def resize(self, x: Tensor, shape: Sequence[Dim], mode: str, coordinates: str) -> Tensor:
        """One IResizeLayer. It is given a shape, because float32 scales round some lengths unlike torch."""
        dynamic_shape = self.dynamic_shape(shape)
        layer = self.network.add_resize(self.handle(x))
        if dynamic_shape is None:
            layer.shape = tuple(shape)
        else:
            layer.set_input(1, dynamic_shape)
        layer.resize_mode = getattr(self.trt.InterpolationMode, mode)
        layer.coordinate_transformation = getattr(self.trt.ResizeCoordinateTransformation, coordinates)
        layer.nearest_rounding = self.trt.ResizeRoundMode.FLOOR
        # For a single pixel with aligned corners the formula would divide by zero; torch takes the first.
        selector = self.trt.ResizeSelector
        layer.selector_for_single_pixel = selector.UPPER if coordinates == "ALIGN_CORNERS" else selector.FORMULA
        return self.result(layer, x.dtype)

    def topk(self, x: Tensor, k: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
        """One ITopKLayer, with int32 indices. It skips NaN, and gives the index -1 for a masked score."""
        operation = self.trt.TopKOperation.MAX if largest else self.trt.TopKOperation.MIN
        layer = self.network.add_topk(self.handle(x), operation, k, 1 << axis)
        values = self.result(layer, x.dtype)
        limit = self.extremes(x.shape[axis])[1]
        return values, replace(values, dtype=torch.int32, handle=layer.get_output(1), limit=limit)

    def _add_constant(self, x: Tensor) -> Any:
        """TensorRT 8's graph compiler turns a uniform infinity into 1e38, even one that it has to compute.

        It cannot see through a resize layer.
        """
        assert x.constant is not None
        values = x.constant.flatten()
        if not (values[:1].isinf().any() and (values == values[0]).all()):
            return super()._add_constant(x)
        key = x.dtype, float(values[0])
        if key not in self._infinities:
            one = self.wrap(super()._add_constant(self.constant(values[:1].reshape(1, 1, 1, 1))), x.dtype)
            self._infinities[key] = self.narrow(self.resize(one, (1, 1, 1, 2), "NEAREST", "ASYMMETRIC"), 3, 0, 1)
        return self.expand(self.reshape(self._infinities[key], [1] * x.ndim), x.shape).handle

    @functools.cached_property
    def _infinities(self) -> dict[tuple[torch.dtype, float], Tensor]:
        return {}
