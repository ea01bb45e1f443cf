"""Chooses what may be quantised: products with weights, and what lies between them."""

from __future__ import annotations

import torch

from ..._ir.graph import Graph, Node, Value
from ..._ir.recurrent import RECURRENCE
from ..._ir.registry import Precision, find_converter


def weighted_operand(node: Node) -> Value | None:
    """The activations that this node multiplies by learned weights. A product of coordinates has none."""
    converter, floats = find_converter(node.op), [x for x in node.inputs if x.dtype.is_floating_point]
    computed = [x for x in floats if x.constant is None]
    has_weights = any(x.is_learned and len(x.shape) > 1 for x in floats)
    is_product = converter is not None and converter.precision is Precision.HALF and node.op is not RECURRENCE
    return computed[0] if is_product and has_weights and len(computed) == 1 else None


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
