"""Folds a batch norm into the convolution before it, in double, so that half precision rounds only once."""

from __future__ import annotations

from collections import Counter

from torch2trt._ir.environment import Environment
from torch2trt._ir.graph import Graph, Node, Value
from torch2trt._ir.ops import BATCH_NORM
from torch2trt._ir.registry import rewrite

from .._vocabulary import are_constant, aten
from ..normalization import scale_and_shift

_VALUES_AT_ONCE = 1 << 18  # a whole kernel in double would take four times its memory


@rewrite
def fold_batch_norms(graph: Graph, env: Environment) -> Graph:
    uses = Counter(graph.used_values())
    foldable: dict[Value, Node] = {}

    def fold(node: Node) -> tuple[list[Node], list[Value]]:
        if node.op is aten.convolution.default and are_constant(node.args[1:3]):
            if uses[node.outputs[0]] == 1:
                foldable[node.outputs[0]] = node
        elif node.op is BATCH_NORM and node.args[0] in foldable and are_constant(node.args[1:5]):
            return [_folded(foldable[node.args[0]], node)], node.outputs
        return [node], node.outputs

    return graph.replaced(fold)


def _folded(convolution: Node, norm: Node) -> Node:
    x, weight, bias, *geometry = convolution.args
    scale, shift = scale_and_shift(norm.args[5], *(value and value.constant for value in norm.args[1:5]))
    kernel = weight.constant.detach().clone()
    is_transposed, groups = geometry[3], geometry[5]
    # A transposed kernel has a row for each input channel, with the output channels of its group along the next axis.
    by_row = scale.view(groups, -1).repeat_interleave(len(kernel) // groups, 0) if is_transposed else scale[:, None]
    count = _VALUES_AT_ONCE // max(kernel.shape[1:].numel(), 1) + 1
    for rows, factors in zip(kernel.split(count), by_row.split(count)):
        rows.copy_(rows.double() * factors.reshape(*factors.shape, *[1] * (kernel.ndim - 2)))
    shift = shift if bias is None else shift + bias.constant.detach().double() * scale
    weights = [Value.of(tensor.to(weight.dtype), is_learned=True) for tensor in (kernel, shift)]
    return Node(convolution.op, (x, *weights, *geometry), {}, norm.outputs, convolution.location)
