"""Batch norm and layer norm."""

from __future__ import annotations

from collections import Counter
from typing import Any, Sequence

from torch2trt._capture.whole_ops import BATCH_NORM
from torch2trt._graph import Graph, Node, Value
from torch2trt._lower.context import Conversion

from ._vocabulary import Dim, Net, Precision, Tensor, aten, constant_of, converter


def _scale_and_shift(mean: Any, variance: Any, weight: Any, bias: Any, eps: float) -> tuple[Any, Any]:
    scale = (variance.detach().double() + eps).rsqrt() * (1 if weight is None else weight.detach().double())
    return scale, (0 if bias is None else bias.detach().double()) - mean.detach().double() * scale


@converter(BATCH_NORM, precision=Precision.FLOAT32)
def batch_norm(
    net: Net, x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    constants = [constant_of(part, "statistic or weight") if part else None for part in (mean, variance, weight, bias)]
    parts = _scale_and_shift(constants[0], constants[1], constants[2], constants[3], eps)
    scale, shift = (net.constant(part.float().reshape(-1, *[1] * (x.ndim - 2))) for part in parts)
    return net.add(net.mul(x, scale), shift)


def fold_batch_norms(graph: Graph, conversion: Conversion) -> Graph:
    """Folds a batch norm into the convolution before it, in double, so that half precision rounds only once."""
    uses = Counter(graph.used_values())
    foldable: dict[Value, Node] = {}

    def are_constant(values: Sequence[Value | None]) -> bool:
        return all(value is None or value.constant is not None for value in values)

    def fold(node: Node) -> tuple[list[Node], list[Value]]:
        if node.op is aten.convolution.default and are_constant(node.args[1:3]) and not node.args[6]:
            if uses[node.outputs[0]] == 1:
                foldable[node.outputs[0]] = node
        elif node.op is BATCH_NORM and node.args[0] in foldable and are_constant(node.args[1:5]):
            return [_folded(foldable[node.args[0]], node)], node.outputs
        return [node], node.outputs

    return graph.replaced(fold)


def _folded(convolution: Node, norm: Node) -> Node:
    x, weight, bias, *geometry = convolution.args
    mean, variance, gain, offset = (value and value.constant for value in norm.args[1:5])
    scale, shift = _scale_and_shift(mean, variance, gain, offset, norm.args[5])
    kernel = weight.constant.detach().double() * scale.reshape(-1, *[1] * (len(weight.shape) - 1))
    shift = shift if bias is None else shift + bias.constant.detach().double() * scale
    weights = [Value.of(tensor.to(weight.dtype), is_learned=True) for tensor in (kernel, shift)]
    return Node(convolution.op, (x, *weights, *geometry), {}, norm.outputs, convolution.location)


@converter(aten.native_layer_norm.default, precision=Precision.FLOAT32)
def layer_norm(
    net: Net, x: Tensor, normalized_shape: Sequence[Dim], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, None, None]:
    axes = range(x.ndim - len(normalized_shape), x.ndim)
    deviation = net.sub(x, net.mean(x, axes, keepdim=True))
    variance = net.mean(net.mul(deviation, deviation), axes, keepdim=True)
    y = net.div(deviation, net.unary("SQRT", net.add(variance, eps)))
    y = net.mul(y, weight) if weight else y
    return net.add(y, bias) if bias else y, None, None
