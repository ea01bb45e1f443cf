"""Chooses what may be quantised: products with weights, and what lies between them."""

from __future__ import annotations

import torch

from ..._ir.graph import Graph, Node, Value
from ..._ir.quantization import QUANTIZED
from ..._ir.recurrent import RECURRENCE
from ..._ir.registry import Precision, find_converter
from ..._ir.safeguards import is_users

aten = torch.ops.aten
_FEWEST_CHANNELS = 8
_MOVES = ("cat", "clone", "_unsafe_view", "relu", "max_pool2d_with_indices", "max_pool3d_with_indices")
_FUSED = ("add", "mul", "hardtanh", "clamp", "leaky_relu", "sigmoid", "silu", "hardsigmoid", "hardswish")


def weighted_operand(node: Node) -> Value | None:
    """The activations that this node multiplies by learned weights. A product of coordinates has none."""
    converter, floats = find_converter(node.op), [x for x in node.inputs if x.dtype.is_floating_point]
    computed = [x for x in floats if x.constant is None]
    has_weights = any(x.is_learned and len(x.shape) > 1 for x in floats)
    is_product = converter is not None and converter.precision is Precision.HALF and node.op is not RECURRENCE
    return computed[0] if is_product and has_weights and len(computed) == 1 else None


def output_axis(node: Node) -> int | None:
    """Where the weights have their output channels, if TensorRT has an INT8 kernel for such a product."""
    if node.op not in (aten.convolution.default, aten.mm.default, aten.addmm.default) or is_users(node):
        return None
    x, weight = node.args[:2] if node.op is aten.convolution.default else node.args[-2:]
    if 0 in x.shape or 0 in weight.shape or x is not weighted_operand(node):
        return None
    if node.op is not aten.convolution.default:
        return 1
    dilation, is_transposed, _, groups = node.args[5:]
    return 0 if not is_transposed else 1 if groups == 1 and set(dilation) == {1} else None


def slower_in_int8(graph: Graph) -> set[Node]:
    """A narrow convolution leaves most of an INT8 kernel idle. With no product on either side, it helps no other."""
    after_products: set[Value] = set()
    firsts = set()
    for node in graph.nodes:
        if _is_narrow(node) and node.args[0] not in after_products:
            firsts.add(node)
        if weighted_operand(node) or not after_products.isdisjoint(node.inputs):
            after_products.update(node.outputs)
    return firsts.difference(graph.pruned([x for x in map(weighted_operand, graph.nodes) if x]).nodes)


def _is_narrow(node: Node) -> bool:
    return node.op is aten.convolution.default and all(
        isinstance(x.shape[1], int) and x.shape[1] < _FEWEST_CHANNELS for x in (node.args[0], node.outputs[0])
    )


def is_residual_sum(node: Node) -> bool:
    terms = [x for x in node.inputs if x.constant is None and x.shape == node.outputs[0].shape]
    return node.op is aten.add.Tensor and not node.kwargs and len(set(terms)) == 2


def is_pooling(node: Node) -> bool:
    return "_pool" in node.op_name and node.op.namespace != "torchvision"


def keeps_levels(node: Node) -> bool:
    """Whether each value of its result is 0 or one of its operands'."""
    is_move = node.op.is_view or node.op_name in _MOVES
    return is_move and all(x.dtype == node.outputs[0].dtype for x in node.inputs)


def may_be_fused(node: Node) -> bool:
    """Whether TensorRT can compute it between INT8 products with no tensor of floats."""
    return keeps_levels(node) or is_pooling(node) or node.op_name in _FUSED


def trunk(graph: Graph) -> set[Node]:
    """The marks and INT8 products, with the layers in half precision that TensorRT may fuse with those.

    A weakly typed builder does that only where it finds no cast and no pinned precision between them.
    """
    chosen = {node for node in graph.nodes if node.op is QUANTIZED or node.weight_steps is not None}
    if not chosen:
        return chosen
    made: set[Value] = set()
    for node in graph.nodes:
        follows = not made.isdisjoint(node.inputs) and may_be_fused(node)
        if node in chosen or (node.is_half and (follows or output_axis(node) is not None)):
            chosen.add(node)
            made.add(node.outputs[0])
    return chosen


def quantizable(graph: Graph) -> set[Node]:
    """What follows the last product, such as a box's decoding, is left out. So is anything that a grid is added to."""
    after_one: set[Value] = set()
    candidates = []
    for node in graph.nodes:
        if not node.is_kept and (weighted_operand(node) or _only_carries(node, after_one)):
            candidates.append(node)
            after_one.update(node.outputs)
    before_one: set[Value] = set()
    chosen = set()
    for node in reversed(candidates):
        if weighted_operand(node) or before_one.intersection(node.outputs):
            chosen.add(node)
            before_one.update(node.inputs)
    return chosen


def _only_carries(node: Node, activations: set[Value]) -> bool:
    converter = find_converter(node.op)
    if converter is None or converter.precision is not Precision.OPERANDS:
        return False
    operands = [x for x in node.inputs if x.constant is None or (x.shape and not x.is_learned)]
    is_float = node.outputs[0].dtype in (torch.float32, torch.float16)
    return is_float and bool(operands) and activations.issuperset(operands)
