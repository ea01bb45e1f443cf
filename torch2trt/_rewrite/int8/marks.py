"""Marks calibrated activations for Q/DQ layers, where TensorRT fuses those into INT8 kernels.

A convolution writes INT8 only if all that reads its result does so through one Q layer, and takes in a residual sum
only if the other term is INT8 too. TensorRT itself moves a Q layer up through max pooling and concatenation.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Callable

from ..._ir.graph import Graph, Node, Value
from ..._ir.quantization import HIGHEST, QUANTIZED, Range, Ranges
from .choice import is_pooling, is_residual_sum, output_axis, quantizable, slower_in_int8, weighted_operand
from .clips import bounds_of


def with_marks(graph: Graph, ranges: Ranges, is_exempt: Callable[[Node], bool]) -> Graph:
    if not ranges.of_products:
        return graph
    uses, between_products = Counter(graph.used_values()), quantizable(graph)
    makers = {y: node for node in graph.nodes for y in node.outputs}
    nodes = [node for node in graph.nodes if not is_exempt(node)]
    products = [node for node in nodes if node.origin in ranges.of_products and output_axis(node) is not None]
    slower = slower_in_int8(graph)
    products = [node for node in products if node not in slower]
    measured: dict[Value, Range] = {}
    read_as_int8: dict[Value, Value] = {}  # by the reader's result
    for node in products:
        x = weighted_operand(node)
        if x is not None and not (x in makers and makers[x].op is QUANTIZED):
            measured[x], read_as_int8[node.outputs[0]] = ranges.of_products[node.origin], x
    fusable = {node.outputs[0]: place for place, node in enumerate(products) if uses[node.outputs[0]] == 1}
    before_int8 = set(measured)
    for node in reversed(graph.nodes):
        if node.outputs[0] in before_int8 and not weighted_operand(node):
            before_int8.update(node.inputs)
    for node in filter(between_products.__contains__, nodes):
        if node.outputs[0] not in before_int8:
            continue
        if is_pooling(node) and node.args[0] in measured:
            read_as_int8[node.outputs[0]] = node.args[0]
        elif is_residual_sum(node):
            shortcut, branch = sorted(node.inputs, key=lambda x: fusable.get(x, -1))
            if shortcut in fusable and node.origin in ranges.of_shortcuts:
                measured[shortcut] = ranges.of_shortcuts[node.origin]
            if branch in fusable and shortcut in measured:
                read_as_int8[node.outputs[0]] = shortcut
    twins: dict[Value, Value] = {}

    def mark(node: Node) -> tuple[list[Node], list[Value]]:
        x, added = read_as_int8.get(node.outputs[0]), []
        if x is None:
            return [node], node.outputs
        if x not in twins:
            twins[x] = replace(x)
            bounds = bounds_of(makers[x]) if x in makers else None
            limit = min(measured[x].limit, max(map(abs, bounds))) if bounds else measured[x].limit
            added = [Node(QUANTIZED, (x, limit / HIGHEST), {}, [twins[x]], node.location)]
        return [*added, node.with_values({x: twins[x]})], node.outputs

    return graph.replaced(mark)
